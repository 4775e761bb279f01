"""TransformerLens's own tools on `to_lens`, for every bundled run."""

import functools

import pytest
import torch
from transformer_lens import patching
from transformer_lens.tools import analysis

import cfinterp
from cfinterp import InputError
from cfinterp.models.seam import standalone
from cfinterp.tasks import Regression
from cfinterp.tasks.batch import take
from cfinterp.training.run import bundled_names

close = functools.partial(torch.testing.assert_close, atol=2e-3, rtol=1e-3)


@pytest.fixture(scope="module", params=bundled_names())
def case(request):
    """A run's model, clean and corrupt prompts of one length, and `to_lens` of them."""
    run = cfinterp.load(request.param, device="cpu")
    batch = run.task.sample(4, n=min(run.task.sizes[0] + 2, run.task.sizes[-1]))
    clean, corrupt = batch[:2], batch[2:]
    return run.model, clean, corrupt, *run.model.to_lens(clean, corrupt)


def process(lens, **options):
    if hasattr(lens, "enable_compatibility_mode"):
        lens.enable_compatibility_mode(**options)
    else:
        lens.process_weights_(**options)


def metric(outputs):
    return outputs[:, -1, 0].sum()


def test_outputs_and_cache_are_the_models(case):
    model, clean, corrupt, lens, clean_ids, corrupt_ids = case
    assert type(lens) is type(model.lens)
    assert clean_ids.shape == clean.inputs.shape[:2]
    close(take(lens(corrupt_ids), corrupt.read_at), model.read_unhooked(corrupt))
    assert not torch.allclose(lens(clean_ids), lens(corrupt_ids), atol=0.01)
    (outputs, ours), (theirs_outputs, theirs) = (
        model.run_with_cache(clean),
        lens.run_with_cache(clean_ids),
    )
    close(theirs_outputs, outputs)
    for layer in range(model.config.n_layers):
        for site in ("resid_pre", "attn_scores", "pattern", "z", "attn_out", "resid_post"):
            close(theirs[site, layer], ours[site, layer])
        close(theirs["attn_scores", layer].softmax(-1), theirs["pattern", layer])
    close(theirs.decompose_resid().sum(0), ours["resid_post", -1])


def test_activation_patching(case):
    model, clean, corrupt, lens, clean_ids, corrupt_ids = case
    with torch.no_grad():
        _, cache = lens.run_with_cache(clean_ids)
        theirs = patching.get_act_patch_attn_head_out_all_pos(lens, corrupt_ids, cache, metric)
        source = model.run_with_cache(clean)[1]
    for layer, head in ((0, 1), (1, 2)):
        chosen = torch.arange(model.config.n_heads)[:, None] == head

        def patch(z, hook, chosen=chosen, layer=layer):
            return torch.where(chosen, source["z", layer], z)

        ours = model.run_with_hooks(corrupt, [(f"blocks.{layer}.attn.hook_z", patch)])
        close(theirs[layer, head], metric(ours))
    assert theirs.std() > 2e-3


def test_logit_lens(case):
    model, clean, _, lens, ids, _ = case
    outputs, cache = model.run_with_cache(clean)
    layers, net = range(model.config.n_layers), model.fused
    stream = torch.stack([*(cache["resid_pre", i] for i in layers), cache["resid_post", -1]])
    by_hand = net.output_units(net.read_out(net.ln_final(stream[:, :, -1])))
    close(by_hand[-1], outputs[:, -1])
    sources = [(lens, lens.run_with_cache(ids)[1]), (model.lens, cache)]
    if model.spec.output_units:
        with pytest.raises(cfinterp.InputError, match="lacks the units"):
            sources.pop()[1].accumulated_resid(apply_ln=True, pos_slice=-1)
    for source, held in sources:
        normed = held.accumulated_resid(apply_ln=True, pos_slice=-1)
        close(normed @ source.W_U + source.b_U, by_hand)
        if hasattr(analysis, "logit_lens"):
            close(analysis.logit_lens(source, cache=held).values, by_hand)
    if hasattr(analysis, "logit_lens"):
        close(analysis.logit_lens(lens, ids).values, by_hand)


def test_direct_logit_attribution(case):
    model, clean, *_ = case
    outputs, cache = model.run_with_cache(clean)
    net, parts = model.fused, cache.decompose_resid(pos_slice=-1)
    spread = (parts.sum(0).var(-1, correction=0, keepdim=True) + 1e-5).sqrt()
    read_out = net.read_out.weight[0] * net.output_units.scale[0]
    by_hand = (parts - parts.mean(-1, keepdim=True)) / spread * net.ln_final.weight @ read_out
    constant = net.ln_final.bias @ read_out + net.output_units.location[0]
    close(by_hand.sum(0) + constant, outputs[:, -1, 0])
    close(cache.logit_attrs(parts, 0, pos_slice=-1), by_hand)

    lens, ids = model.to_lens(clean)
    close(analysis.direct_logit_attribution(lens, ids, answer_tokens=0).attribution, by_hand)
    if hasattr(lens, "enable_compatibility_mode"):
        lens.enable_compatibility_mode()
    close(lens(ids), outputs)
    theirs = analysis.direct_logit_attribution(lens, ids, answer_tokens=0).attribution
    blocks = len(theirs) - 1 - (model.config.positions == "learned")
    close(theirs[-blocks:], by_hand[-blocks:])
    close(theirs.sum(0) + lens.b_U[0], outputs[:, -1, 0])
    close(model(clean), outputs)


def test_node_attribution(case):
    model, clean, corrupt, lens, clean_ids, corrupt_ids = case
    if model.config.kind == "attn_only":  # TransformerLens's graph always has MLP nodes
        with pytest.raises(ValueError, match="hook_mlp_out"):
            analysis.attribution_patch(lens, clean_ids, corrupt_ids, metric)
        return
    scores = analysis.attribution_patch(lens, clean_ids[:1], corrupt_ids[:1], metric).node_scores
    source, seen = model.run_with_cache(clean[:1])[1]["z", 1], []

    def keep(z, hook):
        seen.append(z.detach().requires_grad_())
        return seen[0]

    outputs = model.run_with_hooks(corrupt[:1], [("blocks.1.attn.hook_z", keep)])
    by_hand = ((source - seen[0]) * torch.autograd.grad(metric(outputs), seen)[0]).sum(-1)[0]
    theirs = torch.zeros_like(by_hand)
    for node, score in scores.items():
        if (node.kind, node.layer) == ("attn_head_out", 1):
            theirs[node.position, node.head] = score
    close(theirs, by_hand, atol=1e-3 * by_hand.abs().max().item())
    assert by_hand.abs().max() > 0


def test_prompts_whose_positions_differ():
    run = cfinterp.load("sde", device="cpu")
    short, long = (run.task.sample(2, n=n) for n in (run.task.sizes[0], run.task.sizes[-1]))
    assert not torch.equal(short.position_ids, long.position_ids[:, : short.length])
    lens, short_ids, long_ids = run.model.to_lens(short, long)
    close(lens(short_ids), run.model(short))
    close(lens(long_ids), run.model(long))


@pytest.mark.parametrize("gated", [False, True])
def test_processing_keeps_real_valued_outputs_or_is_refused(random_model, gated):
    task = Regression(n_max=5)
    model, batch = random_model(task, gated_mlp=gated), task.sample(3)
    lens, ids = model.to_lens(batch)
    with pytest.raises(InputError, match="subtract the mean"):
        process(lens, center_unembed=True)
    if gated and hasattr(lens, "process_weights_"):  # 3.x has no bias in the gate to fold into
        with pytest.raises(InputError, match="fold_ln=False"):
            process(lens)
        process(lens, fold_ln=False)
    else:
        process(lens)
    assert lens.W_E.mean(1).abs().max() < 1e-6
    close(lens(ids), model(batch))


def test_class_logits_may_be_centred_on_request(repeat):
    model, task = repeat
    lens, ids = model.to_lens(batch := task.sample(3))
    assert torch.equal(ids, batch.inputs)
    process(lens, center_unembed=True)
    close(lens(ids), model(batch) - model(batch).mean(-1, keepdim=True))


def test_the_copy_is_independent(regression):
    model, task = regression
    batch, longer = task.sample(3, n=2), task.sample(2, n=5)
    before = model(batch)
    model.lens.add_hook("blocks.0.hook_resid_post", lambda x, hook: 0 * x)
    lens, ids, longer_ids = model.to_lens(batch, longer)
    model.lens.reset_hooks()
    close(lens.to(torch.float64)(ids), before.double())
    close(lens(longer_ids), model(longer).double())
    lens.blocks[0].attn.W_O.data.zero_()
    assert not torch.allclose(lens(ids).float(), before, atol=0.01)
    assert torch.equal(model(batch), before)


def test_the_copy_refuses_what_it_cannot_mean(regression, monkeypatch):
    model, task = regression
    lens, ids = model.to_lens(batch := task.sample(3))
    for call, message in (
        (lambda: lens(batch.inputs), "only the token ids"),
        (lambda: lens(batch.token_ids), "only the token ids"),
        (lambda: lens(ids + lens.cfg.d_vocab), "only the token ids"),
        (lambda: lens(batch), "not a Batch"),
        (lambda: lens(ids, return_type="loss"), "next-token loss"),
        (lambda: lens.generate(ids, max_new_tokens=1), "cannot generate"),
        (lambda: model.to_lens(batch.inputs), "Pass a Batch"),
        (lambda: model.to_lens(batch, batch[:0]), "empty"),
        (lambda: model.to_lens(Regression(n_max=6).sample(2)), "real values"),
    ):
        with pytest.raises(InputError, match=message):
            call()
    monkeypatch.setattr(standalone, "MAX_TABLE_VALUES", 160)
    with pytest.raises(InputError, match="one lens holds 10"):
        model.to_lens(batch)


def test_a_recurrent_model_has_no_copy(random_model):
    task = Regression(n_max=5)
    with pytest.raises(InputError, match="no gru model"):
        random_model(task, kind="gru").to_lens(task.sample(2))
