"""How much of a behaviour a circuit keeps, by exact patching, and the search for a small circuit."""

import math
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from cfinterp import stats
from cfinterp.arguments import count
from cfinterp.devices import full_precision, seeded
from cfinterp.errors import require
from cfinterp.hooks.core.paired import PatchResults
from cfinterp.hooks.core.sweeps import progress
from cfinterp.hooks.edges.graph import PairedGraph, Parts
from cfinterp.hooks.edges.patching import corrupt_chunks, patch_edges
from cfinterp.metrics import Metric
from cfinterp.models import Model
from cfinterp.models.seam.lens import Lens
from cfinterp.stats import UNDEFINED, Estimate
from cfinterp.tasks import Pairs

SHARES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)
"""The sizes of circuit on the curve, as in the MIB benchmark (Mueller et al. 2025)."""


@dataclass(frozen=True, eq=False, repr=False)
class Faithfulness:
    """What `faithfulness` found. Intervals are 95%, over prompts.

    Attributes:
        score: The faithfulness, (value - empty) / (full - empty).
        value: The mean metric with only the circuit.
        full: The mean metric of the whole model, on the clean prompts.
        empty: The mean metric with no edges, which is that on the corrupt prompts.
        random: The mean faithfulness of random circuits with as many edges or nodes as were given.
        edges: The circuit's edges that lie on a path from the embedding to the output.
        metric: The metric's name.
        curve: One row for each ranking ("signed", "absolute" or "random") and size: ranking, share,
            size, edges (after pruning), faithfulness, low, high. None unless every edge or node
            was given with its score.
        cpr: The circuit performance ratio: the area under the signed curve. Higher is better.
        cmd: The circuit-model distance: the area between the absolute curve and 1. Lower is better.
        random_cpr: The area under the random curve.
        random_cmd: The area between the random curve and 1.
    """

    score: Estimate
    value: Estimate
    full: Estimate
    empty: Estimate
    random: Estimate
    edges: pd.DataFrame
    metric: str
    curve: pd.DataFrame | None = None
    cpr: Estimate = UNDEFINED
    cmd: Estimate = UNDEFINED
    random_cpr: Estimate = UNDEFINED
    random_cmd: Estimate = UNDEFINED

    def __repr__(self) -> str:
        ends = f"{self.full.value:.3g} in full and {self.empty.value:.3g} with no edges"
        if self.curve is not None:
            return (
                f"CPR {self.cpr} (random: {self.random_cpr.value:.3g}), CMD {self.cmd} (random: "
                f"{self.random_cmd.value:.3g}); {self.metric} is {ends}"
            )
        return (
            f"Faithfulness {self.score} with {len(self.edges):,} edges (random: "
            f"{self.random.value:z.3g}); {self.metric} is {self.value.value:.3g}, against {ends}"
        )


@full_precision()
def faithfulness(
    model: Model | Lens,
    pairs: Pairs,
    circuit: Parts,
    metric: Metric | None = None,
    *,
    random: int = 3,
    max_bytes: int | None = None,
    seed: int = 0,
) -> Faithfulness:
    """Run the model with only a circuit, and measure how much of the behaviour is left.

    The clean prompts run, and every edge outside the circuit carries its value from the corrupt
    prompt. Nothing is approximated. Given the whole table from `attribute`, it also measures the
    best 0.1%, 0.2%, 0.5%, ... 100% of the rows, for the curve and its areas.

    Args:
        model: `run.model`, or a TransformerLens model whose residual stream is a plain sum.
        pairs: Clean (base) and corrupt (source) prompts. Use others than those that chose the circuit.
        circuit: Rows of a table from `attribute`, or edges like `("a0.1", "a1.0", "k")` and
            `("m1", "output")`, or nodes like `"a0.1"` and `"m1"`. Nodes stand for all the edges
            between them, the embedding and the output.
        metric: As in `attribute`, but it needs no gradient.
        random: The number of random circuits of each size. With 0 they are left out.
        max_bytes: As in `attribute`.
        seed: Seeds the random circuits and the intervals.

    Returns:
        A `Faithfulness`. Its `score` is 1 if the circuit does as well as the model, and 0 if it does
        no better than no edges at all.

    Example:
        >>> import cfinterp
        >>> from cfinterp import hooks
        >>> run = cfinterp.load("regression")
        >>> edges = hooks.attribute(run.model, run.task.pairs(32, "index", n=8))
        >>> fresh = run.task.pairs(32, "index", seed=1, n=8)
        >>> found = hooks.faithfulness(run.model, fresh, edges.head(100))
        >>> found.score.value > 0.8 > found.random.value
        True
    """
    random = count("random", random, 0, 1000)
    paired = PairedGraph(model, pairs, metric, max_bytes)
    graph = paired.graph
    given = graph.locate(circuit)
    pool = graph.ends if given.ndim == 2 else torch.arange(1, len(graph.writers))
    if given.ndim == 1:  # the embedding and the output belong to every circuit
        chosen = (given > 0) & (given < len(graph.writers))
    else:
        chosen = torch.ones(len(given), dtype=torch.bool)
    parts = given[chosen]
    size = len(parts.unique(dim=0)) if len(parts) else 0
    orders = [
        pool[torch.randperm(len(pool), generator=seeded("circuits", seed, draw))]
        for draw in range(random)
    ]
    sets = [parts, *(order[:size] for order in orders)]
    sizes = [int(share * len(pool)) for share in SHARES]
    if with_curve := size == len(parts) == len(pool) and "score" in getattr(circuit, "columns", ()):
        scores = torch.tensor(circuit["score"].tolist(), dtype=torch.float64)[chosen]  # type: ignore[index]
        signs = scores * _helpful_sign(paired, circuit)
        ranked = [parts[by.argsort(descending=True, stable=True)] for by in (signs, scores.abs())]
        sets += [order[:kept] for order in (*ranked, *orders) for kept in sizes]
    circuits = list(map(graph.mask, sets))
    with progress("Evaluating circuits", len(paired.contrast)) as advance:
        found = patch_edges(paired, corrupt_chunks(paired), circuits, advance)

    gains, gap = found.values - found.base[:, None], found.source - found.base
    own = PatchResults(found.values[:, :1], found.base, found.source).effects(seed)[:, 0]
    means = stats.mean_interval(
        torch.stack([found.values[:, 0], found.source, found.base], 1), seed
    )
    value, full, empty = map(stats.estimate, means.T)
    chance = stats.estimate(stats.ratio_interval(gains[:, 1 : 1 + random].mean(1), gap, seed))
    more = {}
    if with_curve:
        counts = torch.tensor([int(each.sum()) for each in circuits[1 + random :]])
        shape = (2 + random, len(SHARES))
        more = _curve(
            gains[:, 1 + random :].unflatten(1, shape), gap, sizes, counts.view(shape), seed
        )
    edges, name = graph.table(circuits[0].nonzero()), paired.contrast.columns["metric"]
    return Faithfulness(stats.estimate(own), value, full, empty, chance, edges, name, **more)


def _helpful_sign(paired: PairedGraph, table: Any) -> int:
    """The sign of a helpful edge's score in a table, which another metric may have scored."""
    if "better" in table:
        return -1 if (table["better"] == "lower").all() else 1
    same = "metric" in table and (table["metric"] == paired.contrast.columns["metric"]).all()
    # All that differs between the prompts leaves the embedding, so its scores sum to the gap.
    leaving = table["source" if "source" in table else "node"] == "embed"
    if not same and leaving.any():
        return -1 if table.loc[leaving, "score"].sum() < 0 else 1
    gaps = [chunk.ends.diff().sum() for chunk in paired.contrast.chunks(())]
    return -1 if sum(gaps) < 0 else 1


def _curve(
    gains: Float[Tensor, "batch order size"],
    gap: Float[Tensor, " batch"],
    sizes: list[int],
    counts: Int[Tensor, "order size"],
    seed: int,
) -> dict[str, pd.DataFrame | Estimate]:
    """The curve and its areas. The orders are signed, absolute, and then the random ones."""
    shares, gap = torch.tensor(SHARES, dtype=torch.float64), gap.cpu().double()
    gains = gains.cpu().double()
    lines = {"signed": (gains[:, 0], counts[0]), "absolute": (gains[:, 1], counts[1])}
    if len(counts) > 2:
        lines["random"] = gains[:, 2:].mean(1), counts[2:].float().mean(0).round().long()

    def area_under(line: Tensor) -> Estimate:
        return stats.estimate(stats.ratio_interval(torch.trapezoid(line, shares), gap, seed))

    def distance(line: Tensor) -> Estimate:
        """Noise can only raise |1 - f| near f = 1, so the ends come from each point's own interval."""
        value, low, high = stats.ratio_interval(line, gap, seed) - 1
        nearest, furthest = low.clamp_min(0) - high.clamp_max(0), low.abs().maximum(high.abs())
        return stats.estimate(
            torch.trapezoid(torch.stack([value.abs(), nearest, furthest]), shares)
        )

    tables = []
    for ranking, (line, edges) in lines.items():
        value, low, high = stats.ratio_interval(line, gap, seed).numpy()
        table = pd.DataFrame({"ranking": ranking, "share": SHARES, "size": sizes})
        tables.append(table.assign(edges=edges.numpy(), faithfulness=value, low=low, high=high))
    areas = {"cpr": area_under(lines["signed"][0]), "cmd": distance(lines["absolute"][0])}
    if "random" in lines:
        line = lines["random"][0]
        areas |= {"random_cpr": area_under(line), "random_cmd": distance(line)}
    return {"curve": pd.concat(tables, ignore_index=True), **areas}


@full_precision()
def find_edges(
    model: Model | Lens,
    pairs: Pairs,
    edges: pd.DataFrame,
    keep: float = 0.9,
    metric: Metric | None = None,
    *,
    trim: bool = False,
    max_bytes: int | None = None,
    seed: int = 0,
) -> pd.DataFrame:
    """Find a small circuit whose faithfulness reaches `keep`.

    It takes the edges of largest absolute score, doubles their number until they are enough, and
    then bisects. A circuit is enough if the lower end of its 95% interval reaches `keep`, and it
    overshoots 1 by no more than 1 - `keep`. Measure the result on fresh pairs all the same. The
    corrupt activations of all the pairs stay in memory.

    Args:
        model: `run.model`, or a TransformerLens model whose residual stream is a plain sum.
        pairs: Clean (base) and corrupt (source) prompts.
        edges: The table from `attribute`.
        keep: The faithfulness to reach.
        metric: As in `faithfulness`.
        trim: Then try each edge, weakest first, and drop it if the rest are enough, until none can
            go. It costs a few passes for each edge, which suits small models. It exploits a
            metric that ignores part of the output, so on real values use `metrics.mse`.
        max_bytes: As in `attribute`.
        seed: Seeds the intervals.

    Returns:
        The rows of `edges` in the circuit. Each lies on a path from the embedding to the output.

    Example:
        >>> import cfinterp
        >>> from cfinterp import hooks
        >>> run = cfinterp.load("repeat")
        >>> pairs = run.task.pairs(16)
        >>> circuit = hooks.find_edges(run.model, pairs, hooks.attribute(run.model, pairs))
        >>> "output" in circuit["target"].tolist()
        True
    """
    require(0 < keep < 1, f"keep is a share between 0 and 1, not {keep}.")
    require(
        {"source", "score"} <= set(getattr(edges, "columns", ())),
        "Give edges as the table from `hooks.attribute`, by edge.",
    )
    paired = PairedGraph(model, pairs, metric, max_bytes)
    edges = edges.sort_values("score", key=abs, ascending=False, kind="stable", ignore_index=True)
    graph, ends = paired.graph, paired.graph.locate(edges)
    chunks = list(corrupt_chunks(paired))
    patch_edges(paired, chunks, [graph.possible]).effects(seed)  # refuses prompts without a gap

    def enough(rows: Int[Tensor, " row"]) -> bool:
        found = patch_edges(paired, chunks, [graph.mask(ends[rows])])
        gains, gap = found.values[:, 0] - found.base, found.source - found.base
        value, low, _ = stats.ratio_interval(gains, gap, seed).tolist()
        return (value if math.isnan(low) else low) >= keep and value <= 2 - keep

    def pruned(rows: Int[Tensor, " row"]) -> Int[Tensor, " row_left"]:
        return rows[graph.mask(ends[rows])[ends[rows, 0], ends[rows, 1]]]

    few, many = 0, 1
    while not enough(torch.arange(min(many, len(ends)))):
        require(
            many < len(ends), f"No circuit of these edges reaches {keep}. Give the whole table."
        )
        few, many = many, 2 * many
    many = min(many, len(ends))
    while many - few > max(1, many // 50):
        middle = (few + many) // 2
        few, many = (few, middle) if enough(torch.arange(middle)) else (middle, many)
    rows, before = pruned(torch.arange(many)), None
    while trim and len(rows) != before:
        with progress("Trimming edges", before := len(rows)) as advance:
            for row in rows.flip(0):
                if row in rows and enough(rows[rows != row]):
                    rows = pruned(rows[rows != row])
                advance(1)
    return edges.iloc[rows.tolist()].reset_index(drop=True)
