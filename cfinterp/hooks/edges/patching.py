"""Running a model with only some of its edges, exactly.

Each reader gets the stream of the corrupt run, plus the change in every writer that it is joined to.
The model's own stream is overwritten at each block, and serves only to feed the MLP.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from cfinterp.hooks.core.interventions import Intervention
from cfinterp.hooks.core.paired import PairedChunk, PatchResults
from cfinterp.hooks.core.sites import Key, Site
from cfinterp.hooks.core.sweeps import Advance
from cfinterp.hooks.edges.graph import PairedGraph
from cfinterp.hooks.edges.wiring import INPUTS
from cfinterp.models.adapter import precise
from cfinterp.tasks import Batch

Circuit = Bool[Tensor, "writer reader"]


def corrupt_chunks(paired: PairedGraph) -> Iterator[PairedChunk]:
    """Each chunk, with what `patch_edges` needs of it."""
    return paired.chunks((), {name for name, _ in paired.wiring.keys})


def patch_edges(
    paired: PairedGraph,
    chunks: Iterable[PairedChunk],
    circuits: Sequence[Circuit],
    advance: Advance = lambda _: None,
) -> PatchResults:
    """Each prompt's metric under each pruned circuit. Equal circuits run once."""
    names = [circuit.numpy().tobytes() for circuit in circuits]
    distinct = dict(zip(names, circuits, strict=True))
    values, ends = [], []
    for chunk in chunks:
        found = {}
        for name, circuit in distinct.items():
            if not circuit.any() or circuit.equal(paired.graph.possible):
                found[name] = chunk.ends[:, int(circuit.any())]
            else:
                found[name] = _Pass(paired, chunk, circuit).measure()
            advance(len(chunk.ends) / len(distinct))
        values.append(torch.stack([found[name] for name in names], 1))
        ends.append(chunk.ends)
    return PatchResults(torch.cat(values).detach(), *torch.cat(ends).detach().T)


class _Pass:
    """One chunk under one circuit."""

    def __init__(self, paired: PairedGraph, chunk: PairedChunk, circuit: Circuit) -> None:
        self.wiring, self.graph, self.chunk = paired.wiring, paired.graph, chunk
        self.first = paired.first_change(chunk)
        self.corrupt = {key: x[:, self.first :] for key, x in chunk.base.activations.items()}
        self.writing, self.reading = circuit.any(1).tolist(), circuit.any(0).tolist()
        start = ("resid_pre", 0)
        embedding = precise(chunk.source[start][:, self.first :]) - precise(self.corrupt[start])
        self.joined = circuit[circuit.any(1)].T.to(embedding)
        self.changes = embedding.new_empty(sum(self.writing), *embedding.shape)
        """Each live writer's output, less its corrupt one. The first `written` are known."""
        self.written = 0
        self._write(embedding[None])

    def measure(self) -> Float[Tensor, " batch"]:
        with self.wiring.editing_heads(self._at_heads) as cell:
            others = [key for key in self.wiring.keys if key[0] not in (*INPUTS, "z")]
            cell += [Intervention(Site(*key), partial(self._at_stream, key)) for key in others]
            return self.chunk.metric(self.chunk.base.rerun(cell, self.first))

    def _at_stream(self, key: Key, x: Tensor, _: Batch) -> Tensor:
        (name, layer), corrupt = key, self.corrupt[key]
        if name == "mlp_out":
            if self.writing[self.graph.first[key]]:
                self._write((precise(x) - precise(corrupt))[None])
            return x
        if name == "resid_post":
            reader = len(self.reading) - 1 if layer == self.wiring.layers[-1] else None
        else:
            feeds_mlp = self.wiring.parallel == (name == "resid_pre")
            reader = self.graph.first.get(("mlp", layer)) if feeds_mlp else None
        if reader is None or not self.reading[reader]:
            return corrupt
        return self._input([reader], corrupt)[0].to(x.dtype)

    def _at_heads(self, key: Key, x: Tensor) -> Tensor:
        (name, layer), start = key, self.graph.first[key]
        live = self.writing if name == "z" else self.reading
        heads = [head for head in range(x.shape[2]) if live[start + head]]
        if name == "z":
            if heads:
                z = precise(x[:, :, heads]) - precise(self.corrupt[key][:, :, heads])
                self._write(torch.einsum("bphe,hed->hbpd", z, self.wiring.writes(layer)[heads]))
            return x
        x = self.wiring.ungrouped(self.corrupt[key], 2).clone(memory_format=torch.contiguous_format)
        if heads:
            inputs = self._input([start + h for h in heads], self.corrupt["resid_pre", layer])
            standard = self.wiring.norms[layer].standardise(inputs)
            projected = torch.einsum("hbpd,hde->bphe", standard, self.wiring.reads(key, heads))
            x[:, :, heads] = (projected + self.wiring.biases[key][heads]).to(x.dtype)
        return x

    def _input(
        self, readers: list[int], corrupt: Float[Tensor, "batch pos d_model"]
    ) -> Float[Tensor, "reader batch pos d_model"]:
        joined, known = self.joined[readers, : self.written], self.changes[: self.written]
        return torch.tensordot(joined, known, 1).add_(corrupt)

    def _write(self, changes: Float[Tensor, "writer batch pos d_model"]) -> None:
        self.changes[self.written : self.written + len(changes)] = changes
        self.written += len(changes)
