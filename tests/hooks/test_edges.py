"""Edge scores and circuits, against patching by hand, TransformerLens and a planted circuit."""

import copy
from importlib.metadata import version
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from scipy import stats

import cfinterp
from cfinterp import InputError, hooks, metrics
from cfinterp.devices import seeded
from cfinterp.hooks.edges import attribution
from cfinterp.models import Model, ModelConfig, load_pretrained
from cfinterp.tasks import Batch, Pairs, Regression

CLEAN = torch.randint(4, 40, (3, 7), generator=seeded("clean"))
CORRUPT = torch.cat([CLEAN[:, :2], torch.randint(4, 40, (3, 5), generator=seeded("corrupt"))], 1)
LAST = torch.full((3,), 6)
PAIRS = Pairs("tokens", *(Batch(inputs=x, read_at=LAST) for x in (CLEAN, CORRUPT)), LAST)
ENDS = ["source", "target", "input"]


def metric(logits, batch=None):
    return logits[:, 5] - logits[:, 9]


class Layout(NamedTuple):
    """The Hugging Face modules of a block: its norms, its q, k and v, its output map and its MLP."""

    cls: str
    options: dict
    blocks: str = "model.layers"
    norms: tuple = ("input_layernorm", "post_attention_layernorm")
    qkv: str = "self_attn.{}_proj"
    out: str = "self_attn.o_proj"
    final: str = "model.norm"
    edges: int = 110


LAYOUTS = {
    "gpt2": Layout("GPT2LMHeadModel", {}, "transformer.h", ("ln_1", "ln_2"), "attn.c_attn", "attn.c_proj", "transformer.ln_f"),
    "grouped": Layout("LlamaForCausalLM", {"num_key_value_heads": 2}),
    "normed keys": Layout("Qwen3ForCausalLM", {"num_key_value_heads": 1, "head_dim": 8}),
    "soft caps": Layout("VaultGemmaForCausalLM", {"num_key_value_heads": 2, "head_dim": 8, "query_pre_attn_scalar": 8, "final_logit_softcapping": 1.5, "attn_logit_softcapping": 1.0, "attn_implementation": "eager"}, norms=("input_layernorm", "pre_feedforward_layernorm")),
    "parallel": Layout("PhiForCausalLM", {}, norms=("input_layernorm",) * 2, out="self_attn.dense", final="model.final_layernorm", edges=102),
    "neox": Layout("GPTNeoXForCausalLM", {}, "gpt_neox.layers", qkv="attention.query_key_value", out="attention.dense", final="gpt_neox.final_layer_norm", edges=102),
}  # fmt: skip


def build(folder, tokenizer_from, cls, **options):
    """A lens, and the same model in Hugging Face with a key and a value for each head."""
    size = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}  # fmt: skip
    size |= {"vocab_size": 61, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 3}
    kind = getattr(transformers, cls)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = kind(kind.config_class(**size, initializer_range=0.2, **options))
        for weight in model.requires_grad_(False).parameters():
            weight += 0.3 * torch.randn_like(weight) * (weight.ndim == 1)
        model.save_pretrained(folder)
        if shared := options.get("num_key_value_heads"):
            weights = model.state_dict()
            for name in [name for name in weights if "k_proj" in name or "v_proj" in name]:
                by_head = weights[name].unflatten(0, (shared, -1))
                weights[name] = by_head.repeat_interleave(4 // shared, 0).flatten(0, 1)
            model = kind(kind.config_class(**size, **options | {"num_key_value_heads": 4}))
            model.load_state_dict(weights)
    transformers.AutoTokenizer.from_pretrained(tokenizer_from).save_pretrained(folder)
    return model.eval().requires_grad_(False), load_pretrained(str(folder), "cpu")


@pytest.fixture(scope="module", params=LAYOUTS)
def both(request, tmp_path_factory, hugging_face_folder):
    layout = LAYOUTS[request.param]
    folder = tmp_path_factory.mktemp("model")
    return layout, *build(folder, hugging_face_folder("llama"), layout.cls, **layout.options)


def without_edge(plain, layout, source, target, name, amount):
    """The mean metric when `amount` of one edge is corrupt, by PyTorch hooks alone."""

    def module(node, path):
        return plain.get_submodule(f"{layout.blocks}.{node[1]}.{path}")

    def record(where, tokens, entering=False):
        seen = []
        with where.register_forward_hook(lambda _, x, y: seen.append(x[0] if entering else y)):
            plain(tokens)
        return seen[0]

    def written(tokens):
        if source == "embed":
            return record(module("a0", layout.norms[0]), tokens, True)
        if source[0] == "m":
            return record(module(source, "mlp"), tokens)
        out = module(source, layout.out)
        return out(record(out, tokens, True) * (torch.arange(32) // 8 == int(source[3])))

    change = amount * (written(CORRUPT) - written(CLEAN))
    if target == "output":
        with plain.get_submodule(layout.final).register_forward_pre_hook(
            lambda _, x: x[0] + change
        ):
            return metric(plain(CLEAN).logits[:, -1]).mean()
    reader = module(target, layout.qkv.format(name) if name else "mlp")
    with module(target, layout.norms[not name]).register_forward_pre_hook(
        lambda _, x: x[0] + change
    ):
        changed = record(reader, CLEAN)
    slot, own = torch.arange(changed.shape[-1]) // 8, True
    if name:
        head, kind = int(target[3]), "qkv".index(name)
        joint = {"attn.c_attn": 4 * kind + head, "attention.query_key_value": 3 * head + kind}
        own = slot == joint.get(layout.qkv, head)
    with reader.register_forward_hook(lambda _, __, y: changed.where(torch.as_tensor(own), y)):
        return metric(plain(CLEAN).logits[:, -1]).mean()


EDGES = [
    ("embed", "a0.1", "k"), ("embed", "m0", ""), ("a0.2", "a1.1", "q"), ("a0.3", "a1.1", "k"),
    ("m0", "a1.2", "v"), ("a0.0", "a1.3", "v"), ("a0.1", "m1", ""), ("a1.2", "output", ""),
]  # fmt: skip


def test_single_edges_equal_patching_by_hand(both, attached_hooks):
    layout, plain, lens = both
    table = hooks.attribute(lens, PAIRS, metric, method="eap").set_index(ENDS)
    before = attached_hooks(lens)
    assert len(table) == layout.edges and table["score"].abs().is_monotonic_decreasing
    for edge in EDGES + [("a1.0", "m1", "")] * (layout.edges == 110):
        amount = torch.zeros((), requires_grad=True)
        [slope] = torch.autograd.grad(without_edge(plain, layout, *edge, amount), amount)
        assert table["score"][edge] == pytest.approx(-slope.item(), rel=2e-3, abs=2e-5)
        found = hooks.faithfulness(lens, PAIRS, table.index.drop(edge), metric, random=0)
        expected = without_edge(plain, layout, *edge, 1).item()
        assert found.value.value == pytest.approx(expected, abs=2e-5)
        assert found.full.value != pytest.approx(expected, abs=2e-4)
    assert attached_hooks(lens) == before
    assert all(weight.grad is None for weight in lens.parameters())


def test_integrated_gradients_average_the_slope_from_corrupt_to_clean(both):
    _, plain, lens = both
    clean, corrupt = map(plain.get_input_embeddings(), (CLEAN, CORRUPT))
    points = torch.tensor([0, 1 / 3, 2 / 3], requires_grad=True)
    runs = [plain(inputs_embeds=corrupt.lerp(clean, point)).logits[:, -1] for point in points]
    [slopes] = torch.autograd.grad(metric(torch.cat(runs)).mean(), points)
    nodes = hooks.attribute(lens, PAIRS, metric, steps=3, by="node").set_index("node")["score"]
    assert nodes["embed"] == pytest.approx(slopes.sum().item(), abs=1e-4)
    assert nodes["embed"] != pytest.approx(3 * slopes[0].item(), abs=1e-2)


@pytest.mark.skipif(version("transformer-lens") < "4.5", reason="it has no edge attribution")
def test_scores_equal_transformer_lens(pretrained):
    from transformer_lens.tools.analysis import EdgeAttributionConfig, attribution_patch

    from benchmarks.circuits import edge_scores

    lens = pretrained("gpt2")
    found = attribution_patch(
        lens, CLEAN, CORRUPT, lambda y: metric(y[:, -1])[0], EdgeAttributionConfig("edge")
    )
    theirs = edge_scores(found)  # it takes the gradient on the corrupt prompt
    swapped = PAIRS._replace(base=PAIRS.source, source=PAIRS.base)
    for ours in (
        hooks.attribute(lens, PAIRS, metric, steps=1).set_index(ENDS)["score"],
        -hooks.attribute(lens, swapped, metric, method="eap").set_index(ENDS)["score"],
    ):
        assert len(ours) == len(theirs) and (ours - theirs).abs().max() < 1e-4 * ours.abs().max()


@pytest.mark.parametrize(
    "options", [{}, {"positions": "rotary", "gated_mlp": True}, {"kind": "attn_only"}], ids=str
)
def test_our_own_models_agree_with_their_lens_and_with_ablation(random_model, options):
    task = Regression(dim=2, n_max=4)
    model, pairs = random_model(task, **options), task.pairs(3, "u_z", n=4)
    nodes = ["a0.0", "a1.0", "a1.1", *["m1"] * ("kind" not in options)]
    mlps = [0] * ("kind" not in options)
    with hooks.ablate(model, [(0, 1)], mlps=mlps, mode="resample", reference=pairs.source):
        expected = metrics.mse(hooks.predict(model, pairs.base), pairs.base).mean().item()
    direct = hooks.attribute(model, pairs, steps=3).set_index(ENDS)["score"]
    for _ in range(2):
        found = hooks.faithfulness(model, pairs, nodes, metrics.mse, random=0)
        assert found.value.value == pytest.approx(expected, rel=1e-4) != found.full.value
        model.lens.add_hook("blocks.0.hook_resid_pre", lambda x, hook: x)  # passes now need it
    through_lens = hooks.attribute(model, pairs, steps=3, max_bytes=1).set_index(ENDS)["score"]
    assert (direct - through_lens).abs().max() < 1e-4 * direct.abs().max()


@pytest.fixture(scope="module")
def planted():
    """Only embed -> the values of 0.1 -> MLP 1 -> output carries anything, each in its own channels."""
    task = Regression(n_max=4)
    model = Model(ModelConfig(n_layers=2, n_heads=2, d_model=16), task.spec).requires_grad_(False)
    net, generator = model.fused, seeded("planted")
    centred = torch.eye(4) - 0.25  # so that a norm's centring moves nothing between channels

    def channels(first, rows):
        weight = torch.zeros(rows, 16)
        weight[:, first : first + 4] = torch.randn(rows, 4, generator=generator) @ centred
        return weight

    for weight in net.blocks.parameters():
        weight.zero_()
    first, second = net.blocks
    for norm in (first.ln1, second.ln2):
        norm.weight.fill_(1)
    for weight in net.read_in.parameters():
        weight.movedim(list(weight.shape).index(16), 0)[4:] = 0
    first.qkv.weight[40:] = channels(0, 8)
    first.attn_out.weight[:, 8:] = channels(4, 8).T / 8
    second.mlp_in.weight[:] = channels(4, len(second.mlp_in.weight))
    second.mlp_out.weight[:] = channels(8, len(second.mlp_in.weight)).T / 64
    for norm in (second.ln2, net.ln_final):
        norm.eps = 1e4  # all but linear
        norm.weight.fill_(100)
    net.read_out.weight[:] = channels(8, 1)
    return model, task.pairs(32, "u_z", n=4), task.pairs(32, "u_z", seed=1, n=4)


def test_a_planted_circuit_is_found_and_each_of_its_edges_is_needed(planted):
    model, search, fresh = planted
    truth = [("embed", "a0.1", "v"), ("a0.1", "m1", ""), ("m1", "output", "")]
    edges = hooks.attribute(model, search)
    assert set(edges.head(3).set_index(ENDS).index) == set(truth)
    assert edges["score"][3:].abs().max() < 0.01 * edges["score"][2]
    found = hooks.faithfulness(model, fresh, [*truth, ("a0.0", "m0")])
    assert found.score.value == pytest.approx(1, abs=0.01) and abs(found.random.value) < 0.01
    assert len(found.edges) == 3
    for edge in truth:
        rest = edges.set_index(ENDS).index.drop(edge)
        assert abs(hooks.faithfulness(model, fresh, rest, random=0).score.value) < 0.01
    shuffled = edges.assign(score=edges["score"].where(edges.index < 2, 1e3 * edges["score"][0]))
    for table, trim in ((edges, False), (shuffled, True)):
        circuit = hooks.find_edges(model, search, table, trim=trim)
        assert set(circuit.set_index(ENDS).index) == set(truth)


def test_the_curve_ranks_as_it_says_and_its_areas_are_its_own(regression):
    model, task = regression
    pairs = task.pairs(24, "u_z", n=4)
    edges = hooks.attribute(model, pairs)
    found = hooks.faithfulness(model, pairs, edges.iloc[::-1])
    lines = {name: own.set_index("share") for name, own in found.curve.groupby("ranking")}
    for name, order in (
        ("absolute", edges),
        ("signed", edges.sort_values("score", ascending=False)),
    ):
        alone = hooks.faithfulness(model, pairs, order.head(len(edges) // 2), random=0)
        assert lines[name]["faithfulness"][0.5] == pytest.approx(alone.score.value, abs=1e-5)
        assert lines[name]["edges"][0.5] == len(alone.edges) and alone.curve is None
    shares = torch.tensor(lines["signed"].index)
    signed, absolute = (
        torch.tensor(lines[n]["faithfulness"].values) for n in ("signed", "absolute")
    )
    assert found.cpr.value == pytest.approx(torch.trapezoid(signed, shares).item())
    assert found.cmd.value == pytest.approx(torch.trapezoid((1 - absolute).abs(), shares).item())
    assert found.cpr.low > found.random_cpr.high and found.cmd.high < found.random_cmd.low

    start, end = (hooks.predict(model, batch) for batch in (pairs.source, pairs.base))

    def loss(outputs, batch):
        return -(outputs * (end - start)[batch.rows]).sum(-1)

    as_loss = hooks.faithfulness(model, pairs, hooks.attribute(model, pairs, loss), loss, random=0)
    assert as_loss.cpr.value == pytest.approx(found.cpr.value, abs=1e-3)
    by_node = hooks.faithfulness(model, pairs, hooks.attribute(model, pairs, by="node"))
    assert by_node.curve["size"].max() == 9 and by_node.score.value == pytest.approx(1)


def test_intervals_cover_skewed_scores_where_students_t_does_not():
    scores = torch.randn(64, 4000, generator=seeded("skewed")).double().mul(1.2).exp().numpy()
    moments = np.stack([(scores**power).mean(0) for power in (1, 2, 3)])
    (_, low, high), truth = attribution._intervals(moments, 64), np.exp(0.72)
    plain = stats.ttest_1samp(scores, truth)
    assert 0.97 > ((low < truth) & (truth < high)).mean() > 0.93 > (plain.pvalue > 0.05).mean()


def test_an_interval_is_over_the_prompts_own_scores(regression):
    model, task = regression
    pairs = task.pairs(2, "u_z", n=3)
    each = [pairs._replace(base=pairs.base[i], source=pairs.source[i]) for i in (0, 1)]
    *alone, both = (hooks.attribute(model, p, by="node").set_index("node") for p in (*each, pairs))
    expected = stats.ttest_1samp([table["score"]["m0"] for table in alone], 0).confidence_interval()
    assert both.loc["m0", ["low", "high"]].tolist() == pytest.approx(expected, rel=1e-3)
    assert alone[0]["low"].isna().all()


def test_padding_changes_no_score(pretrained):
    lens = pretrained("llama")
    clean, corrupt = ["a b c d e f", "g h i"], ["a x c d y f", "g z i"]
    together = hooks.text_pairs(lens, clean, corrupt, " k", " l")
    alone = [
        hooks.text_pairs(lens, *texts, " k", " l") for texts in zip(clean, corrupt, strict=True)
    ]
    first, second, whole = (
        hooks.attribute(lens, p, steps=3).set_index(ENDS)["score"] for p in (*alone, together)
    )
    assert ((first + second) / 2 - whole).abs().max() < 1e-4 * whole.abs().max()
    values = [
        hooks.faithfulness(lens, p, whole.index[:90], random=0).value.value
        for p in (*alone, together)
    ]
    assert (values[0] + values[1]) / 2 == pytest.approx(values[2], abs=1e-4)


def test_an_ablation_in_force_is_respected_and_a_broken_sum_is_refused(regression):
    model, task = regression
    pairs, silenced = task.pairs(8, "u_z", n=3), copy.deepcopy(model)
    silenced.fused.blocks[1].attn_out.weight.data[:, :8] = 0
    with hooks.ablate(model, [(1, 0)]):
        under = hooks.attribute(model, pairs).set_index(ENDS)["score"]
    assert (under - hooks.attribute(silenced, pairs).set_index(ENDS)["score"]).abs().max() < 1e-5
    with (
        hooks.erase(model, torch.arange(16.0), layer=0),
        pytest.raises(InputError, match=r"plain sum.*hooks now attached"),
    ):
        hooks.attribute(model, pairs)


def test_a_difference_that_bypasses_the_embedding_is_refused(regression):
    model, task = regression
    pairs = task.pairs(4, "index", n=4)
    with hooks.intervene(model, hooks.Site("mlp_out", 0, positions="index"), lambda x, _: 0 * x):
        assert hooks.faithfulness(model, pairs, ["m0"], random=0).score.value == 0
    with (
        hooks.intervene(model, hooks.Site("mlp_out", 0, positions="y_z"), lambda x, _: 0 * x),
        pytest.raises(InputError, match="position that moves"),
    ):
        hooks.faithfulness(model, pairs, ["m0"])


def test_attribution_works_in_inference_mode(regression):
    model, task = regression
    with torch.inference_mode():
        found = hooks.attribute(model, task.pairs(2, n=3), metrics.mse, steps=1)
    assert found.equals(hooks.attribute(model, task.pairs(2, n=3), metrics.mse, steps=1))


@pytest.mark.parametrize(
    ("cls", "options", "words"),
    [
        ("BertForMaskedLM", {}, "normalise the stream itself"),
        ("Gemma2ForCausalLM", {"num_key_value_heads": 2, "head_dim": 8}, "rescales the sum"),
        ("GraniteForCausalLM", {"residual_multiplier": 0.5}, "plain sum"),
    ],
)
def test_a_stream_that_is_no_sum_is_refused(tmp_path, hugging_face_folder, cls, options, words):
    _, lens = build(tmp_path, hugging_face_folder("llama"), cls, **options)
    with pytest.raises(InputError, match=words):
        hooks.attribute(lens, PAIRS, metric)
    with pytest.raises(InputError, match=words):
        hooks.faithfulness(lens, PAIRS, ["m0"], metric)


@pytest.mark.parametrize(
    ("cls", "options"),
    [
        ("MistralForCausalLM", {"num_key_value_heads": 2, "sliding_window": 3}),
        ("GemmaForCausalLM", {"num_key_value_heads": 2, "head_dim": 8}),
        ("GPTJForCausalLM", {"rotary_dim": 4}),
        ("FalconForCausalLM", {}),
    ],
)
def test_a_circuit_of_nodes_equals_resampling_the_rest(tmp_path, hugging_face_folder, cls, options):
    _, lens = build(tmp_path, hugging_face_folder("llama"), cls, **options)
    nodes = ["a0.0", "a0.2", "a0.3", "m0", "a1.0", "a1.1", "a1.3"]
    with hooks.ablate(lens, [(0, 1), (1, 2)], mlps=[1], mode="resample", reference=PAIRS.source):
        expected = metric(hooks.predict(lens, PAIRS.base)).mean().item()
    found = hooks.faithfulness(lens, PAIRS, nodes, metric, random=0)
    assert found.value.value == pytest.approx(expected, abs=1e-4) != found.full.value


def test_half_precision_gives_about_the_same_scores(pretrained):
    lens = pretrained("llama")
    exact = hooks.attribute(lens, PAIRS, metric).set_index(ENDS)["score"]
    rough = hooks.attribute(lens.to(torch.bfloat16), PAIRS, metric).set_index(ENDS)["score"]
    assert exact.corr(rough) > 0.95


def test_bad_input_is_named(regression):
    model, task = regression
    pairs = task.pairs(4, n=3)
    for circuit, words in [
        (["a9.9"], "no node 'a9.9'"),
        ([("m1", "a0.0", "q")], "must run before"),
        ([("embed", "a0.0")], "q, k or v"),
        (["m0", ("embed", "m0")], "not both"),
        (pd.DataFrame({"layer": [0]}), "needs the columns"),
    ]:
        with pytest.raises(InputError, match=words):
            hooks.faithfulness(model, pairs, circuit)
    with pytest.raises(InputError, match="with a gradient"):
        hooks.attribute(model, pairs, lambda outputs, batch: (outputs[:, 0] > 0).float())
    with pytest.raises(InputError, match="kl needs logits"):
        hooks.attribute(model, pairs, metrics.kl, method="eap")
    with pytest.raises(InputError, match="same on both"):
        hooks.faithfulness(model, pairs._replace(source=pairs.base), ["m0"])
    assert hooks.faithfulness(model, pairs, []).score.value == 0


@pytest.mark.parametrize("kind", ["olmoe", "olmoe-mq"])
def test_a_norm_across_heads_is_refused_with_a_hook_or_without(pretrained, kind):
    model = pretrained(kind)
    pairs = hooks.text_pairs(model, "a b c", "a d c", " e", " f")
    with pytest.raises(InputError, match="changes the other heads"):
        hooks.attribute(model, pairs)
    with (
        hooks.intervene(model, hooks.Site("mlp_out", 0), lambda x, _: x),
        pytest.raises(InputError, match="changes the other heads"),
    ):
        hooks.attribute(model, pairs)


def test_scores_keep_their_sign_without_the_columns_that_name_it():
    run = cfinterp.load("repeat")
    pairs = run.task.pairs(8)
    scores = hooks.attribute(run.model, pairs)
    whole, bare = (
        hooks.faithfulness(run.model, pairs, table, metrics.kl, random=1)
        for table in (scores, scores.drop(columns=["metric", "better"]))
    )
    assert bare.cpr == whole.cpr and whole.cpr.value > whole.random_cpr.value
