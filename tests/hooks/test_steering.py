import pytest
import torch

from cfinterp import InputError, hooks, probes
from cfinterp.models import running


@pytest.fixture
def probed(regression):
    model, task = regression
    batch = task.sample(200)

    def collect():
        return hooks.collect(model, batch, ["resid_post", "z"], "query")

    return model, collect, probes.fit_bank(collect(), {"x_cf": batch.latents["x_cf"]})


@pytest.mark.parametrize("place", [("resid_post", 1), ("z", 1, 0)])
def test_steering_moves_the_reading_and_erasing_stills_it(probed, place, monkeypatch):
    monkeypatch.setitem(running.CHUNK_BYTES, "cpu", 2**20)
    model, collect, bank = probed
    probe, before = bank.get("x_cf", *place), collect()
    with hooks.steer(model, probe, [2.0, -1.0], positions="query"):
        after = collect()
    assert torch.allclose(
        probe.outputs(after) - probe.outputs(before), torch.tensor([2.0, -1.0]), atol=1e-2
    )
    assert torch.equal(after["z", 1][:, 1], before["z", 1][:, 1])
    with hooks.erase(model, probe):
        assert probe.outputs(collect()).std(0).max() < 1e-3 * probe.outputs(before).std(0).min()
    assert torch.equal(collect()["resid_post", 2], before["resid_post", 2])


def test_a_vector_on_a_pretrained_model(pretrained, tokens, attached_hooks):
    lens, vector = pretrained("llama"), torch.arange(32.0)
    before, count = lens.run_with_cache(tokens)[1]["resid_post", 0], attached_hooks(lens)
    with pytest.raises(ZeroDivisionError), hooks.steer(lens, vector, 0.5, layer=0, positions=-1):
        shift = lens.run_with_cache(tokens)[1]["resid_pre", 1] - before
        raise ZeroDivisionError
    assert torch.allclose(shift[:, -1], vector / 2, atol=1e-4) and not shift[:, :-1].any()
    assert attached_hooks(lens) == count


def test_bad_directions(probed):
    model, collect, _ = probed
    for options, message in (
        ({"direction": torch.ones(16)}, "layer="),
        ({"direction": torch.zeros(16), "layer": 0}, "not all zero"),
        ({"direction": torch.ones(5), "layer": 0}, "5 numbers and resid_post has 16"),
        ({"direction": torch.ones(8), "layer": 0, "site": "z"}, "head="),
    ):
        with pytest.raises(InputError, match=message), hooks.steer(model, **options):
            collect()


def test_a_cached_step_is_not_taken_for_position_zero(pretrained, tokens):
    lens, options = pretrained("gpt2"), {"max_new_tokens": 2, "do_sample": False, "verbose": False}
    with hooks.steer(lens, torch.arange(32.0), layer=0, positions=0):
        assert lens.generate(tokens[:1], use_past_kv_cache=False, **options).shape == (1, 14)
        with pytest.raises(InputError, match="use_past_kv_cache=False"):
            lens.generate(tokens[:1], **options)
