"""The copying score of Elhage et al. (2021): Σλ / Σ|λ| over a head's OV circuit's eigenvalues.

The circuit is vocabulary × vocabulary, but its non-zero eigenvalues are those of a
d_head × d_head product, so it is never formed.
"""

import torch
from jaxtyping import Float
from torch import Tensor, nn

from cfinterp.models import Adapter, Model
from cfinterp.models.seam.guard import reads_own_tokens
from cfinterp.models.seam.lens import Lens


def has_copying_score(adapter: Adapter) -> bool:
    """Whether a head's output goes straight from the input tokens to logits over the same tokens."""
    model = adapter.model
    if adapter.d_output != adapter.d_vocab or not adapter.is_causal:
        return False
    if isinstance(model, Model):
        return not model.spec.d_input
    plain = adapter.anatomy is None or (
        "attn_out" in adapter.sites and not adapter.anatomy.post_norm
    )
    return (
        plain
        and reads_own_tokens(model)
        and "v" in adapter.sites
        and model.W_E.shape[1] == adapter.d_model
    )


@torch.no_grad()
def copying_scores(lens: Lens) -> Float[Tensor, "layer head"]:
    """1 for a head that only raises the logits of the tokens it attends to, -1 if it lowers them.

    Norms are folded in and logits centred, so processed and raw weights give the same score.
    """
    unembed = lens.W_U.float()
    round_trip = (unembed - unembed.mean(1, keepdim=True)) @ lens.W_E.float()
    round_trip = (
        _linear_part(lens, "ln_final", lens.W_U)
        @ round_trip
        @ _linear_part(lens, "embed_ln", lens.W_U)
    )
    scores = []
    for block in lens.blocks:
        values, outputs = block.attn.W_V.float(), block.attn.W_O.float()
        values = values.repeat_interleave(len(outputs) // len(values), 0)
        before, after = (_linear_part(block, name, lens.W_U) for name in ("ln1", "ln1_post"))
        if getattr(block, "hook_aliases", {}).get("hook_attn_out") == "ln1.hook_out":
            before, after = after, before  # TransformerLens 3 calls OLMo 2's output norm ln1
        circuit = outputs @ (after @ round_trip @ before) @ values
        eigenvalues = torch.linalg.eigvals(circuit.cpu().double())
        scores.append(eigenvalues.sum(-1).real / eigenvalues.abs().sum(-1))
    return torch.stack(scores)


def _linear_part(
    owner: nn.Module, name: str, like: Float[Tensor, "d_model vocab"]
) -> Float[Tensor, "d_model d_model"]:
    """A norm's centring and gain, up to a positive factor, measured by running it.

    That covers LayerNorm, RMSNorm, folded norms and gains stored as 1 + w alike. A norm that the
    architecture lacks is the identity.
    """
    basis = torch.eye(len(like), device=like.device, dtype=like.dtype)[None]
    norm = getattr(owner, name, None) or nn.Identity()
    return (norm(basis).float() - norm(-basis).float())[0]
