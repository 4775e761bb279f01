from types import SimpleNamespace

import pytest
import torch
from transformer_lens import patching

from cfinterp import InputError, hooks, metrics
from cfinterp.tasks import Batch, Pairs, Spec


def last_logit(outputs, batch):
    return outputs[:, 5] - outputs[:, 6]


@pytest.fixture(params=["ours", "gpt2", "llama"])
def lens(request, repeat, pretrained):
    return repeat[0].lens if request.param == "ours" else pretrained(request.param)


@pytest.mark.parametrize(
    ("site", "by", "theirs"),
    [
        ("resid_pre", "position", "get_act_patch_resid_pre"),
        ("mlp_out", "position", "get_act_patch_mlp_out"),
        ("attn_out", "position", "get_act_patch_attn_out"),
        ("z", "head", "get_act_patch_attn_head_out_all_pos"),
        ("z", ("position", "head"), "get_act_patch_attn_head_out_by_pos"),
        ("q", "head", "get_act_patch_attn_head_q_all_pos"),
    ],
)
def test_patching_equals_transformer_lens(lens, tokens, site, by, theirs):
    clean, corrupt = tokens[:3, :4], tokens[3:, :4]
    with torch.no_grad():
        _, cache = lens.run_with_cache(clean)
        expected = getattr(patching, theirs)(
            lens, corrupt, cache, lambda x: last_logit(x[:, -1], None).mean()
        )
    table = hooks.patch(lens, clean, corrupt, last_logit, site=site, by=by, max_bytes=200_000)
    assert table["value"].tolist() == pytest.approx(expected.flatten().tolist(), abs=1e-4)
    share = (table["value"] - table["corrupt"]) / (table["clean"] - table["corrupt"])
    assert table["effect"].tolist() == pytest.approx(share.tolist(), abs=1e-3)
    assert table["value"].std() > 1e-3


def test_noising_is_denoising_with_the_prompts_exchanged(regression, attached_hooks):
    model, task = regression
    (_, base, source, _), before = task.pairs(8, n=4), attached_hooks(model.lens)
    one = hooks.patch(model, base, source, direction="noise")
    assert one["effect"].tolist() == pytest.approx(
        hooks.patch(model, source, base)["effect"].tolist(), abs=1e-4
    )
    whole = hooks.patch(model, base, source, site="resid_post", positions=["x_z", "index", "query"])
    assert whole["effect"].iloc[[0, -2, -1]].tolist() == pytest.approx([0, 0, 1], abs=1e-4)
    assert attached_hooks(model.lens) == before


@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_a_path_equals_one_built_from_the_weights(repeat, random_model, tokens, name):
    lens = random_model(repeat[1], kind="attn_only", n_layers=3).lens
    clean, corrupt, block = tokens[:3], tokens[3:], lens.blocks[2]
    with torch.no_grad():
        own, other = (lens.run_with_cache(each)[1] for each in (clean, corrupt))
        sent = (other["z", 0] - own["z", 0])[:, :, 1] @ lens.blocks[0].attn.W_O[1]
        weight = getattr(block.attn, f"W_{name.upper()}")[0]
        shift = (block.ln1(own["resid_pre", 2] + sent) - block.ln1(own["resid_pre", 2])) @ weight

        def receive(value, hook):
            return value + torch.stack([shift, 0 * shift], 2)

        logits = lens.run_with_hooks(clean, fwd_hooks=[(f"blocks.2.attn.hook_{name}", receive)])
    table = hooks.path_patch(lens, clean, corrupt, last_logit, receiver=(2, 0), input=name)
    assert len(table) == 4 and abs(table["value"][1] - table["clean"][1]) > 1e-4
    assert table["value"][1] == pytest.approx(
        last_logit(logits[:, -1], None).mean().item(), abs=1e-5
    )


@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_paths_reach_one_head_of_a_pretrained_model(lens, tokens, name):
    first, second = (
        hooks.path_patch(lens, tokens[:3], tokens[3:], receiver=(1, head), input=name)["effect"]
        for head in (0, 1)
    )
    assert first.abs().max() > 1e-5 and not torch.allclose(
        torch.tensor(first), torch.tensor(second)
    )


def test_the_direct_path_of_a_last_head_is_its_whole_effect(lens, tokens):
    direct = hooks.path_patch(lens, tokens[:3], tokens[3:])
    total = hooks.patch(lens, tokens[:3], tokens[3:], direction="noise")
    same = (direct["effect"] - total["effect"]).abs() < 1e-5
    assert same[direct["layer"] == 2].all() and not same[direct["layer"] == 0].any()


def test_interchange_is_held_against_the_causal_models_answer(regression):
    model, task = regression
    _, base, source, _ = task.pairs(16, "x_cf", n=3)
    start, end = hooks.predict(model, base), hooks.predict(model, source)
    for reach in (1, 2):  # an answer twice as far as the model goes scores a half
        pairs = Pairs("x_cf", base.replace(targets=start), source, start + reach * (end - start))
        table = hooks.interchange(model, pairs, positions=["index", "query"])
        # The index comes before x_cf, so the query's stream holds all of the change at every layer.
        assert table["score"].tolist() == pytest.approx([0, 1 / reach] * 3, abs=1e-4)
        assert table["ceiling"][0] == pytest.approx(1 / reach, abs=1e-4)


def test_bad_patches(regression, repeat, tokens):
    model, task = regression
    _, base, source, _ = task.pairs(4, n=3)
    for call, message in (
        (lambda: hooks.patch(model, base, task.sample(4, n=4)), "equal length"),
        (lambda: hooks.patch(model, base, base), "no effect to find"),
        (lambda: hooks.patch(model, base, source, site="pattern"), "site to edit.*resid_post"),
        (lambda: hooks.patch(model, base, source, site="mlp_out", by="head"), "layer, position"),
        (lambda: hooks.path_patch(model, base, source, receiver=(0, 1)), "earlier layer"),
        (lambda: task.pairs(4, "theta"), "index, u_z, beta, x_cf"),
    ):
        with pytest.raises(InputError, match=message):
            call()


def test_the_default_metric_does_not_depend_on_the_chunks(repeat):
    model, task = repeat
    _, base, source, _ = task.pairs(4)
    source = source.replace(targets=torch.cat([source.targets[:3], base.targets[3:]]))
    whole, single = (
        hooks.patch(model, base, source, max_bytes=size)["value"] for size in (None, 1)
    )
    assert whole.tolist() == pytest.approx(single.tolist(), abs=1e-4)


def test_every_tensor_in_a_list_of_positions_counts(regression):
    model, task = regression
    _, base, source, _ = task.pairs(4)
    names = ["index", "query"]
    named, given = (
        hooks.patch(model, base, source, site="resid_post", by="layer", positions=each)["effect"]
        for each in (names, [base.positions[name] for name in names])
    )
    assert named.tolist() == given.tolist()


def test_real_outputs_of_token_prompts_are_not_taken_for_logits(random_model, tokens):
    spec = Spec(n_ctx=12, n_tokens=20, d_output=1)
    model = random_model(SimpleNamespace(spec=spec))
    base, source = (
        Batch(inputs=ids, read_at=torch.full((6,), 11), targets=torch.zeros(6, 1))
        for ids in (tokens, tokens.roll(1, 0))
    )
    way = hooks.predict(model, source) - hooks.predict(model, base)
    expected = hooks.patch(model, base, source, metric=lambda out, _: (out * way).sum(-1))
    assert hooks.patch(model, base, source)["effect"].tolist() == pytest.approx(
        expected["effect"].tolist(), abs=1e-4
    )


def test_pairs_stand_for_both_batches_and_tables_name_their_metric(regression, repeat):
    model, task = regression
    pairs = task.pairs(8, n=4)
    assert hooks.patch(model, pairs).equals(hooks.patch(model, pairs.base, pairs.source))
    tables = [
        hooks.patch(model, pairs),
        hooks.patch(model, pairs, metrics.mse, direction="noise"),
        hooks.path_patch(model, pairs, lambda outputs, batch: outputs[:, 0]),
        hooks.ablation_sweep(model, pairs, mode="resample"),
        hooks.patch(repeat[0], repeat[1].pairs(8)),
        hooks.path_patch(repeat[0], repeat[1].pairs(8)),
    ]
    assert [(table["metric"][0], table["direction"][0]) for table in tables] == [
        ("projection", "denoise"),
        ("mse", "noise"),
        ("lambda", "noise"),
        ("mse", "ablate"),
        ("logit_diff", "denoise"),
        ("negative_logit_diff", "noise"),
    ]
    assert tables[1]["value"].tolist() == pytest.approx(
        (tables[3]["baseline"] + tables[3]["effect"]).tolist(), rel=1e-4
    )
    assert tables[4]["clean"][0] == pytest.approx(-tables[5]["clean"][0])


@pytest.mark.parametrize("direction", ["noise", "denoise"])
def test_kl_is_measured_from_the_clean_outputs(lens, tokens, direction):
    table = hooks.patch(lens, tokens[:3], tokens[3:], metrics.kl, direction=direction, layers=[2])
    clean, corrupt = lens(tokens)[:, -1].log_softmax(-1).chunk(2)
    expected = torch.nn.functional.kl_div(corrupt, clean, reduction="batchmean", log_target=True)
    assert (table["clean"][0], table["corrupt"][0]) == pytest.approx((0, expected.item()), abs=1e-4)


def test_read_at_chooses_the_outputs_that_the_metric_gets(lens, tokens):
    options = {"site": "resid_post", "positions": [3, 4, 5], "layers": [2]}
    table = hooks.patch(lens, tokens[:3], tokens[3:], last_logit, read_at=4, **options)
    assert table["effect"].tolist() == pytest.approx([0, 1, 0], abs=1e-4)
    assert table["clean"][0] == pytest.approx(
        last_logit(lens(tokens[:3])[:, 4], None).mean().item(), abs=1e-4
    )


def test_patching_a_neuron_equals_a_hook_written_by_hand(lens, tokens):
    clean = lens.run_with_cache(tokens[:3])[1]["blocks.1.mlp.hook_post"]

    def swap(post, hook):
        return torch.where(torch.arange(post.shape[-1]) == 7, clean, post)

    logits = lens.run_with_hooks(tokens[3:], fwd_hooks=[("blocks.1.mlp.hook_post", swap)])
    table = hooks.patch(
        lens, tokens[:3], tokens[3:], last_logit, site="mlp_post", by="neuron", layers=[1]
    )
    assert table["neuron"].tolist() == list(range(clean.shape[-1])) and table["value"].std() > 1e-4
    assert table["value"][7] == pytest.approx(
        last_logit(logits[:, -1], None).mean().item(), abs=1e-5
    )


def test_a_path_that_avoids_the_mlps_is_the_heads_own_write(repeat, tokens):
    lens = repeat[0].lens
    with torch.no_grad():
        own, other = (lens.run_with_cache(each)[1] for each in (tokens[:3], tokens[3:]))
        sent = (other["z", 0] - own["z", 0])[:, :, 1] @ lens.blocks[0].attn.W_O[1]
        logits = lens.unembed(lens.ln_final(own["resid_post", 2] + sent))
    direct, through = (
        hooks.path_patch(lens, tokens[:3], tokens[3:], last_logit, through_mlps=each)["value"][1]
        for each in (False, True)
    )
    assert direct == pytest.approx(last_logit(logits[:, -1], None).mean().item(), abs=1e-5)
    assert abs(direct - through) > 1e-3


def test_a_path_from_some_positions_into_several_receivers(repeat, random_model, tokens):
    lens = random_model(repeat[1], kind="attn_only", n_layers=3).lens
    with torch.no_grad():
        own, other = (lens.run_with_cache(each)[1] for each in (tokens[:3], tokens[3:]))
        sent = (other["z", 0] - own["z", 0])[:, :, 1] @ lens.blocks[0].attn.W_O[1]
        sent[:, :9] = 0

        def receive(v, hook):
            layer, head, v = hook.layer(), hook.layer() - 1, v.clone()
            attn, normed = (
                lens.blocks[layer].attn,
                lens.blocks[layer].ln1(own["resid_pre", layer] + sent),
            )
            v[:, :, head] = normed @ attn.W_V[head] + attn.b_V[head]
            return v

        logits = lens.run_with_hooks(
            tokens[:3], fwd_hooks=[(f"blocks.{i}.attn.hook_v", receive) for i in (1, 2)]
        )
    table = hooks.path_patch(
        lens, tokens[:3], tokens[3:], last_logit, receiver=[(2, 1), (1, 0)], positions=[9, 10, 11]
    )
    assert abs(table["value"][1] - table["clean"][1]) > 1e-4
    assert table["value"][1] == pytest.approx(
        last_logit(logits[:, -1], None).mean().item(), abs=1e-5
    )


def test_a_named_position_is_that_of_the_prompts_that_run(regression):
    model, task = regression
    _, clean, corrupt, _ = task.pairs(8, "index", n=4)
    clean = clean.replace(inputs=task.sample(8, seed=1, n=4).inputs)
    own, other = corrupt.positions["y_z"], clean.positions["y_z"]
    for tool in (hooks.patch, hooks.path_patch):
        options = {"direction": "denoise"} | ({} if tool is hooks.patch else {"receiver": (2, 0)})
        named, right, wrong = (
            tool(model, clean, corrupt, positions=at, **options)["value"].tolist()
            for at in ("y_z", own, other)
        )
        assert named == right != wrong
