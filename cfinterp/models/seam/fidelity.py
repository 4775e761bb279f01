"""A check that a model in TransformerLens gives the logits of a plain `from_pretrained`.

TransformerLens computes attention itself, so that it can be hooked. Where it overlooks a detail of an
architecture, such as Cohere's rotation in version 3.9, it runs another model without saying so.
It also chooses how Hugging Face loads the model, and with its choice Falcon adds its ALiBi bias twice.
So the logits to match come from a load of their own.
"""

from collections.abc import Callable
from importlib.metadata import version
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from cfinterp.errors import require
from cfinterp.models.seam.anatomy import some_tokens
from cfinterp.models.seam.lens import Lens

LENGTH = 64
"""A fault in how positions are handled grows with the prompt."""


class Published(NamedTuple):
    """What a Hugging Face model gave for one short prompt."""

    tokens: Int[Tensor, "1 pos"]
    logits: Float[Tensor, "1 pos vocab"]

    @classmethod
    def by_default(cls, load: Callable[..., Any], config: Any, dtype: Any) -> "Published | None":
        """Run the model that `load` gives with its default options, and let it go again."""
        # The default attention of some versions of transformers leaves a cap on the scores out.
        capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
        return cls.of(load(dtype=dtype, attn_implementation="eager" if capped else None))

    @classmethod
    def of(cls, model: Any) -> "Published | None":
        """Run the model. None for an encoder-decoder, or if token ids give no finite logits."""
        if model.config.is_encoder_decoder:
            return None
        try:
            config = model.config.get_text_config()
            length = min(LENGTH, getattr(config, "max_position_embeddings", LENGTH))
            tokens = some_tokens(model, config.vocab_size, length)
            with torch.no_grad():
                logits = model(input_ids=tokens).logits
        except Exception:  # each model of images or of sound fails in its own way
            return None
        return cls(tokens, logits) if logits.isfinite().all() else None

    def check(self, name: str, lens: Lens) -> None:
        """Refuse a lens whose logits are not these, up to rounding."""
        with torch.no_grad():
            found = lens(self.tokens.to(next(lens.parameters()).device)).cpu().float()
        expected = self.logits.cpu().float()
        spread = (expected - expected.mean(-1, keepdim=True)).norm(dim=-1)
        # The median, since rounding can send a single token to another expert.
        error = ((found - expected).norm(dim=-1) / spread.clamp_min(1e-6)).median().item()
        require(
            error <= max(0.01, 16 * torch.finfo(self.logits.dtype).eps),
            f"TransformerLens {version('transformer-lens')} does not compute {name!r} as Hugging "
            f"Face does: on a test prompt, their logits differ by {error:.1%}. Every result would "
            "be another model's. Upgrade TransformerLens, or choose another model.",
        )
