"""The architecture of a model."""

from dataclasses import dataclass
from typing import Literal

from cfinterp.errors import require
from cfinterp.options import at_least, check_types


@dataclass(frozen=True)
class ModelConfig:
    """Pre-norm GPT-2 blocks, whole or with one half removed; or a recurrent baseline."""

    kind: Literal["full", "attn_only", "mlp_only", "lstm", "gru", "elman"] = "full"
    """attn_only has no MLPs; mlp_only's attention is zero; the last three have no heads or MLPs."""
    n_layers: int = 4
    """The number of blocks."""
    n_heads: int = 4
    """Heads in each block."""
    d_model: int = 64
    """The width of the residual stream."""
    d_head: int | None = None
    """The width of a head; d_model // n_heads by default."""
    mlp_ratio: float = 2.0
    """The MLP's hidden width over d_model."""
    gated_mlp: bool = False
    """Use GEGLU MLPs, which can multiply two inputs, in place of GELU."""
    positions: Literal["learned", "rotary"] = "learned"
    """How a token's position reaches the model."""
    embedding_init: Literal["random", "sinusoidal"] = "random"
    """How learned positions and counting tokens start. Sinusoids make look-ups far easier to learn."""
    read_in: Literal["per_type", "shared"] = "per_type"
    """One affine map for each type of real-valued token, or one for all."""

    def __post_init__(self) -> None:
        check_types(self)
        at_least(self, 1, "n_layers", "n_heads", "d_head")
        at_least(self, 2, "d_model")
        require(self.head_width >= 1, "n_heads exceeds d_model; lower it or set d_head.")
        require(self.d_mlp >= 1, f"mlp_ratio = {self.mlp_ratio} leaves no hidden unit; raise it.")
        require(
            self.positions == "learned" or self.head_width % 2 == 0,
            f"Rotary positions need an even head width, not {self.head_width}; set d_head.",
        )
        require(
            self.positions == "learned" or not self.recurrent,
            f"Rotary positions need attention, which a {self.kind} lacks; use learned positions.",
        )

    @property
    def recurrent(self) -> bool:
        """Whether this is an LSTM, GRU or Elman network."""
        return self.kind in ("lstm", "gru", "elman")

    @property
    def has_attention(self) -> bool:
        """Whether the model has attention heads that do anything."""
        return self.kind in ("full", "attn_only")

    @property
    def has_mlps(self) -> bool:
        """Whether the model has MLPs."""
        return self.kind in ("full", "mlp_only")

    @property
    def head_width(self) -> int:
        """`d_head` with its default filled in."""
        return self.d_head or self.d_model // self.n_heads

    @property
    def d_mlp(self) -> int:
        """The MLP's hidden width."""
        return round(self.mlp_ratio * self.d_model)
