"""Running a batch through one of our models or any TransformerLens model, a chunk at a time.

A chunk is sized so that one layer's activations take about `CHUNK_BYTES`.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from jaxtyping import Float, Shaped
from torch import Tensor

from cfinterp.errors import InputError, require
from cfinterp.models.lens import Lens, modules_of
from cfinterp.models.model import RUNNING, Model, check_tokens
from cfinterp.tasks.batch import Batch, take

CHUNK_BYTES = {"cpu": 2**26, "other": 2**30}

Prompts = Batch | Shaped[Tensor, "..."] | str | Sequence[str]
"""A batch, token ids [batch, pos], or text for a model that has a tokenizer."""


def lens_of(model: Model | Lens) -> Lens:
    """The TransformerLens model itself."""
    if isinstance(model, Model):
        return model.lens
    require(
        hasattr(model, "hook_dict") and hasattr(model, "blocks"),
        f"Pass `run.model` or a TransformerLens model, not {type(model).__name__}.",
    )
    return model


def device_of(model: Model | Lens) -> torch.device:
    """Where the model's inputs must go."""
    return next(lens_of(model).parameters()).device


def is_causal(model: Model | Lens) -> bool:
    """Whether a token sees only those before it."""
    lens = lens_of(model)
    # Some encoders keep the default `attention_dir`, but none of them claims to generate.
    generates = getattr(getattr(lens, "adapter", None), "supports_generation", True)
    return generates and getattr(lens.cfg, "attention_dir", "causal") == "causal"


def as_batch(
    model: Model | Lens, prompts: Prompts, attention_mask: Shaped[Tensor, "..."] | None = None
) -> Batch:
    """`prompts` as a batch. For plain tokens, each token's target is the next real one."""
    if isinstance(prompts, Batch):
        require(len(prompts) > 0, "The batch is empty; give at least one prompt.")
        require(attention_mask is None, "A Batch carries its own mask; leave attention_mask out.")
        return prompts
    tokens = prompts
    if not isinstance(tokens, Tensor):
        tokens, attention_mask = _tokenise(lens_of(model), tokens)
    require(
        not tokens.is_floating_point() and tokens.ndim in (1, 2) and tokens.numel() > 0,
        f"Expected token ids, [batch, pos], or a task's Batch; got {tokens.dtype} of shape "
        f"{list(tokens.shape)}. For real-valued tasks pass the batch, not `batch.inputs`.",
    )
    tokens = torch.atleast_2d(tokens).long()
    real = torch.ones_like(tokens, dtype=torch.bool)
    if attention_mask is not None:
        real = torch.atleast_2d(attention_mask).to(tokens.device) != 0
        require(
            real.shape == tokens.shape and real.any(1).all(),
            f"attention_mask must have the tokens' shape, {list(tokens.shape)}, and a 1 in each row.",
        )
    place = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
    return Batch(
        inputs=tokens,
        mask=None if real.all() else real,
        read_at=place,
        targets=tokens.roll(-1, 1) if is_causal(model) else None,
        weights=(real & real.roll(-1, 1) & (place < place[:, -1:])).float(),
        positions={"last": (place * real).argmax(1)},
    )


def _tokenise(lens: Lens, text: str | Sequence[str]) -> tuple[Tensor, Tensor]:
    """Tokens as `to_tokens` gives them for each text alone, padded on the right."""
    texts = [text] if isinstance(text, str) else list(text)
    if not texts or not all(isinstance(item, str) for item in texts):
        raise InputError("Give a Batch, a tensor of token ids, a text or a list of texts.")
    require(lens.tokenizer is not None, "This model has no tokenizer; give token ids, not text.")
    rows = [lens.to_tokens(item, truncate=False)[0] for item in texts]
    pad = torch.nn.utils.rnn.pad_sequence
    return pad(rows, batch_first=True), pad([torch.ones_like(r) for r in rows], batch_first=True)


def chunk_size(
    model: Model | Lens, batch: Batch, budget: int | None = None, outputs: bool = True
) -> int:
    """How many prompts like these fit in `budget` bytes, with their `outputs` or without."""
    cfg = lens_of(model).cfg
    budget = budget or CHUNK_BYTES.get(device_of(model).type, CHUNK_BYTES["other"])
    inside = batch.length * (2 * cfg.n_heads * batch.length + 12 * cfg.d_model)
    logits = batch.read_at[0].numel() * max(cfg.d_vocab, cfg.d_vocab_out)
    return max(1, budget // (4 * (inside + outputs * logits)))


def chunks(model: Model | Lens, batch: Batch, outputs: bool = True) -> Iterator[Batch]:
    """The batch in parts that fit, each on the model's device."""
    for chunk in batch.chunks(chunk_size(model, batch, outputs=outputs)):
        yield chunk.to(device_of(model))


@contextlib.contextmanager
def _inference(lens: Lens, chunk: Batch) -> Iterator[None]:
    """No gradients and no dropout, with each module's mode put back afterwards."""
    training = [module for module in modules_of(lens) if module.training]
    token = RUNNING.set(chunk)
    try:
        for module in training:
            module.training = False
        with torch.no_grad():
            yield
    finally:
        RUNNING.reset(token)
        for module in training:
            module.training = True


def forward(model: Model | Lens, chunk: Batch, **options: Any) -> Float[Tensor, "batch ..."]:
    """One pass over a chunk that is already on the model's device."""
    with _inference(lens_of(model), chunk):
        if isinstance(model, Model):
            return model(chunk, **options)
        require(
            not chunk.inputs.is_floating_point(),
            "Real-valued prompts need their read-in: pass `run.model`, not `run.model.lens`.",
        )
        check_tokens(model, chunk.inputs)
        if chunk.mask is not None:
            options["attention_mask"] = chunk.mask.long()
        return model(chunk.inputs, **options)


def read_chunk(model: Model | Lens, chunk: Batch) -> Float[Tensor, "batch ..."]:
    """A chunk's outputs at its `read_at`. No other position goes through the unembedding."""
    at = chunk.read_at.reshape(len(chunk), -1)
    handle = lens_of(model).unembed.register_forward_pre_hook(lambda _, x: (take(x[0], at),))
    try:
        outputs = forward(model, chunk)
    finally:
        handle.remove()
    return outputs.reshape(*chunk.read_at.shape, -1).to(
        torch.promote_types(outputs.dtype, torch.float32)
    )


def read(model: Model | Lens, batch: Batch) -> Float[Tensor, "batch ..."]:
    """The outputs at `batch.read_at`, on the model's device."""
    return torch.cat([read_chunk(model, chunk) for chunk in chunks(model, batch)])
