"""Published models, from the Hugging Face hub or from a folder.

transformers fills a tensor that a checkpoint lacks with random numbers, and TransformerLens hides
the report that says so. This module reads that report.
"""

import contextlib
import functools
import re
import threading
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from cfinterp.devices import Device, resolve_device
from cfinterp.errors import InputError, require
from cfinterp.models.seam.fidelity import Published
from cfinterp.models.seam.lens import Lens

_LOADING = threading.Lock()


def load_pretrained(name: str | Path, device: Device = "auto") -> Lens:
    """Load a Hugging Face model into TransformerLens, with its weights as published.

    A checkpoint that lacks a tensor of the model's body is refused, and so is a language model
    whose logits in TransformerLens are not Hugging Face's. TransformerLens opens every text model
    as a language model, so a classifier or a bare encoder loads with a warning: its activations
    are its own, but its outputs are not. `loading_warnings` returns such warnings.

    Args:
        name: A model id, such as "gpt2", or a folder that `save_pretrained` wrote.
        device: Where to put the model.

    Returns:
        A `TransformerBridge` in evaluation mode, on TransformerLens 3.x too, whose
        `HookedTransformer` loads only the decoders on a fixed list.

    Example:
        >>> from cfinterp.models import load_pretrained
        >>> load_pretrained("gpt2", device="cpu").cfg.n_layers
        12
    """
    name, target = str(name), resolve_device(device)
    from transformer_lens.model_bridge import TransformerBridge

    try:
        with _reported() as (reports, published), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # a made-up head is the same at every load
            lens = TransformerBridge.boot_transformers(name, device=str(target)).eval()
            _fuse_gelus(lens)
            if sample := published.get(lens.original_model):
                sample.check(name, lens)
    except InputError:
        raise
    except Exception as error:  # the hub, transformers and TransformerLens each have their own
        raise InputError(_why_not(name, error)) from error
    if (tokenizer := lens.tokenizer) is not None and len(tokenizer) <= len(
        tokenizer.all_special_ids
    ) + 1:
        lens.tokenizer = None  # made up for want of files: it would read every text as nothing
    vars(lens)["_loading_warnings"] = tuple(reports)
    for report in reports:
        warnings.warn(report, stacklevel=2)
    return lens


def loading_warnings(model: Any) -> tuple[str, ...]:
    """Repeat what `load_pretrained` warned of, so that a report can show it.

    Args:
        model: Any model.

    Returns:
        One text for each way in which the model differs from its checkpoint. There are none for a
        model that loaded whole, or that did not come from `load_pretrained`.
    """
    return vars(model).get("_loading_warnings", ())


def _fuse_gelus(lens: Lens) -> None:
    """Replace GPT-2's GELU, which is written as eight operations, with PyTorch's single one.

    The formula is the same, so only rounding differs. On a CPU the eight take a quarter of a pass.
    """
    from transformers.activations import NewGELUActivation

    for module in list(lens.modules()):
        for name, child in list(module.named_children()):
            if type(child) is NewGELUActivation:
                module.register_module(name, torch.nn.GELU(approximate="tanh").eval())


@contextlib.contextmanager
def _reported() -> Iterator[tuple[list[str], dict[Any, Published | None]]]:
    """Check each checkpoint that this thread loads inside the block.

    Collects the warnings, and a sample of the logits of each model that has all of its weights.
    """
    from transformers import PreTrainedModel

    reports: list[str] = []
    published: dict[Any, Published | None] = {}
    thread = threading.get_ident()

    def from_pretrained(cls: type, name: Any, *args: Any, **options: Any) -> Any:
        if threading.get_ident() != thread or options.get("output_loading_info"):
            return original.__func__(cls, name, *args, **options)
        load = functools.partial(original.__func__, cls, name, *args)
        model, info = load(**options, output_loading_info=True)
        reports.extend(_check(str(name), model, info["missing_keys"], info["unexpected_keys"]))
        if not info["missing_keys"]:
            published[model] = Published.by_default(load, model.config, model.dtype)
        return model

    with _LOADING:
        original = vars(PreTrainedModel)["from_pretrained"]
        try:
            PreTrainedModel.from_pretrained = classmethod(from_pretrained)
            yield reports, published
        finally:
            PreTrainedModel.from_pretrained = original


def _check(name: str, model: Any, missing: Iterable[str], unused: Iterable[str]) -> Iterator[str]:
    """Refuse a body with random weights, and describe any other difference from the checkpoint."""
    body = "" if model.base_model is model else f"{model.base_model_prefix}."
    lacking = [key for key in missing if key.startswith(body) and "pooler" not in key]
    require(
        not lacking,
        f"The checkpoint of {name!r} lacks {_listed(lacking)}, so the model would run with random "
        "weights there. Download or save it again, and check that config.json belongs to it.",
    )
    opened, saved = type(model).__name__, (model.config.architectures or [None])[0]
    kind = (
        f"{name!r} was saved as a {saved} and opens as a {opened}. "
        if saved not in (None, opened)
        else ""
    )
    # Pretraining heads, and buffers that older versions saved, are left over in sound checkpoints.
    unused = [key for key in unused if not re.search(_HARMLESS, key)]
    extra_layers = [key for key in unused if re.search(r"\.\d+\.", key)]
    if missing := [key for key in missing if "pooler" not in key]:
        yield (
            f"{kind}The checkpoint of {name!r} has no {_listed(missing)}, so its output head is "
            "random. Activations and attention patterns are the checkpoint's own, but logits, "
            "losses and patching effects mean nothing."
        )
    elif kind and (head := set(unused) - set(extra_layers)):
        yield (
            f"{kind}Its own head, {_listed(head)}, is left out. Activations and attention patterns "
            "are the checkpoint's own, but the outputs are token logits, not its predictions."
        )
    if extra_layers:
        yield (
            f"The checkpoint of {name!r} holds {_listed(extra_layers)}, which the model does not "
            "use. Check that config.json belongs to it."
        )


_HARMLESS = r"pooler|seq_relationship|(position_ids|inv_freq|masked_bias|att(n|ention)\.bias)$"


def _listed(keys: Iterable[str]) -> str:
    names = sorted(keys)
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def _why_not(name: str, error: Exception) -> str:
    """The message for a failed load, which leads with the network if that is the cause."""
    from huggingface_hub import constants, errors

    reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
    causes: list[BaseException] = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)
    unreached = any(isinstance(cause, errors.LocalEntryNotFoundError) for cause in causes)
    if constants.HF_HUB_OFFLINE and isinstance(error, OSError) and not Path(name).is_dir():
        return (
            f"Hugging Face is in offline mode, and {name!r} is not in its local cache. Unset "
            "HF_HUB_OFFLINE to download it, or give the folder of a saved model."
        )
    if unreached:
        return (
            f"Hugging Face cannot be reached, and {name!r} is not in its local cache. Check the "
            f"connection, or give the folder of a saved model. The loader said: {reason}"
        )
    return f"Could not load {name!r} from Hugging Face: {reason}"
