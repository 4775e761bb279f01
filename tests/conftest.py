import gc
import os
import shutil
from pathlib import Path

import pytest
import shape_checks
import torch
from hypothesis import settings

shape_checks.install()

from emulated_device import emulate

from cfinterp.devices import seeded
from cfinterp.models import Model, ModelConfig, load_pretrained
from cfinterp.tasks import Regression, Repeat, registry

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
hidden = pytest.MonkeyPatch()
if torch.cuda.is_available():
    torch.cuda.init()  # before the variable below hides the devices from the driver


@pytest.fixture(autouse=True)
def global_random_state_is_untouched():
    before = torch.get_rng_state()
    yield
    assert torch.equal(before, torch.get_rng_state()), "the global random state was used"


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Only tests marked `gpu` see a real GPU, so "auto" is the CPU in the rest, on any machine."""
    hidden.undo()
    shape_checks.calls.clear()
    if item.get_closest_marker("gpu") is None:
        hidden.setattr(torch.cuda, "is_available", lambda: False)
        hidden.setenv("CUDA_VISIBLE_DEVICES", "")  # for the processes that a test starts


@pytest.fixture(params=["cuda", "mps"])
def emulated(request):
    """Runs the test under emulated CUDA, then under emulated MPS, and gives it the device."""
    with emulate(request.param) as device:
        yield device


@pytest.fixture
def emulated_cuda():
    """As `emulated`, for CUDA alone. "auto" then means CUDA."""
    with emulate("cuda") as device:
        yield device


@pytest.fixture(scope="session")
def random_model():
    """Builds a tiny model whose every weight, gains and biases included, matters to its output."""

    def build(task, **options):
        config = ModelConfig(**{"n_layers": 2, "n_heads": 2, "d_model": 16, **options})
        model, generator = Model(config, task.spec), seeded("test weights")
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data += 0.2 * torch.randn(parameter.shape, generator=generator)
        return model

    return build


@pytest.fixture
def own_registry(monkeypatch):
    """Forgets the tasks that the test registers."""
    monkeypatch.setattr(registry, "_TASKS", dict(registry._TASKS))


@pytest.fixture
def regression(random_model):
    task = Regression(dim=2, n_max=6)
    return random_model(task, n_layers=3), task


@pytest.fixture
def repeat(random_model):
    task = Repeat(vocab=20, length=14, n_max=5)
    return random_model(task, n_layers=3), task


@pytest.fixture(scope="session")
def hugging_face_folder(tmp_path_factory):
    """Saves a tiny random model of a published architecture, with a word-piece tokenizer."""
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    letters = "abcdefghijklmnopqrstuvwxyz"
    words = ["<s>", "</s>", "<unk>", "<pad>", *".,;<>/", *letters, *(f"##{c}" for c in letters)]
    shape = {
        "vocab_size": len(words),
        "initializer_range": 0.3,
        "bos_token_id": 0,
        "eos_token_id": 1,
    }
    wide = {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
    }
    experts = {"num_experts": 2, "num_experts_per_tok": 2}
    kinds = {
        "llama": (transformers.LlamaForCausalLM, {**wide, "num_key_value_heads": 2}),
        "gpt2": (transformers.GPT2LMHeadModel, {"n_embd": 32, "n_layer": 3, "n_head": 4}),
        "olmoe": (transformers.OlmoeForCausalLM, {**wide, **experts, "num_key_value_heads": 4}),
        "olmoe-mq": (transformers.OlmoeForCausalLM, {**wide, **experts, "num_key_value_heads": 1}),
        "bert": (transformers.BertForMaskedLM, wide),
    }
    root = tmp_path_factory.mktemp("hugging_face")

    def save(kind):
        if not (root / kind).exists():
            cls, options = kinds[kind]
            with torch.random.fork_rng():
                torch.manual_seed(0)
                model = cls(cls.config_class(**shape, **options))
                for name, parameter in model.named_parameters():
                    if "norm" in name.lower() or "ln_" in name:
                        parameter.data += 0.3 * torch.randn_like(parameter)
            model.save_pretrained(root / kind)
            pieces = Tokenizer(
                models.WordPiece({w: i for i, w in enumerate(words)}, unk_token="<unk>")
            )
            pieces.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
            pieces.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
            special = dict(
                zip(("bos_token", "eos_token", "unk_token", "pad_token"), words, strict=False)
            )
            tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=pieces, **special)
            tokenizer.save_pretrained(root / kind)
        return root / kind

    return save


@pytest.fixture(scope="session")
def pretrained(hugging_face_folder):
    return lambda kind: load_pretrained(str(hugging_face_folder(kind)), "cpu")


@pytest.fixture(scope="session")
def download():
    """Loads a published model, or skips where the hub cannot be reached."""

    def load(name):
        try:
            return load_pretrained(name, "cpu")
        except ValueError as error:
            if os.environ.get("CFINTERP_TEST_REQUIRE_ALL"):
                raise
            pytest.skip(str(error))

    return load


@pytest.fixture
def tokens():
    return torch.randint(4, 20, (6, 12), generator=seeded("test tokens"))


@pytest.fixture(scope="session")
def attached_hooks():
    """Counts everything attached to a lens, by TransformerLens's books and by PyTorch's."""

    def count(lens):
        listed = sum(len(point.fwd_hooks) for point in lens.hook_dict.values())
        modules = {*lens.modules(), *lens.hook_dict.values(), *lens.blocks, lens.unembed}
        held = sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in modules)
        return listed, held, sum("forward" in vars(block) for block in lens.blocks)

    return count


@pytest.fixture(scope="session")
def test_data():
    if "CFINTERP_TEST_DATA" not in os.environ:
        pytest.skip("CFINTERP_TEST_DATA is not set")
    return Path(os.environ["CFINTERP_TEST_DATA"]).resolve()


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    program = next(
        filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
    )
    if program is None:
        assert not os.environ.get("CFINTERP_TEST_REQUIRE_ALL"), "Chromium is not on PATH"
        pytest.skip("Chromium is not on PATH")
    with sync_playwright() as playwright:
        quiet = ["gpu", "quic", "background-networking", "component-update", "sync"]
        flags = ["--no-first-run", *(f"--disable-{name}" for name in quiet)]
        yield playwright.chromium.launch(executable_path=program, args=flags)


@pytest.fixture
def open_report(browser):
    """Opens a report offline, and fails the test on a script error or a network request."""
    context, faults = browser.new_context(offline=True), []
    context.set_default_timeout(120_000)  # a busy machine is slow to parse plotly.js

    def visit(folder):
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on(
            "request",
            lambda r: r.url.startswith(("file:", "data:", "blob:")) or faults.append(r.url),
        )
        page.goto((folder / "report.html").as_uri())
        page.wait_for_function(
            "[...document.querySelectorAll('.plotly-graph-div')].every(d => d.querySelector('.main-svg'))"
        )
        return page

    yield visit
    context.close()
    assert not faults


@pytest.fixture(scope="module")
def gpt2(download):
    return download("gpt2")


def pytest_collection_finish():
    """The libraries' million objects live to the end, so spare every later collection their scan."""
    gc.collect()
    gc.freeze()
