"""A transformer as a graph, in which an edge joins a writer of the residual stream to a later reader.

The writers are the embedding, the heads and the MLPs. The readers are each head's query, key and
value, the MLPs and the output. A circuit is a [writer, reader] mask, which stays on the CPU.
"""

from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import pandas as pd
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from cfinterp import metrics
from cfinterp.errors import InputError, require
from cfinterp.hooks.core.paired import Contrast, PairedChunk
from cfinterp.hooks.core.sites import Key, Site
from cfinterp.hooks.edges.wiring import INPUTS, Wiring
from cfinterp.models import Adapter, Model
from cfinterp.models.seam.lens import Lens
from cfinterp.tasks import Pairs

ENDS = ["source", "target", "input"]
CHUNK_BYTES = {"cpu": 2**30, "other": 2**32}
"""About what a chunk takes in all."""

Parts: TypeAlias = pd.DataFrame | Iterable[str] | Iterable[tuple[str, ...]]
"""Edges, as a table or (source, target, input) tuples, or nodes, as a table or names."""


class EdgeGraph:
    """The writers and readers of a model, each in the order in which they run.

    Attributes:
        writers: The writers' names.
        readers: Each reader's node and input.
        first: The index of the writer ("z", "mlp_out") or reader ("q", "k", "v", "mlp") at each key.
            For heads it is that of head 0.
        possible: The mask of all edges.
        ends: The writer and the reader of each edge.
    """

    def __init__(self, wiring: Wiring) -> None:
        self.writers = ["embed"]
        self.readers: list[tuple[str, str]] = []
        self.first: dict[Key, int] = {}
        upstream = []
        for layer in wiring.layers:
            heads = [f"a{layer}.{head}" for head in range(wiring.adapter.n_heads)]
            before = self.first["z", layer] = len(self.writers)
            self.writers += heads
            for name in INPUTS:
                self.first[name, layer] = len(self.readers)
                self.readers += [(head, name) for head in heads]
                upstream += [before] * len(heads)
            if wiring.has_mlps:
                self.first["mlp", layer] = len(self.readers)
                self.first["mlp_out", layer] = len(self.writers)
                upstream.append(before if wiring.parallel else len(self.writers))
                self.readers.append((f"m{layer}", ""))
                self.writers.append(f"m{layer}")
        self.readers.append(("output", ""))
        self.upstream = [*upstream, len(self.writers)]
        """How many writers come before each reader."""
        self.possible = torch.arange(len(self.writers))[:, None] < torch.tensor(self.upstream)
        self.ends = self.possible.nonzero()
        self._nodes = {name: index for index, name in enumerate([*self.writers, "output"])}
        self._owners = torch.tensor([self._nodes[node] for node, _ in self.readers])

    def table(self, ends: Int[Tensor, "edge 2"]) -> pd.DataFrame:
        """The names of these edges."""
        writers, readers = ends.T.numpy()
        table = pd.DataFrame(self.readers, columns=ENDS[1:]).iloc[readers].reset_index(drop=True)
        return table.assign(source=pd.Index(self.writers)[writers])[ENDS]

    def locate(self, parts: Parts) -> Int[Tensor, "edge 2"] | Int[Tensor, " node"]:
        """Each edge's writer and reader, or each node's index, in the order given."""
        listed: list[Any]
        if not isinstance(parts, pd.DataFrame):
            listed = [parts] if isinstance(parts, str) else list(parts)
        elif "node" in parts:
            listed = parts["node"].tolist()
        else:
            require(
                set(ENDS) <= set(parts),
                "A table of edges needs the columns source, target and input, and one of nodes the "
                "column node, as `hooks.attribute` gives them.",
            )
            listed = list(parts[ENDS].itertuples(index=False, name=None))
        if listed and all(isinstance(part, str) for part in listed):
            return torch.tensor([self._node(name) for name in listed])
        readers = {reader: index for index, reader in enumerate(self.readers)}
        return torch.tensor([self._edge(e, readers) for e in listed], dtype=torch.long).view(-1, 2)

    def mask(
        self, parts: Int[Tensor, "edge 2"] | Int[Tensor, " node"]
    ) -> Bool[Tensor, "writer reader"]:
        """The circuit of these edges, or of all edges between these nodes, once it is pruned."""
        if parts.ndim == 2:
            kept = torch.zeros_like(self.possible)
            kept[parts[:, 0], parts[:, 1]] = True
        else:
            inside = torch.zeros(len(self._nodes), dtype=torch.bool)
            inside[parts] = inside[0] = inside[-1] = True
            kept = self.possible & inside[:-1, None] & inside[self._owners]
        return self._pruned(kept)

    def _pruned(self, kept: Bool[Tensor, "writer reader"]) -> Bool[Tensor, "writer reader"]:
        """Without the edges on no path from the embedding to the output, which change nothing."""
        size = len(self._nodes)
        joined = torch.zeros(size, size)
        joined[:-1].index_add_(1, self._owners, kept.float())
        linked = joined.numpy() > 0
        fed, heard = linked[0].copy(), linked[:, -1].copy()
        fed[0] = heard[-1] = True
        for node in range(1, size):
            fed[node] = linked[fed, node].any()
            heard[-1 - node] = linked[-1 - node, heard].any()
        return kept & torch.from_numpy(fed)[:-1, None] & torch.from_numpy(heard)[self._owners]

    def _node(self, name: Any) -> int:
        require(
            name in self._nodes,
            f"This model has no node {name!r}. Its nodes run from embed and a0.0 (layer 0, head 0) "
            f"to {self.writers[-1]} and output.",
        )
        return self._nodes[name]

    def _edge(self, edge: Any, readers: dict[tuple[str, str], int]) -> tuple[int, int]:
        if not (isinstance(edge, tuple | list) and len(edge) in (2, 3)):
            raise InputError(
                'Give edges like ("a0.1", "a1.0", "k") and ("m1", "output"), or nodes like "a0.1" '
                f'and "m1", but not both. This is {edge!r}.'
            )
        source, target, name = (*edge, "")[:3]
        writer, _ = self._node(source), self._node(target)
        reader = readers.get((target, "" if pd.isna(name) else name))
        if reader is None or writer >= self.upstream[reader]:
            raise InputError(
                f"This model has no edge {tuple(edge)}. The source must run before the target, and "
                "the input is q, k or v for a head, and empty for an MLP or the output."
            )
        return writer, reader


class PairedGraph:
    """A model's graph, with pairs of prompts on which it runs a chunk at a time.

    The corrupt prompts are each chunk's base, so a default metric rises towards the clean ones.
    """

    def __init__(
        self,
        model: Model | Lens,
        pairs: Pairs,
        metric: metrics.Metric | None,
        max_bytes: int | None,
        steps: int = 0,
    ) -> None:
        require(
            isinstance(pairs, Pairs),
            "Give clean and corrupt prompts as Pairs, from `hooks.text_pairs` or `run.task.pairs`.",
        )
        adapter = Adapter(model)
        budget = max_bytes or CHUNK_BYTES.get(adapter.device.type, CHUNK_BYTES["other"])
        # Every layer is held at once, and each step of EAP-IG adds a twelfth of a layer's worth.
        one_layer = max(1, int(budget / adapter.n_layers / (7 + steps / 12)))
        self.contrast = Contrast(adapter, pairs, None, metric, "denoise", max_bytes=one_layer)
        self.wiring = Wiring(adapter, self.contrast.clean)
        self.graph = EdgeGraph(self.wiring)

    def chunks(self, clean: Iterable[str], corrupt: Iterable[str]) -> Iterator[PairedChunk]:
        """Each chunk, with both embeddings and with these sites of each prompt at every layer."""
        keys = (
            [("resid_pre", 0), *(key for key in self.wiring.keys if key[0] in names)]
            for names in (tuple(clean), tuple(corrupt))
        )
        for chunk in self.contrast.chunks(*keys):
            if chunk.base.hooked:
                _check_paths(chunk)
            yield chunk

    def first_change(self, chunk: PairedChunk) -> int:
        """The position from which passes can start, since the pairs are the same before it."""
        if self.wiring.group > 1:  # its repeats of attention cannot share a cache
            return 0
        key = ("resid_pre", 0)
        differs = (chunk.source[key] != chunk.base.activations[key]).any(-1).any(0)
        return chunk.base.first_position(int(differs.int().argmax()))


def _check_paths(chunk: PairedChunk) -> None:
    """Refuse a hook that adds a difference of its own, since every path starts at the embedding."""
    key = ("resid_pre", 0)
    found = chunk.metric(chunk.base.rerun([chunk.base.replacing(Site(*key), chunk.source[key])]))
    tolerance = 1e-3 * chunk.ends.diff().abs().max() + 1e-5 * chunk.ends.abs().max()
    require(
        ((found - chunk.ends[:, 1]).abs() <= tolerance).all(),
        "Edge circuits need pairs that differ only in their embeddings. Here a hook acts differently "
        "on a clean prompt and its corrupt one, as at a position that moves. Remove it, or use "
        "`hooks.patch`.",
    )
