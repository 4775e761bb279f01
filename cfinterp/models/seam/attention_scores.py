"""Real attention scores for a native `TransformerBridge`.

TransformerLens 4 hands `hook_attn_scores` the pattern after the softmax, so a cache would hold
probabilities under the name of scores. Here the scores are computed again from the pass's own
queries and keys, whenever a hook is there to see them.
"""

from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from cfinterp.models.seam.lens import Lens


def show_real_scores(lens: Lens) -> None:
    """Correct each layer's `hook_attn_scores`, on the versions that fire it after the fact."""
    for block in lens.blocks:
        attn, seen = getattr(block, "attn", None), dict[str, Any]()
        if attn is not None and hasattr(attn, "_fire_post_hoc_hook"):
            for name in "qk":
                keep = partial(_keep, attn, seen, name)
                getattr(attn, name).register_forward_hook(keep)
            attn.register_forward_pre_hook(partial(_keep, attn, seen, "options"), with_kwargs=True)
            vars(attn)["_fire_post_hoc_hook"] = partial(_fire, attn, seen)


def _keep(attn: Any, seen: dict[str, Any], name: str, *hook_arguments: Any) -> None:
    if attn.hook_attn_scores.has_hooks():
        seen[name] = hook_arguments[-1]


def _fire(attn: Any, seen: dict[str, Any], point: Any, value: Tensor, label: str) -> Any:
    if point is attn.hook_attn_scores and seen:
        value = _scores(attn.original_component, seen["q"], seen["k"], seen["options"])
        seen.clear()
    return type(attn)._fire_post_hoc_hook(attn, point, value, label)


def _scores(
    native: Any,
    q: Float[Tensor, "batch pos width"],
    k: Float[Tensor, "batch pos width"],
    options: dict[str, Any],
) -> Float[Tensor, "batch head pos pos"]:
    q, k = (part.unflatten(2, (native.n_heads, -1)).transpose(1, 2) for part in (q, k))
    if native.rotary is not None:
        q, k = native.rotary.apply_rope(q, k, position_ids=options.get("position_ids"))
    hidden = native.causal_mask[: q.shape[2], : q.shape[2]]
    if (mask := options.get("attention_mask")) is not None:
        hidden = native._combine_attention_mask(hidden, mask, batch=len(q))
    return (q @ k.mT / native.scale).masked_fill(hidden, -torch.inf)
