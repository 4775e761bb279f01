"""Scoring every edge at once: EAP (Syed et al. 2023) and EAP-IG (Hanna et al. 2024).

An edge's score is its writer's output on the clean prompt, less that on the corrupt one, times the
metric's gradient at its reader's input.
"""

from collections import defaultdict
from functools import partial
from typing import Literal

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from scipy import special
from torch import Tensor

from cfinterp import metrics
from cfinterp.arguments import count
from cfinterp.devices import full_precision
from cfinterp.errors import require, require_choice
from cfinterp.hooks.core.interventions import Intervention
from cfinterp.hooks.core.paired import PairedChunk
from cfinterp.hooks.core.sites import Key, Site
from cfinterp.hooks.core.sweeps import progress
from cfinterp.hooks.edges.graph import PairedGraph
from cfinterp.hooks.edges.wiring import INPUTS
from cfinterp.metrics import require_slope
from cfinterp.models import Model
from cfinterp.models.adapter import precise
from cfinterp.models.seam.lens import Lens
from cfinterp.tasks import Pairs


@full_precision()
def attribute(
    model: Model | Lens,
    pairs: Pairs,
    metric: metrics.Metric | None = None,
    *,
    method: Literal["eap-ig", "eap"] = "eap-ig",
    steps: int = 5,
    by: Literal["edge", "node"] = "edge",
    max_bytes: int | None = None,
) -> pd.DataFrame:
    """Estimate from gradients how much each edge of the model adds to a metric.

    A score approximates the metric with the edge's clean input, minus the metric with its corrupt
    one. It is a ranking and no measurement: test the best edges with `faithfulness`, on other
    prompts. Memory does not grow with the number of prompts.

    Args:
        model: `run.model`, or a TransformerLens model whose residual stream is a plain sum.
        pairs: Clean (base) and corrupt (source) prompts, from `text_pairs` or `run.task.pairs`.
        metric: A differentiable `metric(outputs, batch)`. The default is the logit difference where
            there are wrong answers. Otherwise it is the output projected onto the difference
            between the clean and corrupt outputs. Helpful edges lower a loss, so for a loss their
            scores are negative.
        method: `"eap"` takes the gradient on the clean prompt. `"eap-ig"` averages it along the line
            from the corrupt embeddings to the clean ones, which sees past a saturated softmax.
        steps: The number of points on that line, for `"eap-ig"`. The first is the corrupt prompt.
        by: `"node"` sums the scores of the edges that leave each node.
        max_bytes: About how much memory a chunk of prompts may take; 1 GiB on a CPU by default.

    Returns:
        One row per edge, with the largest absolute score first: source, target, input, score, low,
        high, metric, better. `better` is "higher" if the metric is higher on the clean prompts, and
        "lower" for a loss. Nodes are named embed, a9.6 (layer 9, head 6), m3 and output. `input` is q, k
        or v for a head, and otherwise empty. By node, one column `node` replaces the first three.
        Intervals are 95%, over prompts, and allow for skew.

    Example:
        >>> import cfinterp
        >>> from cfinterp import hooks
        >>> run = cfinterp.load("regression")
        >>> edges = hooks.attribute(run.model, run.task.pairs(32, "index", n=8))
        >>> len(edges), "a1.0" in edges.head(5)["target"].tolist()
        (479, True)
    """
    require_choice("method", method, ("eap-ig", "eap"))
    require_choice("value of by", by, ("edge", "node"))
    steps = count("steps", steps, 1, 1000)
    points = [1.0] if method == "eap" else [step / steps for step in range(steps)]
    paired = PairedGraph(model, pairs, metric, max_bytes, len(points))
    graph, size = paired.graph, len(paired.contrast)
    gap = 0.0
    sums = torch.zeros(3, len(graph.ends if by == "edge" else graph.writers), dtype=torch.float64)
    with progress("Attributing", size) as advance:
        for chunk in paired.chunks(("z", "mlp_out"), ("z", "mlp_out")):
            if method == "eap":
                require_slope(
                    chunk.metric, chunk.source_outputs, chunk.base.outputs, 'Use method="eap-ig".'
                )
            gap += chunk.ends.diff().sum().item()
            scores = _edge_scores(paired, chunk, points).cpu().double()
            scores = scores[:, graph.possible] if by == "edge" else scores.sum(2)
            sums += torch.stack([(scores**power).sum(0) for power in (1, 2, 3)])
            advance(len(scores))
    require(
        sums.isfinite().all(),
        "The metric's gradient is NaN or infinite. Check the metric, or load the model in float32.",
    )
    score, low, high = _intervals(sums.numpy() / size, size)
    names = graph.table(graph.ends) if by == "edge" else pd.DataFrame({"node": graph.writers})
    table = names.assign(score=score, low=low, high=high, metric=paired.contrast.columns["metric"])
    table["better"] = "lower" if gap < 0 else "higher"
    return table.sort_values("score", key=abs, ascending=False, kind="stable", ignore_index=True)


def _intervals(moments: Float[np.ndarray, "3 edge"], size: int) -> Float[np.ndarray, "3 edge"]:
    """Each mean and its interval, from the means of the scores, of their squares and of their cubes.

    A bootstrap would need every prompt's scores. Hall's (1992) correction of Student's t for skew
    needs only these sums. Each end is the further of the corrected one and the plain one.
    """
    mean, square, cube = moments
    if size < 2:
        return np.stack([mean, mean * np.nan, mean * np.nan])
    spread = np.sqrt((square - mean**2).clip(0))
    varies = spread > 1e-4 * abs(mean)
    skew = (cube - 3 * mean * square + 2 * mean**3) / np.where(varies, spread**3, np.inf)
    plain = np.array([[1], [-1]]) * special.stdtrit(size - 1, 0.975) / np.sqrt(size - 1)
    shifted = plain - skew / (6 * size)
    root = np.cbrt(1 + skew * shifted)
    corrected = 3 * shifted / (root**2 + root + 1)  # 3 (root - 1) / skew, also where skew is 0
    reach = np.where(abs(corrected) > abs(plain), corrected, plain)
    return np.vstack([mean, mean - spread * reach])


def _edge_scores(
    paired: PairedGraph, chunk: PairedChunk, points: list[float]
) -> Float[Tensor, "batch writer reader"]:
    """Each prompt's scores, from one product of writers and readers for each layer."""
    wiring, graph = paired.wiring, paired.graph
    first = paired.first_change(chunk) if len(points) > 2 else 0  # a cache costs two passes
    real = chunk.base.chunk.real_tokens[:, first:]
    changes = {
        key: (precise(clean) - precise(chunk.base.activations[key]))[:, first:].flatten(2)
        for key, clean in chunk.source.items()
    }
    changes = {key: change.where(real[..., None], 0) for key, change in changes.items()}
    gradients = _Gradients(paired)
    for point in points:
        gradients.add(chunk, first, point)

    embedding = changes["resid_pre", 0]
    writers = embedding.new_empty(len(real), len(graph.writers), *embedding.shape[1:])
    scores = embedding.new_zeros(len(real), *graph.possible.shape)
    writers[:, 0] = embedding

    def score(start: int, readers: Float[Tensor, "batch reader pos d_model"]) -> None:
        upstream = graph.upstream[start]
        products = writers[:, :upstream].flatten(2) @ readers.flatten(2).mT
        scores[:, :upstream, start : start + readers.shape[1]] = products

    for layer in wiring.layers:
        start, weights = graph.first["z", layer], wiring.writes(layer)
        z = changes["z", layer].unflatten(2, weights.shape[:2])
        writers[:, start : start + len(weights)] = torch.einsum("bphe,hed->bhpd", z, weights)
        readers = gradients.at_heads(layer)
        score(graph.first["q", layer], readers)
        if wiring.has_mlps:
            mlp = gradients.totals["mlp", layer]
            if wiring.parallel:  # the heads read the same stream as the MLP
                mlp = mlp - readers.sum(1)
            writers[:, graph.first["mlp_out", layer]] = changes["mlp_out", layer]
            score(graph.first["mlp", layer], mlp[:, None])
    score(len(graph.readers) - 1, gradients.totals["output", 0][:, None])
    return scores / len(points)


class _Gradients:
    """The metric's gradient at each reader's input, summed over passes.

    A head's gradient g goes back through its projection W and the norm as (g Wᵀ - c x) / scale,
    where x is the standardised stream and c = g · (x W) / d_model. Summing g / scale first makes
    one product with W serve every pass.
    """

    def __init__(self, paired: PairedGraph) -> None:
        self.wiring = paired.wiring
        self.totals: dict[Key, Tensor] = {}
        self._streams: dict[int, list[Tensor]] = defaultdict(list)
        self._along: dict[Key, list[Tensor]] = defaultdict(list)

    def add(self, chunk: PairedChunk, first: int, point: float) -> None:
        """Add a pass from embeddings that lie this share of the way from corrupt to clean."""
        wiring = self.wiring
        seen, found = self._run(chunk, first, point)
        for layer, norm in enumerate(wiring.norms):
            stream = seen["resid_pre", layer]
            scale = norm.scale(stream)[..., None]
            self._streams[layer].append(norm.standardise(stream))
            for key in ((name, layer) for name in INPUTS):
                self._accumulate(key, gradient := found[key] / scale)
                along = (gradient * (seen[key] - wiring.biases[key])).sum(-1) / stream.shape[-1]
                self._along[key].append(along * (norm.eps is not None))
            if wiring.has_mlps:  # what enters the block's last branch, less what skips it
                entry = found["resid_pre" if wiring.parallel else "attn_out", layer]
                self._accumulate(("mlp", layer), entry - found["resid_post", layer])
        self._accumulate(("output", 0), found["resid_post", wiring.layers[-1]])

    def at_heads(self, layer: int) -> Float[Tensor, "batch reader pos d_model"]:
        """The gradient at the input of each head's q, then k, then v, ahead of the norm."""
        keys = [(name, layer) for name in INPUTS]
        totals = torch.cat([self.totals[key] for key in keys], 2)
        weights = torch.cat([self.wiring.reads(key) for key in keys])
        readers = torch.einsum("bphe,hde->bhpd", totals, weights).contiguous()
        along = torch.cat([torch.stack(self._along[key], 3) for key in keys], 2)
        return readers.sub_((along @ torch.stack(self._streams[layer], 2)).transpose(1, 2))

    def _accumulate(self, key: Key, gradient: Tensor) -> None:
        self.totals[key] = self.totals[key] + gradient if key in self.totals else gradient

    def _run(
        self, chunk: PairedChunk, first: int, point: float
    ) -> tuple[dict[Key, Tensor], dict[Key, Tensor]]:
        """The activations of one pass, and the metric's gradient at each."""
        start = ("resid_pre", 0)
        embedding = chunk.base.activations[start].lerp(chunk.source[start], point)[:, first:]
        seen: dict[Key, Tensor] = {}

        def keep(key: Key, x: Tensor, _: object = None) -> Tensor:
            if key[0] == "z":
                return x
            seen[key] = (embedding.requires_grad_() if key == start else x).view_as(x)
            return seen[key]

        streams = ("resid_pre", "attn_out", "resid_post")
        with torch.enable_grad(), self.wiring.editing_heads(keep) as cell:
            keys = [key for key in self.wiring.keys if key[0] in streams]
            cell += [Intervention(Site(*key), partial(keep, key)) for key in keys]
            total = chunk.metric(chunk.base.rerun(cell, first, grad=True)).sum()
            require(
                total.requires_grad,
                "Attribution needs a metric with a gradient, such as `metrics.logit_diff`. "
                "`hooks.faithfulness` takes any metric.",
            )
            found = torch.autograd.grad(total, list(seen.values()), allow_unused=True)
        cut = [key for key, gradient in zip(seen, found, strict=True) if gradient is None]
        require(
            not cut,
            f"No gradient reaches {cut[:1]}. Remove any hook that detaches an activation, and check "
            "that the metric uses the outputs.",
        )
        return (
            {key: precise(x.detach()) for key, x in seen.items()},
            dict(zip(seen, map(precise, found), strict=True)),
        )
