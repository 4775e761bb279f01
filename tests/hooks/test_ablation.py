import numpy as np
import pytest
import torch

from cfinterp import InputError, hooks, metrics
from cfinterp.models import Adapter, adapter
from cfinterp.tasks.scoring import sequence_errors


@pytest.mark.parametrize(
    ("mode", "by_position"), [("zero", False), ("mean", False), ("mean", True), ("resample", False)]
)
def test_ablation_equals_a_hook_written_by_hand(regression, monkeypatch, mode, by_position):
    model, task = regression
    monkeypatch.setitem(adapter.CHUNK_BYTES, "cpu", 30_000)
    batch, reference = task.sample(7, n=4), task.sample(7, seed=1, n=4)
    other = model.run_with_cache(reference)[1]["z", 1][:, :, 1]
    value = {"zero": 0, "mean": other.mean(0 if by_position else (0, 1)), "resample": other}[mode]

    def by_hand(z, hook):
        z = z.clone()
        z[:, :, 1] = value
        return z

    expected = model.run_with_hooks(batch, [("blocks.1.attn.hook_z", by_hand)])
    with hooks.ablate(
        model,
        [(1, 1)],
        mode=mode,
        reference=None if mode == "zero" else reference,
        by_position=by_position,
    ):
        torch.testing.assert_close(model.run_with_cache(batch)[0], expected, atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(
            hooks.predict(model, batch), expected[:, -1], atol=1e-4, rtol=1e-4
        )
    assert not torch.allclose(model(batch), expected, atol=1e-2)


def test_zero_ablation_equals_zeroing_the_weights(regression):
    model, task = regression
    batch = task.sample(4)
    with hooks.ablate(model, attention=[0], mlps=[1]):
        ablated = hooks.predict(model, batch)
    first, second, _ = model.fused.blocks
    for weight in (first.attn_out.weight, *second.mlp_out.parameters()):
        weight.data.zero_()
    torch.testing.assert_close(ablated, model.fused(batch), atol=1e-4, rtol=1e-4)


def test_the_mean_leaves_padding_out(regression):
    model, task = regression
    batch = task.sample(9)
    z = model.run_with_cache(batch)[1]["z", 0]
    with hooks.ablate(model, [(0, 0)], mode="mean", reference=batch):
        found = hooks.collect(model, batch, "z", 0)["z", 0][0, 0]
    torch.testing.assert_close(found, z[batch.mask][:, 0].mean(0))


def test_the_model_is_left_as_found_when_users_code_raises(repeat, attached_hooks):
    model, task = repeat
    batch = task.sample(3)
    model.lens.add_hook("blocks.0.attn.hook_z", lambda z, hook: 2 * z)
    before, expected = attached_hooks(model.lens), model(batch)
    with pytest.raises(ZeroDivisionError), hooks.ablate(model, [(0, 1)]):
        raise ZeroDivisionError
    calls = iter([torch.zeros(3)])
    with pytest.raises(KeyError):
        hooks.ablation_sweep(
            model,
            batch,
            lambda outputs, batch: next(calls, None) if calls.__length_hint__() else {}[0],
            heads=[(2, 0)],
        )
    assert attached_hooks(model.lens) == before
    assert torch.equal(model(batch), expected)


@pytest.mark.parametrize("family", ["ours", "llama", "gpt2", "bert"])
@pytest.mark.parametrize("max_bytes", [None, 60_000])
def test_the_sweep_equals_ablating_each_head_alone(
    repeat, pretrained, tokens, attached_hooks, family, max_bytes
):
    model = repeat[0].lens if family == "ours" else pretrained(family)
    mask = torch.ones_like(tokens)
    mask[0, 9:] = 0
    batch = Adapter(model).as_batch(tokens, mask).replace(targets=tokens.roll(-1, 1))
    model(tokens)  # a 3.x bridge attaches hooks of its own on its first pass
    before = attached_hooks(model)
    table = hooks.ablation_sweep(
        model, batch, mode="mean", reference=tokens.flip(1), max_bytes=max_bytes
    )
    assert attached_hooks(model) == before
    intact = sequence_errors(model(tokens, attention_mask=mask), batch).mean()
    for row in table.itertuples():
        with hooks.ablate(model, [(row.layer, row.head)], mode="mean", reference=tokens.flip(1)):
            error = sequence_errors(model(tokens, attention_mask=mask), batch).mean()
        assert row.effect == pytest.approx((error - intact).item(), abs=1e-4)
        assert row.low < row.effect < row.high


def test_a_sweep_inside_an_ablation_sees_it(regression):
    model, task = regression
    batch, reference = task.sample(5, n=3), task.sample(5, seed=1, n=3)
    with hooks.ablate(model, [(0, 0), (2, 0)], mode="resample", reference=reference):
        table = hooks.ablation_sweep(model, batch, heads=[(1, 0), (1, 1)])
        with hooks.ablate(model, [(1, 1)]):
            error = sequence_errors(hooks.predict(model, batch), batch).mean().item()
    assert table["baseline"][1] + table["effect"][1] == pytest.approx(error, rel=1e-4)


def test_sweep_in_bfloat16_under_a_metric_of_ones_own(pretrained, tokens):
    def last_logit(logits, batch):
        return logits[:, -1, 5]

    full = hooks.ablation_sweep(pretrained("llama"), tokens, last_logit)
    half = hooks.ablation_sweep(pretrained("llama").to(torch.bfloat16), tokens, last_logit)
    assert full["baseline"][0] == pytest.approx(
        pretrained("llama")(tokens)[:, -1, 5].mean().item(), abs=1e-4
    )
    assert np.corrcoef(full["effect"], half["effect"])[0, 1] > 0.95
    with pytest.raises(InputError, match="one number a prompt"):
        hooks.ablation_sweep(pretrained("llama"), tokens, lambda logits, batch: logits.mean())


def test_bad_ablations(regression):
    model, task = regression
    batch = task.sample(4, n=3)
    for options, message in (
        ({"heads": [(1, 2)]}, "No head 1.2.*heads 0 to 1"),
        ({"mlps": [-1]}, "layers 0 to 2"),
        ({"heads": [(0, 0)], "mode": "mean"}, "needs reference"),
        ({"heads": [(0, 0)], "mode": "resample", "reference": task.sample(4, n=5)}, "same length"),
        ({"heads": [(0, 0)], "mode": "resample", "reference": batch[:2]}, "only 2"),
    ):
        with pytest.raises(InputError, match=message), hooks.ablate(model, **options):
            hooks.predict(model, batch)


@pytest.mark.parametrize("mode", ["zero", "mean", "resample"])
def test_neurons_and_heads_at_a_position_equal_hooks_written_by_hand(regression, mode):
    model, task = regression
    batch, reference = task.sample(5, n=3), task.sample(5, seed=1, n=3)
    other = model.run_with_cache(reference)[1]

    def by_hand(units):
        def change(x, hook):
            x, lent = x.clone(), other[hook.name]
            value = {"zero": 0 * lent, "mean": lent.mean((0, 1)).expand_as(x), "resample": lent}[
                mode
            ]
            x[:, 6, units] = value[:, 6, units]
            return x

        return change

    edits = [("blocks.0.mlp.hook_post", by_hand([2, 9])), ("blocks.1.attn.hook_z", by_hand(1))]
    expected = model.run_with_hooks(batch, edits)[:, -1]
    how = {"positions": "index", "mode": mode, "reference": None if mode == "zero" else reference}
    with hooks.ablate(model, [(1, 1)], neurons=[(0, 2), (0, 9)], **how):
        torch.testing.assert_close(hooks.predict(model, batch), expected, atol=1e-4, rtol=1e-4)
    groups = {"both": [(1, 1), hooks.Site("mlp_post", 0, neurons=[2, 9])], "none": []}
    table = hooks.ablation_sweep(model, batch, mlps=[2], neurons=[(0, 2)], groups=groups, **how)
    rise = sequence_errors(expected, batch).mean().item() - table["baseline"][0]
    assert abs(rise) > 1e-2 and table["site"][:2].tolist() == ["mlp_out", "mlp_post"]
    # The last MLP's output at the index reaches no read.
    assert table["effect"][[0, 2, 3]].tolist() == pytest.approx([0, rise, 0], abs=2e-3)


def test_ablating_the_last_token_of_plain_ids_is_not_reported_as_harmless(repeat, tokens):
    model = repeat[0]
    with pytest.raises(InputError, match="none follows"):
        hooks.ablation_sweep(model, tokens, positions=-1)
    intact = hooks.predict(model, tokens).log_softmax(-1)
    with hooks.ablate(model, [(0, 1)], positions=-1):
        ablated = hooks.predict(model, tokens).log_softmax(-1)
    expected = (intact.exp() * (intact - ablated)).sum(-1).mean().item()
    table = hooks.ablation_sweep(model, tokens, metrics.kl, heads=[(0, 1)], positions=-1)
    assert table["effect"][0] == pytest.approx(expected, rel=1e-2) and expected > 1e-5


@pytest.mark.parametrize(
    "how", [{"mode": "mean"}, {"mode": "mean", "by_position": True}, {"mode": "resample"}]
)
def test_a_reference_may_be_given_as_its_activations(repeat, how):
    model, task = repeat
    batch, reference = task.sample(6), task.sample(6, seed=1)
    given, collected = (
        hooks.ablation_sweep(model, batch, reference=each, **how)["effect"]
        for each in (reference, hooks.collect(model, reference, "z"))
    )
    assert given.abs().min() > 0 and collected.tolist() == pytest.approx(given.tolist(), abs=1e-6)
    for partial in ({"layers": [0]}, {"positions": "query"}):
        with pytest.raises(InputError, match="at all positions"):
            hooks.ablation_sweep(
                model, batch, reference=hooks.collect(model, reference, "z", **partial), **how
            )


def test_estimates_are_the_effects_of_faint_heads_and_zero_for_a_silent_one(repeat):
    model, task = repeat
    for block in model.fused.blocks:
        block.attn_out.weight.data *= 0.01
    model.fused.blocks[1].attn_out.weight.data[:, :8] = 0
    batch = task.sample(16)
    exact, estimated = (
        hooks.ablation_sweep(model, batch, exact=each)["effect"] for each in (True, False)
    )
    assert estimated.tolist() == pytest.approx(exact.tolist(), abs=0.03 * exact.abs().max())
    assert estimated[2] == 0 and estimated.drop(2).abs().min() > 0
    with pytest.raises(InputError, match="no gradient"):
        hooks.ablation_sweep(
            model, batch, lambda out, chunk: 2 * metrics.kl(out, chunk), exact=False
        )


@pytest.mark.parametrize(
    ("metric", "words"),
    [
        (lambda out, batch: metrics.mse(out, batch), "near zero in a trained model"),
        (lambda out, batch: (out - batch.clean_outputs).square().sum(-1).sqrt(), "no gradient"),
    ],
)
def test_the_users_own_metric_is_refused_where_no_estimate_holds(regression, metric, words):
    model, task = regression
    with pytest.raises(InputError, match=words):
        hooks.ablation_sweep(model, task.sample(4, n=3), metric, exact=False)


def test_the_users_own_metric_is_refused_where_no_target_follows(pretrained, tokens):
    with pytest.raises(InputError, match="none follows"):
        hooks.ablation_sweep(
            pretrained("gpt2"), tokens, lambda *given: metrics.kl(*given), positions=-1
        )
