import copy
from importlib.metadata import version

import pytest
import torch

from cfinterp import InputError, hooks
from cfinterp.devices import seeded
from cfinterp.models import ModelConfig
from cfinterp.models.seam.lens import lens_parameters, lens_views
from cfinterp.tasks import GridWorld, Regression, Repeat
from cfinterp.tasks.batch import take

VARIANTS = [
    {},
    {"kind": "attn_only"},
    {"kind": "mlp_only"},
    {"gated_mlp": True},
    {"positions": "rotary"},
    {"read_in": "shared", "n_layers": 1, "n_heads": 3},
]
TASKS = [
    Regression(dim=2, n_max=5),
    Regression(index_token="scalar"),
    Repeat(),
    GridWorld("synthesis", 3),
]


def test_the_lens_is_transformer_lens_own(regression):
    expected = "HookedTransformer" if version("transformer-lens") < "4" else "TransformerBridge"
    assert type(regression[0].lens).__name__ == expected


@pytest.mark.parametrize("options", VARIANTS)
@pytest.mark.parametrize("task", TASKS)
def test_fused_path_and_lens_agree_in_outputs_and_gradients(random_model, task, options):
    model, batch = random_model(task, **options).double(), task.sample(5)
    fused, hooked = model.fused(batch), take(model(batch), batch.read_at)
    torch.testing.assert_close(fused, hooked, atol=1e-4, rtol=1e-4)

    task.loss(hooked, batch, 0.0).backward()
    theirs = {name: p.grad for name, p in lens_parameters(model.lens).items()}
    read_in = [p.grad.clone() for p in model.fused.read_in.parameters()]
    model.zero_grad()
    task.loss(fused, batch, 0.0).backward()
    torch.testing.assert_close(
        [p.grad for p in model.fused.read_in.parameters()], read_in, atol=1e-3, rtol=1e-4
    )
    ours = lens_views(model.fused, lambda p: p.grad if p.requires_grad else p * torch.nan)
    compared = [
        name
        for name in ours
        if "embed.W_U" in name or "embed." not in name.removeprefix("unembed.")
    ]
    for name in compared:
        if not ours[name].isnan().any():
            torch.testing.assert_close(ours[name], theirs[name], atol=1e-3, rtol=1e-4, msg=name)
    assert len(compared) > 10


@pytest.mark.parametrize("options", VARIANTS)
def test_a_packed_query_equals_the_ordinary_prompt(random_model, options):
    task = Regression(dim=2, n_max=7, groups=3, group_size=2)
    model, packed = random_model(task, **options), task.training_batch(2, seeded(0), 1.0)
    together = model.fused(packed)
    for row in range(2):
        for query, at in enumerate(packed.read_at[row]):
            values, n = packed.inputs[row : row + 1], packed.position_ids[row, at] // 2
            x, y = values[:, 0 : 2 * n : 2], values[:, 1 : 2 * n : 2]
            alone = task.prompt(x=x, y=y, z=values[:, at - 1, 0], x_cf=values[:, at])
            torch.testing.assert_close(
                hooks.predict(model, alone)[0], together[row, query], atol=1e-3, rtol=1e-4
            )
    leaking = model.fused(packed.replace(visible=None))
    assert torch.allclose(leaking, together) == (options.get("kind") == "mlp_only")


def test_the_cache_adds_up_with_positions_counted_once(regression):
    model, task = regression
    batch = task.sample(3, n=4)
    outputs, cache = model.run_with_cache(batch)
    assert type(cache).__name__ == "ActivationCache"
    assert cache["pattern", 1].shape == (3, 2, 10, 10)
    torch.testing.assert_close(cache["resid_pre", 0], model.fused.read_in(batch))
    torch.testing.assert_close(cache.decompose_resid().sum(0), cache["resid_post", 2])
    torch.testing.assert_close(outputs, model(batch))


def test_users_hooks_see_and_change_our_embedding(regression, attached_hooks):
    model, task = regression
    batch, before = task.sample(3), attached_hooks(model.lens)
    erased = model.run_with_hooks(batch, [("hook_embed", lambda x, hook: 0 * x)])
    torch.testing.assert_close(erased[0], erased[1])
    assert not torch.allclose(model(batch)[0], model(batch)[1])
    assert attached_hooks(model.lens) == before


def test_a_token_models_lens_works_alone_and_shares_its_weights(repeat):
    model, task = repeat
    batch = task.sample(3)
    torch.testing.assert_close(model.lens(batch.inputs), model(batch))
    twin, before = copy.deepcopy(model), model.fused(batch)
    model.lens.blocks[0].attn.W_O.data[1] = 0
    assert not torch.allclose(model.fused(batch), before)
    torch.testing.assert_close(model.fused(batch), hooks.predict(model, batch))
    torch.testing.assert_close(hooks.predict(twin, batch), before)


def test_half_precision_keeps_the_residual_stream_and_output_in_float32(regression):
    model, task = regression
    batch, seen = task.sample(8), []
    model.fused.blocks[1].register_forward_hook(lambda _, __, out: seen.append(out.dtype))
    half, full = model.fused(batch, half=True), model.fused(batch)
    assert half.dtype == seen[0] == torch.float32
    assert 0 < (half - full).abs().max() < 0.05 * full.abs().max()


def test_bad_batches(regression):
    model, task = regression
    batch = task.sample(2, n=3)
    for bad, message in (
        (Regression(dim=2, n_max=9).sample(2, n=9), "20 tokens.*holds 14"),
        (Regression(n_max=6).sample(2), r"\[batch, pos, 2\]"),
        (batch.replace(inputs=batch.inputs * torch.nan), "NaN"),
        (task.training_batch(2, seeded(0), 0.0), "training only"),
    ):
        with pytest.raises(InputError, match=message):
            model(bad)
    with pytest.raises(InputError, match="even head width"):
        ModelConfig(d_model=12, positions="rotary")


def test_prompts_of_another_task_are_refused(regression):
    model, _ = regression
    assert hooks.predict(model, Regression(dim=2, n_max=3, prior="normal").sample(2)).shape == (
        2,
        2,
    )
    with pytest.raises(InputError, match="other tokens or outputs"):
        hooks.predict(model, Regression(dim=2, n_max=6, index_token="scalar").sample(2))
