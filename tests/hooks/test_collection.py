import pytest
import torch

from cfinterp import InputError, hooks
from cfinterp.models import adapter


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setitem(adapter.CHUNK_BYTES, "cpu", 40_000)


def test_collect_equals_the_cache(regression, small_chunks):
    model, task = regression
    batch, sites = task.sample(9), ["resid_post", "z", "mlp_out", "pattern", "k"]
    _, cache = model.run_with_cache(batch)
    acts = hooks.collect(model, batch, sites, "query")
    assert len(list(hooks.stream(model, batch))) > 2 and len(acts) == 15
    for (site, layer), found in acts.items():
        whole = cache[site, layer].transpose(1, 2) if site == "pattern" else cache[site, layer]
        torch.testing.assert_close(found, whole[torch.arange(9), batch.positions["query"]])
    torch.testing.assert_close(hooks.collect(model, batch, "z", -1)["z", 1], acts["z", 1])
    everything = hooks.collect(model, batch, "pattern", layers=[1])
    assert torch.equal(everything.mask, batch.mask)
    torch.testing.assert_close(
        everything["pattern", 1], cache["pattern", 1] * batch.mask[:, None, :, None]
    )


def test_a_pass_stops_at_the_last_site(regression):
    model, task = regression
    reached = []
    model.lens.add_hook("blocks.1.hook_resid_post", lambda x, hook: reached.append(1))
    hooks.collect(model, task.sample(2), "z", layers=[1])
    assert not reached
    hooks.collect(model, task.sample(2), "z", layers=[2])
    assert reached


@pytest.mark.parametrize(
    ("kind", "side"), [("llama", "left"), ("gpt2", "left"), ("gpt2", "right"), ("bert", "right")]
)
def test_padding_changes_nothing(pretrained, tokens, kind, side):
    model, mask = pretrained(kind), torch.ones_like(tokens)
    real = slice(4, None) if side == "left" else slice(8)
    mask[0] = 0
    mask[0, real] = 1
    sites = ["resid_post", "z", "v"]
    padded = hooks.collect(model, tokens, sites, [-3, -1], attention_mask=mask)
    alone = hooks.collect(model, tokens[:1, real], sites, [-3, -1])
    for key in alone:
        torch.testing.assert_close(padded[key][:1], alone[key], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_sites_add_up_to_the_residual_stream(pretrained, tokens, kind):
    acts = hooks.collect(
        pretrained(kind), tokens, ["resid_pre", "attn_out", "mlp_out", "resid_post"], layers=[1]
    )
    *parts, total = acts.values()
    torch.testing.assert_close(sum(parts), total, atol=1e-4, rtol=1e-4)


def test_dropout_is_off_and_the_mode_is_put_back(pretrained, tokens):
    model = pretrained("gpt2")
    expected = hooks.collect(model, tokens)["resid_post", 2]
    model.train()
    torch.testing.assert_close(hooks.collect(model, tokens)["resid_post", 2], expected)
    assert model.training and model.original_model.training


def test_text_is_tokenised(pretrained):
    acts = hooks.collect(pretrained("llama"), ["a cat", "an owl, too"], layers=[0])
    assert acts.mask.sum(1).tolist() == [5, 10]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sites": ["resid"]}, "Unknown site 'resid'.*resid_post"),
        ({"positions": "answer"}, "Unknown position.*index, query"),
        ({"positions": [14]}, "0 to 13"),
        ({"layers": [3]}, "layers 0 to 2"),
        ({"max_bytes": 1000}, "hooks.stream"),
    ],
)
def test_bad_requests(regression, options, message):
    model, task = regression
    with pytest.raises(InputError, match=message):
        hooks.collect(model, task.sample(4), **options)


def test_an_attention_only_model_has_no_mlp_site(random_model, repeat):
    model = random_model(repeat[1], kind="attn_only")
    with pytest.raises(InputError, match="Unknown site 'mlp_out'"):
        hooks.collect(model, repeat[1].sample(2), "mlp_out")


def test_masks_and_lists_of_names_choose_positions(regression):
    model, task = regression
    batch = task.sample(3, n=2)
    whole = hooks.collect(model, batch)["resid_post", 1]
    named = hooks.collect(model, batch, positions=["index", "query"])["resid_post", 1]
    torch.testing.assert_close(named, whole[:, -2:])
    mask = torch.eye(3, 6, dtype=torch.bool)
    masked = hooks.collect(model, batch, positions=mask)
    assert torch.equal(masked.mask, mask)
    torch.testing.assert_close(masked["resid_post", 1][mask], whole[mask])
    for positions, message in (
        (torch.full((3,), -1), "-1 means none"),
        ([True, False], "whole numbers"),
        (torch.ones(3), "integers"),
        (mask[:, 0], "mask of positions"),
    ):
        with pytest.raises(InputError, match=message):
            hooks.collect(model, batch, positions=positions)


def test_a_stream_refuses_to_outlive_an_ablation(regression):
    model, task = regression
    with hooks.ablate(model, [(0, 0)]):
        stream = hooks.stream(model, task.sample(3))
        assert len(list(stream)) == 1
    with pytest.raises(InputError, match="hooks have changed"):
        list(stream)
