import json
import shutil
import warnings
from importlib.metadata import version

import huggingface_hub
import pytest
import safetensors.torch
import torch
import transformers

from cfinterp import InputError
from cfinterp.models import load_pretrained, loading_warnings


@pytest.fixture
def copy_of(hugging_face_folder, tmp_path):
    return lambda kind: shutil.copytree(hugging_face_folder(kind), tmp_path / kind)


def drop(folder, key):
    weights = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    del weights[key]
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})


def save_as(folder, cls):
    with torch.random.fork_rng():
        model = cls(transformers.AutoConfig.from_pretrained(folder)).eval()
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("kind", ["llama", "gpt2", "bert"])
def test_a_whole_checkpoint_loads_without_a_word(hugging_face_folder, kind):
    before = vars(transformers.PreTrainedModel)["from_pretrained"]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*checkpoint")
        assert loading_warnings(load_pretrained(hugging_face_folder(kind), "cpu")) == ()
    assert vars(transformers.PreTrainedModel)["from_pretrained"] is before


@pytest.mark.parametrize(
    ("kind", "key"),
    [
        ("llama", "model.layers.1.self_attn.o_proj.weight"),
        ("gpt2", "transformer.ln_f.bias"),
        ("bert", "bert.embeddings.position_embeddings.weight"),
    ],
)
def test_a_missing_tensor_is_refused_by_name(copy_of, kind, key):
    drop(folder := copy_of(kind), key)
    with pytest.raises(InputError, match=f"lacks {key}"):
        load_pretrained(folder, "cpu")


def test_a_classifier_keeps_its_activations_and_warns_of_its_random_head(copy_of, tokens):
    original = save_as(folder := copy_of("bert"), transformers.BertForSequenceClassification)
    with pytest.warns(
        UserWarning, match=r"BertForSequenceClassification.*cls\.predictions"
    ) as said:
        lens, again = (load_pretrained(folder, "cpu") for _ in range(2))
    assert loading_warnings(lens)[0] in [str(each.message) for each in said]
    outputs, cache = lens.run_with_cache(tokens)
    expected = original.bert(tokens).last_hidden_state
    torch.testing.assert_close(cache["blocks.2.hook_resid_post"], expected, atol=1e-4, rtol=1e-4)
    assert torch.equal(outputs, again(tokens))


def test_a_head_that_is_left_out_is_named(copy_of):
    save_as(folder := copy_of("gpt2"), transformers.GPT2ForSequenceClassification)
    with pytest.warns(UserWarning, match=r"score\.weight, is left out"):
        load_pretrained(folder, "cpu")


def test_layers_that_the_config_leaves_out_are_named(copy_of):
    file = copy_of("gpt2") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"n_layer": 2}))
    with pytest.warns(UserWarning, match=r"holds transformer\.h\.2"):
        load_pretrained(file.parent, "cpu")


@pytest.mark.parametrize("cls", ["CohereForCausalLM", "HunYuanDenseV1ForCausalLM"])
def test_a_model_that_transformer_lens_computes_wrongly_is_refused(copy_of, tokens, cls):
    kind, folder = getattr(transformers, cls), copy_of("llama")
    size = {"hidden_size": 32, "intermediate_size": 48, "head_dim": 8, "vocab_size": 61}
    size |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        plain = kind(kind.config_class(**size, eos_token_id=1, initializer_range=0.3)).eval()
        for weight in plain.requires_grad_(False).parameters():
            weight += 0.3 * torch.randn_like(weight) * (weight.ndim == 1)
    plain.save_pretrained(folder)
    if version("transformer-lens") < "4":
        with pytest.raises(InputError, match=r"does not compute .* Upgrade TransformerLens"):
            load_pretrained(folder, "cpu")
    else:
        found = load_pretrained(folder, "cpu")(tokens)
        torch.testing.assert_close(found, plain(tokens).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("factor", [1.2, float("nan")])
def test_a_planted_fault_in_the_wrapping_is_refused(hugging_face_folder, monkeypatch, factor):
    from transformer_lens.model_bridge import TransformerBridge

    def faulty(*args, **options):
        lens = boot(*args, **options)
        lens.add_hook("blocks.1.attn.hook_q", lambda x, hook: factor * x)
        return lens

    boot = TransformerBridge.boot_transformers
    monkeypatch.setattr(TransformerBridge, "boot_transformers", faulty)
    with pytest.raises(InputError, match="logits differ by"):
        load_pretrained(hugging_face_folder("llama"), "cpu")


def test_being_offline_comes_first(monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=r"^Hugging Face is in offline mode.*'nobody/nothing'"):
        load_pretrained("nobody/nothing", "cpu")
    with pytest.raises(InputError, match=r"^Could not load"):
        load_pretrained(tmp_path, "cpu")


def test_an_unreachable_hub_comes_first(monkeypatch):
    def unreachable(*_, **__):
        raise huggingface_hub.errors.LocalEntryNotFoundError("no route")

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", unreachable)
    with pytest.raises(InputError, match=r"^Hugging Face cannot be reached"):
        load_pretrained("nobody/nothing", "cpu")


@pytest.mark.parametrize("kind", ["gpt2", "bert"])
def test_a_folder_without_a_tokenizer_gets_none(copy_of, kind, tokens):
    for file in (folder := copy_of(kind)).glob("tokenizer*"):
        file.unlink()
    lens = load_pretrained(folder, "cpu")
    assert lens.tokenizer is None
    assert lens(tokens).shape[:2] == tokens.shape


def test_gpt2_gets_a_fused_gelu_with_the_same_outputs_and_gradients(hugging_face_folder, tokens):
    folder = hugging_face_folder("gpt2")
    lens = load_pretrained(folder, "cpu")
    assert sum(isinstance(each, torch.nn.GELU) for each in lens.modules()) == 3

    def measure(model):
        logits = model(tokens).logits
        return logits, torch.autograd.grad(logits.square().mean(), model.lm_head.weight)[0]

    ours = measure(lens.original_model)
    for activation, same in (("gelu_new", True), ("gelu", False)):
        theirs = transformers.GPT2LMHeadModel.from_pretrained(
            folder, activation_function=activation
        )
        pairs = zip(ours, measure(theirs), strict=True)
        assert all(torch.allclose(a, b, atol=3e-5) for a, b in pairs) == same
