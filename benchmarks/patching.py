"""Patching each of GPT-2's 144 heads, against a `run_with_hooks` loop."""

from functools import partial
from typing import Any

import torch
import tyro
from jaxtyping import Float
from torch import Tensor

from benchmarks.timing import show, timed
from cfinterp import hooks
from cfinterp.models import load_pretrained

PROMPT = "When Mary and John went to the {}, {} gave a drink to"
PLACES = ("store", "park", "beach", "market")


def main(device: str = "auto") -> None:
    """Both find how far each head restores the logit difference of the two names."""
    model = load_pretrained("gpt2", device)
    clean, corrupt = (
        model.to_tokens([PROMPT.format(p, name) for p in PLACES]) for name in ("John", "Mary")
    )
    mary, john = map(model.to_single_token, (" Mary", " John"))

    def metric(logits: Float[Tensor, "batch vocab"], batch: Any = None) -> Float[Tensor, " batch"]:
        return logits[:, mary] - logits[:, john]

    @torch.no_grad()
    def loop() -> list[float]:
        _, cache = model.run_with_cache(clean)

        def swap(z: Float[Tensor, "batch pos head d"], hook: Any, layer: int, head: int) -> Tensor:
            z = z.clone()
            z[:, :, head] = cache["z", layer][:, :, head]
            return z

        edits = [
            (f"blocks.{i}.attn.hook_z", partial(swap, layer=i, head=h))
            for i in range(12)
            for h in range(12)
        ]
        return [
            metric(model.run_with_hooks(corrupt, fwd_hooks=[edit])[:, -1]).mean().item()
            for edit in edits
        ]

    model(clean)
    (fast, table), (slow, values) = (
        timed(lambda: hooks.patch(model, clean, corrupt, metric)),
        timed(loop),
    )
    gap = (table["value"] - values).abs().max()
    show([{"ours, s": fast, "loop, s": slow, "ratio": slow / fast, "largest gap": gap}], device)


if __name__ == "__main__":
    tyro.cli(main)
