import io
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from ipykernel.iostream import OutStream

from cfinterp import InputError, hooks
from cfinterp.hooks import Site
from cfinterp.hooks.core import engine, sweeps
from cfinterp.models import Adapter, adapter
from cfinterp.models.hooking import hook_name
from cfinterp.tasks import Regression

ARCHITECTURES = [
    {},
    {"gated_mlp": True, "positions": "rotary"},
    {"kind": "attn_only"},
    {"kind": "mlp_only"},
]


@pytest.mark.parametrize("options", ARCHITECTURES)
def test_every_site_of_the_direct_pass_is_transformer_lens_own(random_model, options):
    task = Regression(dim=2, n_max=6)
    model, batch = random_model(task, **options), task.sample(5, n=4)
    acts = hooks.collect(model, batch, Adapter(model).sites)
    assert model.built_lens is None
    _, cache = model.run_with_cache(batch)
    for key, found in acts.items():
        torch.testing.assert_close(found, cache[hook_name(*key)], atol=1e-4, rtol=1e-4)
    assert Adapter(model).runs_directly() and Adapter(model.lens).sites == Adapter(model).sites


@pytest.mark.parametrize(
    ("site", "shape"),
    [
        (Site("resid_post", 1, "query"), (5, 16)),
        (Site("resid_post", 1, ["index", "query"]), (5, 2, 16)),
        (Site("z", 1, head=1), (5, 14, 8)),
        (Site("v", 1, -2, head=[0, 1]), (5, 2, 8)),
        (Site("mlp_post", 0, "x_z", neurons=[3, 5, 7]), (5, 3)),
    ],
)
def test_a_change_gets_its_sites_part_however_the_model_is_called(
    regression, attached_hooks, site, shape
):
    model, task = regression
    batch, seen = task.sample(5), []

    def double(activation, running):
        seen.append((activation.shape, running.latents["z"].tolist()))
        return activation.mul_(2)

    with hooks.intervene(model, site, double):  # before the lens exists
        direct, through = hooks.predict(model, batch), model(batch)
    assert seen == [(shape, batch.latents["z"].tolist())] * 2
    torch.testing.assert_close(direct, through[range(5), batch.read_at], atol=1e-4, rtol=1e-4)
    assert not torch.allclose(direct, hooks.predict(model, batch), atol=1e-3)
    assert attached_hooks(model.lens)[0] == 0


@pytest.mark.parametrize("family", ["ours", "llama"])
def test_gradients_equal_those_through_a_transformer_lens_hook(repeat, pretrained, tokens, family):
    model = repeat[0] if family == "ours" else pretrained(family)
    shape = Adapter(model)
    push = torch.zeros(shape.d_model, requires_grad=True)
    with hooks.intervene(model, Site("resid_pre", 1, [3, 3]), lambda x, _: x + push):
        assert not hooks.predict(model, tokens).requires_grad
        [found] = torch.autograd.grad(hooks.predict(model, tokens, grad=True)[..., 5].sum(), push)
    edit = ("blocks.1.hook_resid_pre", lambda x, hook: x + (torch.arange(12) == 3)[:, None] * push)
    [expected] = torch.autograd.grad(
        shape.lens.run_with_hooks(tokens, fwd_hooks=[edit])[..., 5].sum(), push
    )
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)
    assert expected.norm() > 0.01


@pytest.mark.parametrize("family", ["ours", "rotary", "gpt2", "llama", "bert"])
def test_starting_at_a_late_position_changes_no_number(
    repeat, random_model, pretrained, tokens, family
):
    own = {"ours": repeat[0], "rotary": random_model(repeat[1], positions="rotary")}
    model = own.get(family) or pretrained(family)
    shape, mask = Adapter(model), torch.ones_like(tokens)
    mask[0, 10:], mask[1, : 3 * (family not in own)] = 0, 0
    batch = shape.as_batch(tokens, mask).replace(targets=tokens.roll(-1, 1))
    groups = {
        i: [Site(name, 0, [-4, -2]), (1, 1)]
        for i, name in enumerate(["k", "resid_post", "mlp_out"])
    }

    def sweep():
        return hooks.ablation_sweep(model, batch, groups=groups, positions=-3)["effect"].tolist()

    late = sweep()
    assert engine.Replay(shape, batch).first_position(6) == (0 if family == "bert" else 6)
    lengths = set()
    with shape.lens.blocks[-1].register_forward_pre_hook(lambda _, x: lengths.add(x[0].shape[1])):
        assert sweep() == pytest.approx(late, abs=1e-4) and max(map(abs, late)) > 1e-3
    assert lengths == {12}  # a user's hook sees every position


def test_a_direct_call_tells_the_change_its_tokens_and_padding(pretrained, tokens):
    model, mask, seen = pretrained("llama"), torch.ones_like(tokens), []
    mask[0, 8:] = 0
    with hooks.intervene(
        model, Site("resid_post", 0, -1), lambda x, batch: seen.append(batch) or 0 * x
    ):
        padded, alone = model(tokens, attention_mask=mask), model(tokens[:1, :8])
    torch.testing.assert_close(padded[0, 7], alone[0, 7], atol=1e-4, rtol=1e-4)
    assert torch.equal(seen[0].inputs, tokens) and torch.equal(seen[0].real_tokens, mask.bool())


@pytest.mark.parametrize("family", ["ours", "hooked", "gpt2"])
def test_threads_get_their_own_results_or_a_refusal(repeat, pretrained, tokens, family):
    model = {"ours": repeat[0], "hooked": repeat[0].lens}.get(family) or pretrained(family)

    def sweep(shift):
        return hooks.ablation_sweep(model, tokens.roll(shift, 1), heads=[(1, 0)])["effect"][0]

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(sweep, range(9))) == pytest.approx(
            list(map(sweep, range(9))), abs=1e-6
        )
        with hooks.ablate(model, [(0, 0)]):
            for call in (
                lambda: sweep(0),
                lambda: Adapter(model).lens(tokens),
                hooks.ablate(model, [(0, 1)]).__enter__,
            ):
                with pytest.raises(InputError, match="Another thread"):
                    pool.submit(call).result()
        assert pool.submit(sweep, 0).result() == sweep(0)


@pytest.mark.parametrize(("seconds", "shown"), [(0, False), (60, True)])
def test_only_a_slow_sweep_shows_progress(regression, monkeypatch, capsys, seconds, shown):
    model, task = regression
    monkeypatch.setattr("tqdm.std.time", itertools.count(step=seconds).__next__)
    hooks.patch(model, task.pairs(4), layers=[2])
    printed = capsys.readouterr().err
    assert "Patching: 100%" in printed if shown else printed == ""


def test_a_notebook_redraws_the_bar_more_often_than_a_log(monkeypatch):
    def draws(stream):
        monkeypatch.setattr("sys.stderr", stream)
        monkeypatch.setattr("tqdm.std.time", lambda: now)
        now = 0
        with sweeps.progress("Work", 30) as advance:
            for now in range(1, 31):  # noqa: B007
                advance(1)
        return stream.getvalue().count("Work")

    notebook = type("Cell", (io.StringIO,), {"__module__": OutStream.__module__})
    assert draws(io.StringIO()) == 3 and draws(notebook()) == 28


def test_bad_interventions(regression, monkeypatch):
    monkeypatch.setitem(adapter.CHUNK_BYTES, "cpu", 30_000)
    model, task = regression
    for site, change, message in (
        (lambda: Site("resid_post", 0, head=1), None, "no heads"),
        (lambda: Site("z", 0, neurons=[1]), None, "no neurons"),
        (lambda: Site("z", -1), None, "whole numbers"),
        (lambda: Site("mlp_post", 0, neurons=[False] * 31 + [True]), None, "whole numbers"),
        (lambda: Site("z", 0, torch.full((7,), -1)), None, "chooses no position"),
        (lambda: Site("z", 3), None, "layers 0 to 2"),
        (lambda: Site("pattern", 0), None, "site to edit"),
        (lambda: "z", None, "hooks.Site"),
        (lambda: Site("mlp_post", 0, neurons=32), None, "neurons 0 to 31"),
        (lambda: Site("z", 0), lambda x, batch: None, "must return a tensor"),
        (lambda: Site("resid_pre", 0, "query"), lambda x, batch: torch.ones(7, 16), "batch.rows"),
    ):
        with (
            pytest.raises(InputError, match=message),
            hooks.intervene(model, site(), change or (lambda x, _: x)),
        ):
            hooks.predict(model, task.sample(7))
    assert Adapter(model).attached_hooks() == ([], set())
