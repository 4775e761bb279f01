"""Which sites `explain` swaps, and what the model then puts out."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from jaxtyping import Shaped
from torch import Tensor

from cfinterp.errors import InputError, require
from cfinterp.hooks import Alignment, Site
from cfinterp.hooks.core.positions import named_positions
from cfinterp.hooks.core.sites import HEAD_SITES, check_site
from cfinterp.hooks.core.swapping import Minibatches, Swap
from cfinterp.hooks.core.sweeps import progress
from cfinterp.models import Adapter
from cfinterp.tasks import Batch

MINIBATCH = 128

Asked = str | Site | Alignment | Sequence[Site]
Reading = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From the outputs on some rows of the pairs, those rows and their own outputs, to what is explained."""


class Place(NamedTuple):
    """The sites, or subspaces of them, that are swapped together."""

    swaps: tuple[Swap, ...]

    def labels(self) -> dict[str, Any]:
        """The columns that name it in a table. What its sites do not share is left empty."""
        sites = [swap.site for swap in self.swaps]

        def shared(values: Iterable[Any]) -> Any:
            first, *others = values
            return first if all(other == first for other in others) else None

        name = shared(site.name for site in sites)
        if (
            len(sites) > 1
            or sites[0].neurons is not None
            or not isinstance(sites[0].positions, str)
        ):
            name = " + ".join(map(str, sites))
        ranks = [swap.bases.shape[-1] for swap in self.swaps if swap.bases is not None]
        return {
            "site": f"{name} (rank {max(ranks)})" if ranks else name,
            "layer": shared(site.layer for site in sites),
            "position": shared(
                s.positions if isinstance(s.positions, str) else None for s in sites
            ),
            "head": shared(site.head for site in sites),
        }


def places(adapter: Adapter, base: Batch, asked: Sequence[Asked]) -> list[Place]:
    """A site's name stands for that site in every layer and head, at every named position."""
    found: list[Place] = []
    for each in asked:
        if isinstance(each, str):
            by_head = each in HEAD_SITES
            found += [
                Place((Swap(Site(each, layer, position, head), None),))
                for position in named_positions(base)
                for layer in range(adapter.n_layers)
                for head in (range(adapter.n_heads) if by_head else [None])
            ]
        elif isinstance(each, Alignment):
            bases = [basis.to(adapter.device)[None] for basis in each.bases]
            found.append(Place(tuple(map(Swap, each.sites, bases))))
        else:
            sites: list[Any] = list(each) if isinstance(each, Sequence) else [each]
            if not sites or not all(isinstance(site, Site) for site in sites):
                raise InputError(
                    "Each entry of `sites` must be a name such as 'attn_out', a Site, a list of "
                    f"Sites to swap together, or an Alignment; {each!r} is not."
                )
            found.append(Place(tuple(Swap(site, None) for site in sites)))
    require(found, "`sites` is empty. Leave it out to explain the residual stream.")
    for swap in (swap for place in found for swap in place.swaps):
        check_site(adapter, swap.site)
    return found


class Outputs(NamedTuple):
    """What was read from the model, in the order of the pairs."""

    base: Shaped[Tensor, "pair ..."]
    whole: Shaped[Tensor, "source pair ..."]
    """On the source prompts themselves."""
    swapped: Shaped[Tensor, "source place pair ..."]


def run_swaps(
    adapter: Adapter, base: Batch, sources: Sequence[Batch], where: Sequence[Place], read: Reading
) -> Outputs:
    """Swap each place from each source. Each base prompt is run once, and then only in part."""
    batches = Minibatches(adapter, base, sources, torch.arange(len(base)), MINIBATCH, keep=False)
    sites = [swap.site for place in where for swap in place.swaps]
    parts = []
    with progress("Swapping sites", len(batches)) as advance:
        for batch in batches:
            outputs = [batch.replay.outputs]
            for number in range(len(sources)):
                outputs.append(batch.source_outputs(sites, number))
                outputs += [
                    batch.run([swap._replace(source=number) for swap in place.swaps])[0]
                    for place in where
                ]
            parts.append(
                torch.stack([read(each, batch.rows, outputs[0]).cpu() for each in outputs])
            )
            advance(1)
    found = torch.cat(parts, 1)[:, batches.rows.argsort()]
    require(
        found.isfinite().all(),
        "The model's outputs, or the metric, hold NaN or infinity, so no equation can be fitted.",
    )
    by_source = found[1:].unflatten(0, (len(sources), -1))
    return Outputs(found[0], by_source[:, 0], by_source[:, 1:])
