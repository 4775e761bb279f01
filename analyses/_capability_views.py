"""The words and figures of the capabilities study."""

import numpy as np
import pandas as pd

from cfinterp import capabilities, plots
from cfinterp.capabilities import Hierarchy, Stability
from cfinterp.capabilities.scaling import PARAMETERS, law
from cfinterp.plots.graphs import Edge, graph
from cfinterp.plots.tables import bars, fits


def draw_stability(
    report: plots.Report, fitted: Hierarchy, found: Stability, changes: pd.DataFrame
) -> None:
    """The order, with words that follow from how often it survives."""
    order, median = " → ".join(fitted.factors), float(np.median(found.shuffled))
    verdict = (
        "is stable"
        if found.survival >= 0.9
        else "is uncertain"
        if found.survival >= 0.5
        else "does not survive resampling"
    )
    if len(fitted.factors) == 1:
        report.warn(
            "With one factor there is no order and no graph, so MIC is 0 whatever the data."
        )
    commonest = found.places.sort_values("share").groupby("place").last()
    places = "; ".join(
        f"place {place} is {row['benchmark']} in {row['share']:.0%}"
        for place, row in commonest.iterrows()
    )
    evidence = (
        "lower than chance explains" if found.p_value <= 0.05 else "no evidence of a hierarchy"
    )
    report.findings[:0] = [
        f"The best order, root first, is {order}, with MIC {fitted.mic:.4f} ({fitted.method} search)"
        + ("." if np.isnan(fitted.runner_up) else f"; the runner-up has {fitted.runner_up:.4f}."),
        f"That order {verdict}: it comes out in {found.survival:.0%} of {len(found.shuffled)} bootstrap "
        f"resamples ({found.method} search). Most often, {places}.",
        f"With the base labels shuffled the median MIC is {median:.4f}, so the fitted MIC is {evidence} "
        f"(p = {found.p_value:.3f}).",
    ]
    if len(changes):
        report.findings.insert(
            3,
            f"The order is the same after {changes['same_order'].sum()} of {len(changes)} "
            "changes of one base.",
        )
    if gaussian := fitted.gaussian_bases:
        report.warn(
            f"The sources of {', '.join(gaussian)} look Gaussian, so their order is not identified."
        )
    if fitted.unconverged:
        report.warn(f"ICA did not converge for {', '.join(fitted.unconverged)}.")
    report.results |= {"survival": found.survival, "runner_up": fitted.runner_up, "gap": found.gap}
    report.results |= {
        "shuffled_median_mic": median,
        "shuffled_p": found.p_value,
        "gaussian_bases": gaussian,
    }
    report.tables |= {"orders": found.orders, "sensitivity": changes}
    report.section(
        "Does the order hold up?",
        "How often each order of factor names comes out when every base's rows are resampled. The "
        "fitted order is orange. Below: refits with one base dropped or added.",
        bars(found.orders.head(10), "share", "order", marked=order),
    )
    if len(changes):
        report.show(changes)


def draw_graphs(report: plots.Report, fitted: Hierarchy, edges: pd.DataFrame) -> None:
    """Each base's graph, and how the factors relate to the benchmarks."""
    names = [f"{i}. {name}" for i, name in enumerate(fitted.factors, start=1)]
    by_label, figures = dict(zip(fitted.labels, names, strict=True)), []
    nodes = {name: (float(i), 0.9 * (i % 2) + 0.25 * (i // 3)) for i, name in enumerate(names)}
    for base, rows in edges.groupby("base", sort=False):
        arrows = [
            Edge(
                by_label[r["source"]],
                by_label[r["target"]],
                r["weight"],
                f"{r['weight']:.2f} [{r['low']:.2f}, {r['high']:.2f}]",
            )
            for r in rows.to_dict("records")
        ]
        figures.append(
            graph(nodes, arrows, title=f"{base}: inexactness {fitted.inexactness[str(base)]:.4f}")
        )
    report.section(
        "The graph of each base",
        "An edge is the change in its target for one point of its source. Its interval takes the fitted "
        "order as given, so it means little where that order is not stable.",
        *figures,
    )
    if "true" in edges:
        report.show(edges)
    unmixing = pd.DataFrame(
        fitted.unmixing, pd.Index(names, name="factor"), fitted.groups.benchmarks
    )
    weights = unmixing.reset_index().melt("factor", var_name="benchmark", value_name="weight")
    moves = pd.concat({name: fitted.intervene(i) for i, name in enumerate(names)}, names=["factor"])
    moves = moves.reset_index().melt(["factor", "base"], var_name="benchmark", value_name="change")
    report.tables |= {
        "edges": edges,
        "unmixing": weights,
        "interventions": moves,
        "factor_scores": fitted.scores.reset_index(),
    }
    report.section(
        "Factors and benchmarks",
        "Each factor as a weighted sum of benchmarks, then the predicted change in each benchmark when "
        "one factor is raised by a point. R² is that of a factor on its own benchmark "
        "and the earlier factors. A factor mixes benchmarks, so raising one while the earlier ones "
        "stay fixed can lower a benchmark.",
        plots.heatmap(weights, "weight", x="benchmark", y="factor"),
        plots.heatmap(moves, "change", x="benchmark", y="base", panel="factor"),
    )
    report.show(pd.DataFrame({"factor": names, "R²": fitted.r2}), printed=True)


def draw_subspaces(report: plots.Report, fitted: Hierarchy) -> None:
    """Whether the bases vary along the same directions."""
    table = report.tables["subspaces"] = capabilities.subspace_distances(fitted)
    report.section(
        "Do the bases share a subspace?",
        f"1 minus the mean cosine between two bases' top {len(fitted.factors)} principal directions, which "
        f"hold {table['explained'].min():.0%} to {table['explained'].max():.0%} of their variance.",
        plots.heatmap(table, "distance", x="other", y="base"),
    )


def draw_scaling(report: plots.Report, models: pd.DataFrame, benchmarks: list[str]) -> None:
    """Each benchmark against pretraining compute."""
    laws = report.tables["scaling"] = capabilities.scaling_laws(models, benchmarks)
    across, parts = np.linspace(models["compute"].min(), models["compute"].max(), 60), []
    for row in laws.to_dict("records"):
        title = f"{row['benchmark']}: R² {row['r2']:.2f}" + (
            "" if row["identified"] else ", not identified"
        )
        for tuned, own in models.groupby("tuned"):
            curve = law(across, tuned, np.nan_to_num([row[name] for name in PARAMETERS]))
            for is_fit, x, y in (
                (False, own["compute"], own[row["benchmark"]]),
                (True, across, curve),
            ):
                kind = "fine-tuned" if tuned else "pretrained"
                parts.append(
                    pd.DataFrame(
                        {"compute": x, "score": y, "fit": is_fit, "kind": kind, "panel": title}
                    )
                )
    if len(loose := laws.loc[~laws["identified"], "benchmark"]):
        report.warn(
            f"The scaling law is not identified for {', '.join(loose)}; do not quote its parameters."
        )
    report.section(
        "Scaling laws",
        f"L / (1 + exp(-k (x - x0))) + b + c T on {len(models)} official models, where x is log10(6 × "
        "billions of parameters × trillions of tokens) and T is 1 if fine-tuned. The interval of c is "
        "from the fit's standard error.",
        fits(pd.concat(parts), "compute", "score", line="kind", panel="panel"),
    )
    report.show(laws)
