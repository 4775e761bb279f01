"""Every site, edit, score and chance level against hooks on the Hugging Face model itself."""

import re
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import transformers

from cfinterp import InputError, hooks
from cfinterp.devices import seeded
from cfinterp.models import Adapter, load_pretrained
from cfinterp.models.hooking import READ_ONLY, SITES

TOKENS = torch.randint(4, 20, (3, 9), generator=seeded("conformance"))
GROUPED = {"num_key_value_heads": 2, "head_dim": 8}


class Layout(NamedTuple):
    """A class, its options, its list of blocks, and each site as a module's input (<) or output (>)."""

    cls: str
    options: dict
    blocks: str
    sites: dict
    windows: tuple = (9, 9)


LLAMA = {
    **{name: f">self_attn.{name}_proj" for name in "qkv"},
    "z": "<self_attn.o_proj",
    "attn_out": ">self_attn.o_proj",
    "resid_mid": "<post_attention_layernorm",
    "mlp_pre": ">mlp.gate_proj",
    "mlp_post": "<mlp.down_proj",
    "mlp_out": ">mlp",
}
NORMED_OUTPUTS = {"attn_out": ">post_attention_layernorm", "mlp_out": ">post_feedforward_layernorm"}
OPT = {
    **LLAMA,
    "z": "<self_attn.out_proj",
    "attn_out": ">self_attn.out_proj",
    "resid_mid": "<final_layer_norm",
    "mlp_pre": ">fc1",
    "mlp_post": "<fc2",
    "mlp_out": ">fc2",
}
LAYOUTS = {
    "GPT-2": Layout("GPT2LMHeadModel", {}, "transformer.h", {
        **{name: f">attn.c_attn:{i}" for i, name in enumerate("qkv")},
        "z": "<attn.c_proj", "attn_out": ">attn.c_proj", "resid_mid": "<ln_2", "mlp_pre": ">mlp.c_fc", "mlp_post": "<mlp.c_proj", "mlp_out": ">mlp"}),
    "Llama": Layout("LlamaForCausalLM", GROUPED, "model.layers", LLAMA),
    "Mistral": Layout("MistralForCausalLM", {**GROUPED, "sliding_window": 4}, "model.layers", LLAMA, (4, 4)),
    "Gemma 2": Layout("Gemma2ForCausalLM", {**GROUPED, "sliding_window": 3}, "model.layers", {**LLAMA, **NORMED_OUTPUTS, "resid_mid": "<pre_feedforward_layernorm"}, (3, 9)),
    "OLMo 2": Layout("Olmo2ForCausalLM", {}, "model.layers", {**LLAMA, **NORMED_OUTPUTS, "resid_mid": "<mlp"}),
    "Phi": Layout("PhiForCausalLM", {}, "model.layers", {
        **{name: LLAMA[name] for name in ("q", "k", "v", "mlp_out")},
        "z": "<self_attn.dense", "attn_out": ">self_attn.dense", "mlp_pre": ">mlp.fc1", "mlp_post": "<mlp.fc2"}),
    "Mixtral": Layout("MixtralForCausalLM", {**GROUPED, "num_local_experts": 3}, "model.layers", {k: v for k, v in LLAMA.items() if k not in ("mlp_pre", "mlp_post")}),
    "OPT-350m": Layout("OPTForCausalLM", {"ffn_dim": 48, "word_embed_proj_dim": 16, "do_layer_norm_before": False, "init_std": 0.3}, "model.decoder.layers", {**OPT, "resid_mid": ">self_attn_layer_norm"}),
    "BERT": Layout("BertForMaskedLM", {}, "bert.encoder.layer", {
        "q": ">attention.self.query", "k": ">attention.self.key", "v": ">attention.self.value", "z": "<attention.output.dense", "attn_out": ">attention.output.dense",
        "resid_mid": ">attention.output.LayerNorm", "mlp_pre": ">intermediate.dense", "mlp_post": "<output.dense", "mlp_out": ">output.dense"}),
}  # fmt: skip


def save(folder, tokenizer_from, cls, **options):
    size = {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
    }
    ids = {"vocab_size": 61, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 3}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        kind = getattr(transformers, cls)
        model = kind(kind.config_class(**size, **ids, initializer_range=0.3, **options))
        for weight in model.requires_grad_(False).parameters():
            weight += 0.3 * torch.randn_like(weight) * (weight.ndim == 1)
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(tokenizer_from).save_pretrained(folder)
    model.set_attn_implementation("eager")
    return model.eval(), load_pretrained(str(folder), "cpu")


@pytest.fixture(scope="module", params=LAYOUTS)
def both(request, tmp_path_factory, hugging_face_folder):
    layout = LAYOUTS[request.param]
    plain, lens = save(
        tmp_path_factory.mktemp("model"), hugging_face_folder("llama"), layout.cls, **layout.options
    )
    return (
        request.param,
        layout._replace(sites=layout.sites | {"resid_pre": "<", "resid_post": ">"}),
        plain,
        lens,
    )


def run_plain(plain, layout, site, change, layer=0):
    """The logits, with `change` applied to a site as [batch, pos, width]."""
    path, _, third = layout.sites[site][1:].partition(":")
    module = plain.get_submodule(f"{layout.blocks}.{layer}.{path}".rstrip("."))

    def changed(x):
        parts = list(x.reshape(*TOKENS.shape, -1).chunk(3 if third else 1, -1))
        parts[int(third or 0)] = change(parts[int(third or 0)])
        return torch.cat(parts, -1).view(x.shape)

    if layout.sites[site][0] == "<":
        handle = module.register_forward_pre_hook(lambda _, x: (changed(x[0]), *x[1:]))
    else:
        handle = module.register_forward_hook(
            lambda _, __, y: (changed(y[0]), *y[1:]) if isinstance(y, tuple) else changed(y)
        )
    with handle:
        return plain(TOKENS).logits


def close(found, expected):
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=2e-4)


def test_each_site_is_the_right_tensor_or_is_refused(both):
    _, layout, plain, lens = both
    close(hooks.predict(lens, TOKENS), plain(TOKENS).logits)
    for site in SITES.keys() - {"pattern"}:
        if site not in Adapter(lens).sites:
            with pytest.raises(InputError, match="no tensor that means"):
                hooks.collect(lens, TOKENS, site)
            continue
        seen = []
        run_plain(plain, layout, site, lambda x: seen.append(x) or x, layer=1)  # noqa: B023
        close(hooks.collect(lens, TOKENS, site)[site, 1].flatten(2), seen[0])
    patterns = hooks.collect(lens, TOKENS, "pattern").values()
    close(
        torch.stack(list(patterns)), torch.stack(plain(TOKENS, output_attentions=True).attentions)
    )


def test_each_edit_and_each_sweep_has_the_right_effect(both):
    _, layout, plain, lens = both
    late = (torch.arange(9) == 6)[:, None]
    for site in Adapter(lens).editable:
        expected = run_plain(plain, layout, site, lambda x: x.roll(1, 0).where(late, x))
        assert not torch.allclose(expected, plain(TOKENS).logits, atol=1e-3) or site == "resid_pre"
        with hooks.intervene(lens, hooks.Site(site, 0, 6), lambda x, _: x.roll(1, 0)):
            close(hooks.predict(lens, TOKENS), expected)
        options = {"site": site, "by": "layer", "positions": 6, "layers": [0], "direction": "noise"}
        table = hooks.patch(
            lens, TOKENS, TOKENS.roll(1, 0), lambda out, b: out[:, 5] * (1 + b.rows), **options
        )
        assert table["value"][0] == pytest.approx(
            (expected[:, -1, 5] * torch.arange(1, 4)).mean().item(), abs=1e-3
        )


def test_scores_and_chance_levels_allow_for_what_each_layer_sees(both):
    name, layout, plain, lens = both
    patterns = torch.stack(plain(TOKENS, output_attentions=True).attentions)
    table = hooks.head_scores(lens, TOKENS).set_index("kind")
    previous = patterns.diagonal(-1, -2, -1).mean((1, 3))
    assert table["score"]["previous_token"].tolist() == pytest.approx(
        previous.flatten().tolist(), abs=1e-4
    )
    seen = torch.stack(
        [
            torch.arange(1.0, 10).clamp_max(w) if name != "BERT" else torch.full((9,), 9.0)
            for w in layout.windows
        ]
    )
    assert table["chance"]["previous_token"][::4].tolist() == pytest.approx(
        (1 / seen[:, 1:]).mean(1).tolist()
    )
    entropy = hooks.describe_attention(lens, TOKENS).heads.query(
        "measure == 'entropy' and head == 0"
    )
    assert entropy["chance"].tolist() == pytest.approx(seen.log2().mean(1).tolist())


def test_copying_is_that_of_the_models_own_modules(both):
    name, layout, plain, lens = both
    if name in ("BERT", "OPT-350m"):  # their heads do not write straight to the logits
        with pytest.raises(InputError, match="kind of score"):
            hooks.head_scores(lens, TOKENS, "copying")
        return
    block, eye = plain.get_submodule(f"{layout.blocks}.0"), torch.eye(32)

    def linear(owner, *names):
        module = next((m for n, m in owner.named_modules() if n in names), torch.nn.Identity())
        return (module(eye) - module(-eye)).double()

    values = linear(block, layout.sites["v"][1:].partition(":")[0])[:, -32:][:, :8]
    circuit = (
        plain.get_input_embeddings().weight.double()
        @ linear(block, "ln_1", "input_layernorm")
        @ values
    )
    circuit = circuit @ linear(block, layout.sites["z"][1:])[:8]
    if "norm" in layout.sites["attn_out"]:
        circuit = circuit @ linear(block, "post_attention_layernorm")
    circuit = (
        circuit
        @ linear(plain.base_model, "ln_f", "norm", "final_layernorm")
        @ plain.lm_head.weight.T.double()
    )
    eigenvalues = torch.linalg.eigvals(circuit - circuit.mean(1, keepdim=True))
    expected = (eigenvalues.sum().real / eigenvalues.abs().sum()).item()
    assert hooks.head_scores(lens, TOKENS, "copying")["score"][0] == pytest.approx(
        expected, abs=2e-3
    )


def test_the_manual_lists_what_is_refused(both):
    name, _, _, lens = both
    page = (Path(__file__).parents[2] / "docs" / "pretrained.md").read_text()
    [row] = [line for line in page.splitlines() if line.startswith(f"| {name} |")]
    listed = set(re.findall(r"`(\w+)`", row.split("|")[3]))
    shape = Adapter(lens)
    assert listed == SITES.keys() - set(shape.sites)
    assert set(shape.editable) == set(shape.sites) - set(READ_ONLY)


def test_checking_a_model_runs_none_of_the_users_hooks(pretrained):
    lens, calls = pretrained("bert"), []
    lens.add_hook("blocks.0.hook_resid_post", lambda x, hook: calls.append(len(x)) or 0 * x)
    assert len(Adapter(lens).sites) == len(SITES) and not calls
    assert not hooks.collect(lens, TOKENS, "resid_pre")["resid_pre", 1].any() and calls == [3]


def test_models_of_other_shapes_are_refused_for_what_they_are(tmp_path, hugging_face_folder):
    _, lens = save(
        tmp_path / "t5",
        hugging_face_folder("llama"),
        "T5ForConditionalGeneration",
        d_kv=8,
        d_ff=48,
        decoder_start_token_id=0,
    )
    with pytest.raises(InputError, match="encoder-decoder"):
        hooks.collect(lens, TOKENS)
    plain, lens = save(tmp_path / "mamba", hugging_face_folder("llama"), "MambaForCausalLM")
    assert len(hooks.collect(lens, TOKENS)) == 2
    layout = Layout("MambaForCausalLM", {}, "backbone.layers", {"resid_post": ">"})
    expected = run_plain(plain, layout, "resid_post", lambda x: x.roll(1, 0))
    with hooks.intervene(lens, hooks.Site("resid_post", 0), lambda x, _: x.roll(1, 0)):
        close(hooks.predict(lens, TOKENS), expected)
    assert not torch.allclose(hooks.predict(lens, TOKENS), expected, atol=1e-3)
    with pytest.raises(InputError, match="no heads"):
        hooks.head_scores(lens, TOKENS)
