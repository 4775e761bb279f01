import warnings

import pytest
import torch
import torch.nn.functional as F
import transformers
from concept_erasure import LeaceEraser
from sklearn.linear_model import LinearRegression, Ridge

import cfinterp
from cfinterp import InputError, causal, hooks, probes
from cfinterp.devices import seeded
from cfinterp.hooks import Site
from cfinterp.models import adapter


@pytest.fixture
def probed(regression):
    model, task = regression
    batch = task.sample(200)

    def collect():
        return hooks.collect(model, batch, ["resid_post", "z"], "query")

    return model, collect, probes.fit_bank(collect(), {"x_cf": batch.latents["x_cf"]})


@pytest.mark.filterwarnings("ignore:This probe reads next to nothing")
@pytest.mark.parametrize("place", [("resid_post", 1), ("z", 1, 0)])
def test_steering_moves_the_reading_and_erasing_stills_it(probed, place, monkeypatch):
    monkeypatch.setitem(adapter.CHUNK_BYTES, "cpu", 2**20)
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


@pytest.mark.parametrize("cached", [True, False])
def test_generating_under_an_edit_equals_hugging_face(
    pretrained, hugging_face_folder, tokens, cached
):
    lens, vector = pretrained("llama"), torch.linspace(-9, 9, 32)
    plain = transformers.AutoModelForCausalLM.from_pretrained(hugging_face_folder("llama"))

    def at_last(_, __, x):
        return torch.cat([x[:, :-1], x[:, -1:] + vector], 1)

    options = {"max_new_tokens": 6, "do_sample": False}
    ours = options | {"use_past_kv_cache": cached, "stop_at_eos": False, "verbose": False}
    with plain.model.layers[0].register_forward_hook(at_last):
        expected = plain.generate(tokens, **options, use_cache=cached, eos_token_id=None)
    with hooks.intervene(lens, Site("resid_post", 0, -1), lambda x, _: x + vector):
        assert torch.equal(lens.generate(tokens, **ours), expected)
    assert not torch.equal(lens.generate(tokens, **ours), expected)


def test_each_prompt_takes_its_own_amount(regression, monkeypatch):
    monkeypatch.setitem(adapter.CHUNK_BYTES, "cpu", 30_000)
    model, task = regression
    batch, vector, amounts = task.sample(7), torch.arange(16.0), torch.linspace(-1, 1, 7)
    before = hooks.collect(model, batch, positions="query")["resid_post", 1]
    with hooks.steer(model, vector, amounts, layer=1, positions="query"):
        after = hooks.collect(model, batch, positions="query")["resid_post", 1]
        with pytest.raises(InputError, match="a row for every prompt"):
            hooks.predict(model, batch[3:])
    torch.testing.assert_close(after - before, amounts[:, None] * vector)


@pytest.mark.parametrize("kind", ["real", "classes"])
@pytest.mark.parametrize("site", [Site("resid_post", 1, "query"), Site("z", 1, "query")], ids=str)
def test_an_encoding_against_least_squares_and_concept_erasure(regression, site, kind, monkeypatch):
    monkeypatch.setitem(adapter.CHUNK_BYTES, "cpu", 2**21)
    model, task = regression
    batch = task.sample(400, n=3)
    values = batch.latents["x_cf" if kind == "real" else "z"]

    def read():
        return hooks.collect(model, batch, site.name, "query")[site.key].flatten(1).double()

    before, found = read(), hooks.encoding(model, batch, values, site)
    columns = values.double() if kind == "real" else F.one_hot(values).double()
    if kind == "real":
        expected = torch.tensor(LinearRegression().fit(values, before).coef_.T).double()
    else:
        expected = torch.stack([before[values == z].mean(0) - before.mean(0) for z in range(3)])
    amounts = torch.tensor([2.0, -1.0, 0.5][: len(expected)]).double()
    with hooks.steer(model, found, amounts):
        torch.testing.assert_close(read(), before + amounts @ expected, atol=1e-4, rtol=1e-4)
    oracle = LeaceEraser.fit(
        before, columns, shrinkage=False, constrain_cov_trace=False, svd_tol=1e-6
    )
    with hooks.erase(model, found):
        erased = read()
    torch.testing.assert_close(erased, oracle(before), atol=1e-3, rtol=1e-3)
    assert Ridge(1e-3).fit(erased, columns).score(erased, columns) < 1e-3
    assert Ridge(1e-3).fit(before, columns).score(before, columns) > 0.05


def test_the_bundled_run_follows_the_encoding_and_not_the_probe():
    run, site = cfinterp.load("regression", device="cpu"), Site("resid_post", 3, "query")
    seen, batch = run.task.sample(2048, 1, n=16), run.task.sample(256, n=16)
    noise = seen.latents["u_z_minus_theta"]
    activations = hooks.collect(run.model, seen, "resid_post", "query", layers=[3])
    chance = torch.randn(2048, generator=seeded("chance"))
    bank = probes.fit_bank(activations, {"noise": noise, "chance": chance, "coin": chance > 0})
    encoded, before = hooks.encoding(run.model, seen, noise, site), run.predict(batch)

    def moved(direction, amount=1.0):
        with hooks.steer(run.model, direction, amount, positions="query"):
            return float((run.predict(batch) - before).mean())

    with warnings.catch_warnings(action="error"):
        assert abs(moved(bank.get("noise"))) < 0.1 and 0.5 < moved(encoded) < 1.5
    with pytest.warns(UserWarning, match="next to nothing of 'chance'"):
        moved(bank.get("chance"))
    with pytest.warns(UserWarning, match="its accuracy"):
        moved(bank.get("coin"), [0.0, 1.0])


def test_only_erasing_the_true_variable_takes_away_the_index_slope():
    run, site = cfinterp.load("regression", device="cpu"), Site("resid_post", 3, "query")
    seen = run.task.sample(1024, 1, n=16)
    noise = seen.latents["u_z_minus_theta"]

    def slope(values):
        with hooks.erase(run.model, hooks.encoding(run.model, seen, values, site)):
            return run.evaluate(256, n=16)["slope"].value

    assert slope(noise) < 0.3 and min(slope(noise.roll(k, 0)) for k in (1, 2, 3)) > 0.6


def test_an_alignment_steers_and_erases_at_its_own_sites(regression):
    model, task = regression
    pairs = causal.swaps(task, "abduct", "noise", 32, n=3)
    sites = [Site("z", 0, "index"), Site("resid_post", 1, "index")]
    one, both = (
        hooks.align(model, pairs, at, 2, steps=1, controls=False) for at in (sites[0], sites)
    )

    def read(site):
        return hooks.collect(model, pairs.base, site.name, "index")[site.key].flatten(1)

    before = read(sites[0])
    with hooks.steer(model, one, [1.0, -2.0]):
        shift = read(sites[0]) - before
    torch.testing.assert_close(shift, (one.basis @ torch.tensor([1.0, -2.0])).expand_as(shift))
    with hooks.erase(model, both):
        for site, basis, centre in zip(sites, both.bases, both.centres, strict=True):
            assert ((read(site) - centre) @ basis).abs().max() < 1e-4 < read(site).std(0).min()
    with pytest.raises(InputError, match="do not correspond"), hooks.steer(model, both):
        pass


def test_erasing_pooled_positions_warns_that_each_stays_readable(regression):
    model, task = regression
    batch, names = task.sample(400, n=3), ["index", "query"]
    values = batch.latents["x_cf"]

    def readable():
        seen = hooks.collect(model, batch, "resid_post", "query")["resid_post", 1].double()
        return Ridge(1e-3).fit(seen, values).score(seen, values)

    both, index, query = (
        hooks.encoding(model, batch, values, Site("resid_post", 1, at)) for at in (names, *names)
    )
    with pytest.warns(UserWarning, match="pools several"), hooks.erase(model, both):
        assert readable() > 0.05
    with (
        warnings.catch_warnings(action="error"),
        hooks.erase(model, index),
        hooks.erase(model, query),
    ):
        assert readable() < 1e-3


def test_bad_values_for_an_encoding(regression):
    model, task = regression
    batch, site = task.sample(8, n=3), Site("resid_post", 1, "query")
    for values, words in (
        (torch.ones(8), "must vary"),
        (torch.arange(7.0), r"\[8\]"),
        (torch.arange(8.0).log(), "NaN or infinity"),
        (["a"] * 8, "not this list"),
    ):
        with pytest.raises(InputError, match=words):
            hooks.encoding(model, batch, values, site)
    few = hooks.encoding(model, batch, torch.arange(8.0), site)
    with pytest.warns(UserWarning, match="may stay readable"), hooks.erase(model, few):
        pass
