"""The copying score of Elhage et al. (2021): Σλ / Σ|λ| over a head's OV circuit's eigenvalues.

The circuit is vocabulary × vocabulary, but its non-zero eigenvalues are those of a
d_head × d_head product, so it is never formed.
"""

import torch
from jaxtyping import Float
from torch import Tensor, nn

from cfinterp.models.lens import Lens


@torch.no_grad()
def copying_scores(lens: Lens) -> Float[Tensor, "layer head"]:
    """1 for a head that only raises the logits of the tokens it attends to, -1 if it lowers them.

    Norms are folded in and logits centred, so processed and raw weights give the same score.
    """
    unembed = lens.W_U.float()
    round_trip = (unembed - unembed.mean(1, keepdim=True)) @ lens.W_E.float()
    round_trip = _linear_part(lens.ln_final, lens.W_U) @ round_trip
    scores = []
    for block in lens.blocks:
        values, outputs = block.attn.W_V.float(), block.attn.W_O.float()
        values = values.repeat_interleave(len(outputs) // len(values), 0)
        circuit = outputs @ (round_trip @ _linear_part(block.ln1, lens.W_U)) @ values
        eigenvalues = torch.linalg.eigvals(circuit.cpu().double())
        scores.append(eigenvalues.sum(-1).real / eigenvalues.abs().sum(-1))
    return torch.stack(scores)


def _linear_part(
    norm: nn.Module, like: Float[Tensor, "d_model vocab"]
) -> Float[Tensor, "d_model d_model"]:
    """A norm's centring and gain, up to a positive factor, measured by running it.

    That covers LayerNorm, RMSNorm, folded norms and gains stored as 1 + w alike.
    """
    basis = torch.eye(len(like), device=like.device, dtype=like.dtype)[None]
    return (norm(basis).float() - norm(-basis).float())[0]
