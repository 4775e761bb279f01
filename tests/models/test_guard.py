"""Every use of the bare `model.lens` gives the model's result or points to the right call."""

import copy
import dataclasses
import functools

import pytest
import torch
from transformer_lens.tools import analysis

from cfinterp import InputError, hooks
from cfinterp.models import Model, ModelConfig
from cfinterp.models.read_in import token_ids
from cfinterp.tasks import GridWorld, Regression, Repeat
from cfinterp.tasks.batch import take

close = functools.partial(torch.testing.assert_close, atol=1e-4, rtol=1e-4)


def process(lens, **options):
    name = "process_weights_" if hasattr(lens, "process_weights_") else "enable_compatibility_mode"
    getattr(lens, name)(**options)


@pytest.mark.parametrize("task", [Regression(n_max=5), GridWorld()])
def test_a_lens_without_its_read_in_refuses(random_model, attached_hooks, task):
    model, batch = random_model(task), task.sample(3)
    lens, ids, before = model.lens, token_ids(batch), model(batch)
    attached = attached_hooks(lens)
    uses = [
        lambda: lens(batch.inputs),
        lambda: lens(batch),
        lambda: lens.forward(ids),
        lambda: lens.embed(ids),
        lambda: lens.input_to_embed(ids),
        lambda: lens.run_with_cache(ids),
        lambda: lens.run_with_hooks(ids, fwd_hooks=[]),
        lambda: lens.generate(ids, max_new_tokens=1),
        lambda: copy.deepcopy(lens)(ids),
        lambda: process(lens),
        lambda: lens.to(torch.float64),
        lambda: lens.half(),
        lambda: analysis.attribution_patch(lens, ids, ids, torch.sum),
        lambda: hooks.collect(lens, batch),
        lambda: hooks.head_scores(lens, ids),
        lambda: model.run_with_hooks(
            batch, [("blocks.0.hook_resid_post", lambda *_, **__: lens(ids))]
        ),
    ]
    if hasattr(analysis, "logit_lens"):
        uses += [lambda: analysis.logit_lens(lens, ids), lambda: lens.process_weights()]
    for use in uses:
        with pytest.raises(InputError, match=r"run\.model(\(batch\)|\.to_lens|`)"):
            use()
        lens.reset_hooks()
        assert torch.equal(model(batch), before)
    assert lens.to("cpu") is lens is model.lens
    assert lens.cfg.dtype == torch.float32
    assert attached_hooks(lens) == attached


def test_the_later_layers_run_alone_in_the_tasks_units(regression):
    model, task = regression
    outputs, cache = model.run_with_cache(task.sample(3))
    assert model.spec.output_scale > 2
    close(model.lens(cache["resid_pre", 1], start_at_layer=1), outputs)
    close(model.lens.unembed(model.lens.ln_final(cache["resid_post", -1])), outputs)
    with pytest.raises(InputError, match="next-token loss"):
        model(task.sample(3), return_type="loss")


def test_a_recurrent_lens_refuses_even_plain_tokens(random_model):
    task = Repeat(vocab=20, length=14, n_max=5)
    with pytest.raises(InputError, match=r"run\.model\(batch\)"):
        random_model(task, kind="gru").lens(task.sample(2).inputs)


def test_a_token_models_lens_generates_and_has_a_loss(repeat):
    model, task = repeat
    batch = task.sample(3)
    logits = model(batch)
    longer = model.lens.generate(batch.inputs[:, :5], 1, do_sample=False, stop_at_eos=False)
    assert torch.equal(longer[:, -1], logits[:, 4].argmax(-1))
    expected = torch.nn.functional.cross_entropy(logits[:, :-1].mT, batch.inputs[:, 1:])
    close(model.lens(batch.inputs, return_type="loss"), expected)


def test_processing_a_token_models_lens_leaves_the_model_as_it_was(repeat):
    model, task = repeat
    batch = task.sample(3)
    before, weights = model(batch), copy.deepcopy(model.state_dict())
    with pytest.raises(InputError, match="subtract the mean"):
        process(model.lens, center_unembed=True)
    process(model.lens)
    close(model(batch), before)
    close(model.read_unhooked(batch), take(before, batch.read_at))
    close(model.state_dict(), weights, atol=0, rtol=0)
    parts = analysis.direct_logit_attribution(model.lens, batch.inputs, 3).attribution
    close(parts.sum(0) + model.lens.b_U[3], before[:, -1, 3])
    model.fused.read_out.weight.data *= 2
    with pytest.raises(InputError, match="two different sets"):
        model(batch)


def test_casting_a_token_models_lens_makes_it_a_copy(repeat):
    model, task = repeat
    batch = task.sample(3)
    before = model(batch)
    with pytest.warns(UserWarning, match="separate copy"):
        wide = model.lens.to(torch.float64)
    close(wide(batch.inputs), before.double())
    assert torch.equal(model(batch), before)
    assert model.double().lens(batch.inputs).dtype == torch.float64


def test_a_replaced_weight_reaches_both_paths(regression):
    model, task = regression
    batch = task.sample(3)
    before, norm = model.read_unhooked(batch), model.lens.ln_final
    gain = next(norm.parameters())
    gain.data = 2 * gain.data
    after = model.read_unhooked(batch)
    assert not torch.allclose(after, before, atol=0.01)
    close(take(model(batch), batch.read_at), after)
    model.fused.ln_final.weight.data = model.fused.ln_final.weight.data / 2
    close(take(model(batch), batch.read_at), before)


def test_outputs_with_units_of_their_own():
    task = Regression(dim=2, n_max=4)
    spec = dataclasses.replace(task.spec, output_units=((50.0, 10.0), (-3.0, 0.5)))
    model, batch = Model(ModelConfig(n_layers=1, d_model=16), spec), task.sample(3)
    outputs, cache = model.run_with_cache(batch)
    close(take(outputs, batch.read_at), model.read_unhooked(batch))
    lens, ids = model.to_lens(batch)
    close(lens(ids), outputs, atol=1e-3)
    parts = cache.logit_attrs(cache.decompose_resid(pos_slice=-1), 1, pos_slice=-1)
    close(parts.sum(0) - 3, outputs[:, -1, 1])
    with pytest.raises(InputError, match="to_lens"):
        cache.accumulated_resid(apply_ln=True)


def test_cached_attention_scores_are_scores(repeat):
    model, task = repeat
    ids = task.sample(2).inputs
    _, cache = model.lens.run_with_cache(ids)
    by_hand = torch.einsum("bqhd,bkhd->bhqk", cache["q", 1], cache["k", 1]) / 8**0.5
    close(cache["attn_scores", 1].tril(), by_hand.tril())
    mask = (torch.arange(ids.shape[1]) != 3).long().expand_as(ids)
    _, cache = model.lens.run_with_cache(ids, attention_mask=mask)
    close(cache["attn_scores", 1].softmax(-1), cache["pattern", 1])


def test_a_bias_that_only_the_lens_has_reaches_the_tools_or_is_refused(regression):
    model, task = regression
    batch = task.sample(3)
    before = hooks.predict(model, batch)
    model.lens.b_U.data += 1
    close(hooks.predict(model, batch), before + 1)
    for call in (model.to_lens, model.read_unhooked):
        with pytest.raises(InputError, match="would be left out"):
            call(batch)
    model.lens.b_U.data.zero_()
    assert not model.needs_lens()


def test_the_model_refuses_what_it_would_misread(random_model, repeat, tokens):
    task, hole = GridWorld(), torch.arange(12).expand(6, -1) != 4
    with pytest.raises(InputError, match="Pass the batch"):
        hooks.predict(random_model(task), task.sample(2).inputs)
    with pytest.raises(InputError, match="on the right only"):
        hooks.predict(repeat[0], tokens, attention_mask=hole)
    batch = repeat[1].sample(2)
    with pytest.raises(InputError, match="leave position_ids out"):
        random_model(repeat[1], positions="rotary")(batch.replace(position_ids=0 * batch.inputs))
