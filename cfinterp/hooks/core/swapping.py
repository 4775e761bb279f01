"""Running base prompts while subspaces take their values from source prompts.

Many subspaces share one pass, as copies of a minibatch. The pass starts at the first layer and
position that a swap changes.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from cfinterp.devices import seeded
from cfinterp.errors import require
from cfinterp.hooks.core.engine import Replay, observe
from cfinterp.hooks.core.interventions import Intervention
from cfinterp.hooks.core.positions import locate, resolve_positions
from cfinterp.hooks.core.sites import Key, Site
from cfinterp.models import Adapter
from cfinterp.tasks import Batch

CACHE_BYTES = 2**31
"""The most memory in which minibatches keep their activations. The rest are run again when used."""

Bases = Float[Tensor, "copy width rank"]
"""An orthonormal basis for each copy. Columns of zeros pad a lower rank."""


class Swap(NamedTuple):
    """Subspaces of one site, and the source that they take their values from."""

    site: Site
    bases: Tensor | None
    """`Bases`, or None to swap the whole site."""
    source: int = 0


def places(chunk: Batch, site: Site) -> Int[Tensor, "batch k"]:
    """The site's positions in each prompt, with -1 for none."""
    at = locate(chunk, site.positions)
    return (resolve_positions(chunk, None) if at is None else at).reshape(len(chunk), -1)


def vectors(
    site: Site, activation: Float[Tensor, "batch pos ..."], at: Int[Tensor, "batch k"]
) -> Float[Tensor, "batch k width"]:
    """One vector for each of the site's positions, with its heads side by side."""
    return site.read(activation, at).reshape(*at.shape, -1).float()


def swapping(
    site: Site, source: Float[Tensor, "batch k width"], bases: Float[Tensor, "copy _ rank"] | None
) -> Intervention:
    """h becomes h + (source - h) B Bᵀ, where each copy of the prompts has its own B."""
    width = source.shape[-1] if bases is None else bases.shape[1]
    require(
        width == source.shape[-1],
        f"The subspace has width {width}, and {site} has {source.shape[-1]}. It is another model's.",
    )

    def change(old: Tensor, _: Batch) -> Tensor:
        own = old.reshape(len(old) // len(source), -1, width).float()
        gap = source.flatten(0, 1) - own
        return (own + (gap if bases is None else gap @ bases @ bases.mT)).view(old.shape)

    return Intervention(site, change)


class Lent(NamedTuple):
    """What a source gives to one site of the base."""

    site: Site
    """The site as it was asked for. Holding it keeps its `id` from being used again."""
    pinned: Site
    """The site at those of its positions that both prompts have."""
    values: Float[Tensor, "batch k width"]


def _until(chunk: Batch, last: Tensor) -> Batch:
    """The chunk without its latents, and without the tokens that the positions `last` cannot see."""
    end = max(2, int(last.max()) + 1)
    fields = ("inputs", "mask", "token_ids", "position_ids", "segment_ids")
    cut = {name: value[:, :end] for name in fields if (value := getattr(chunk, name)) is not None}
    cut |= {"latents": {}, "read_at": chunk.read_at.clamp_max(end - 1)}
    return chunk.replace(**cut) if chunk.visible is None else chunk


class Minibatch:
    """Some base prompts and their sources, each run once."""

    def __init__(
        self, adapter: Adapter, base: Batch, sources: Sequence[Batch], rows: Int[Tensor, " batch"]
    ) -> None:
        def chunk(batch: Batch) -> Batch:
            own = rows.to(batch.inputs.device)
            return batch[own].replace(rows=own, total=len(batch)).to(adapter.device)

        self.adapter, self.rows = adapter, rows.to(adapter.device)
        self._base, self._sources = chunk(base), [chunk(each) for each in sources]
        self._whole = not adapter.is_causal or any(adapter.attached_hooks())
        self.replay = Replay(
            adapter, self._base if self._whole else _until(self._base, self._base.read_at)
        )
        self._found: dict[tuple[int, int], Lent] = {}

    def prepare(self, sites: Iterable[Site], source: int = 0) -> None:
        """Read a source's activations at these sites, in one pass."""
        new = [site for site in sites if (id(site), source) not in self._found]
        if not new:
            return
        lender = self._sources[source]
        if not self._whole:
            lender = _until(lender, torch.cat([places(lender, site) for site in new], 1))
        self._borrow(new, source, observe(self.adapter, lender, [site.key for site in new]))

    def source_outputs(self, sites: Sequence[Site], source: int) -> Float[Tensor, "batch ..."]:
        """`prepare`, from a pass that goes on to the source's own outputs."""
        lender = self._sources[source]
        if not self._whole:
            needed = [lender.read_at.reshape(len(lender), -1), *(places(lender, s) for s in sites)]
            lender = _until(lender, torch.cat(needed, 1))
        whole = Replay(self.adapter, lender, {site.key for site in sites})
        self._borrow(sites, source, whole.activations)
        return whole.outputs

    def _borrow(self, sites: Sequence[Site], source: int, activations: dict[Key, Tensor]) -> None:
        length = self.replay.chunk.length
        for site in sites:
            at, theirs = places(self._base, site), places(self._sources[source], site)
            require(
                at.shape == theirs.shape,
                f"{site} has {at.shape[1]} positions in the base and {theirs.shape[1]} in the "
                "source. Name positions that both have, or make the prompts equally long.",
            )
            pinned = self.replay.pinned(site, at.where((theirs >= 0) & (at < length), -1))
            values = vectors(site, activations[site.key], theirs)
            self._found[id(site), source] = Lent(site, pinned, values)

    def lent(self, site: Site, source: int = 0) -> Lent:
        """What a source gives to the site."""
        self.prepare([site], source)
        return self._found[id(site), source]

    def source_vectors(self, site: Site) -> Float[Tensor, "rows width"]:
        """The first source's activations at the site."""
        return self.lent(site).values[places(self._sources[0], site) >= 0]

    def base_vectors(self, sites: Sequence[Site]) -> list[Float[Tensor, "rows width"]]:
        """The base's activations at each site."""
        activations = observe(self.adapter, self._base, [site.key for site in sites])
        found = [(site, places(self._base, site)) for site in sites]
        return [vectors(site, activations[site.key], at)[at >= 0] for site, at in found]

    def linearised(
        self, sites: Sequence[Site], numbers: Callable[[Tensor], Float[Tensor, "batch number"]]
    ) -> list[tuple[Float[Tensor, "number batch k width"], Float[Tensor, "batch k width"]]]:
        """At each site, the gradients of `numbers(outputs)`, and the source less the base."""
        self.prepare(sites)
        lent, seen = [self.lent(site) for site in sites], dict[int, Tensor]()

        def keep(index: int, activation: Tensor, _: Batch) -> Tensor:
            seen[index] = activation.detach()
            return activation

        readers = [Intervention(each.pinned, partial(keep, i)) for i, each in enumerate(lent)]
        gradients = self.replay.gradients(
            lambda outputs: numbers(outputs).sum(0).unbind(), [x.pinned for x in lent], readers
        )
        return [
            (
                torch.stack([own[i] for own in gradients]).float().view(-1, *each.values.shape),
                each.values - seen[i].reshape(each.values.shape),
            )
            for i, each in enumerate(lent)
        ]

    def cell(self, swaps: Sequence[Swap]) -> list[Intervention]:
        """The swaps as interventions for `replay`."""
        for number in {swap.source for swap in swaps}:
            self.prepare([swap.site for swap in swaps if swap.source == number], number)
        found = [(self.lent(swap.site, swap.source), swap.bases) for swap in swaps]
        return [swapping(lent.pinned, lent.values, bases) for lent, bases in found]

    def room(self, swaps: Sequence[Swap]) -> int:
        """How many copies fit in one pass under these swaps."""
        return self.replay.room(self.replay.start(site for site, _ in self.cell(swaps)))

    def run(self, swaps: Sequence[Swap], grad: bool = False) -> Float[Tensor, "copy batch ..."]:
        """The outputs of each copy. Swaps at one site are made in the order given."""
        copies = max(1 if swap.bases is None else len(swap.bases) for swap in swaps)
        outputs = self.replay.rerun(self.cell(swaps), copies=copies, grad=grad)
        return outputs.unflatten(0, (copies, -1))


class Minibatches:
    """Some rows of the pairs, cut into minibatches that are kept while they fit in memory."""

    def __init__(
        self,
        adapter: Adapter,
        base: Batch,
        sources: Sequence[Batch],
        rows: Int[Tensor, " rows"],
        size: int,
        keep: bool = True,
    ) -> None:
        # Prompts whose named positions are alike go together, since a pass starts at the earliest.
        marks = [base.read_at, *(at for at in base.positions.values() if at.ndim == 1)]
        total = torch.stack([at.reshape(len(base), -1).amax(1) for at in marks]).sum(0)
        order = total.cpu()[rows].argsort(stable=True)
        parts = rows[order].tensor_split(-(-len(rows) // size))
        mixed = torch.randperm(len(parts), generator=seeded("minibatches")).tolist()
        self._parts = [parts[index] for index in mixed]
        self.rows = torch.cat(self._parts)
        self._make = partial(Minibatch, adapter, base, sources)
        self._kept: dict[int, Minibatch] = {}
        per_pair = 4 * (4 * adapter.n_layers * adapter.d_model * base.length + adapter.d_output)
        self._keeping = keep * len(self._parts) * CACHE_BYTES / (per_pair * len(base))

    def __len__(self) -> int:
        return len(self._parts)

    def __iter__(self) -> Iterator[Minibatch]:
        return (self[index] for index in range(len(self)))

    def prepare(self, sites: Sequence[Site]) -> None:
        """Read the source at these sites, in the minibatches that are kept."""
        for index in range(min(len(self), math.ceil(self._keeping))):
            self[index].prepare(sites)

    def __getitem__(self, index: int) -> Minibatch:
        found = self._kept.get(index) or self._make(self._parts[index])
        if index < self._keeping:
            self._kept[index] = found
        return found
