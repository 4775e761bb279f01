"""The words and figures of the capabilities study."""

import numpy as np
import pandas as pd

from cfinterp import InputError, capabilities, plots
from cfinterp.capabilities import Hierarchy, Stability

TERMS = {
    "base": "A pretrained model, with all the models that were fine-tuned from it.",
    "factor": "A latent capability, measured as a weighted sum of benchmark scores. It takes the name "
    "and the units of the benchmark that it follows most closely.",
    "root": "The first factor of the order, which no other factor causes.",
    "ICA": "Independent component analysis, which splits one base's scores into sources: the "
    "independent noise behind each factor.",
    "inexactness": "The share of a base's independent sources that the hierarchy leaves mixed, from 0 "
    "(it fits exactly) to 1.",
    "MIC": "Maximum inexactness coefficient: the share of its independent sources that the hierarchy "
    "leaves mixed in the base that it fits worst. 0 is an exact fit.",
    "bootstrap resample": "A table made by drawing each base's models again, with replacement.",
}
COLUMNS = {
    "p": "The share of draws without a hierarchy that do as well as this table. At most 0.05 passes.",
    "change": "Whether the base was dropped from the fit or added to it.",
    "mic": "The MIC of that refit.",
    "same_order": "Whether it names the same factors in the same order.",
    "weight": "The rise in the target factor for one point of the source factor.",
    "low": "The lower end of the 95% interval; high is its upper end.",
    "true": "The weight that the synthetic data was made with.",
    "R²": "The share of the factor's variance that its own benchmark and the earlier factors explain.",
    "c": "The points that fine-tuned models gain at equal compute, between c_low and c_high at 95%.",
    "r2": "The share of the benchmark's variance that the law explains.",
    "identified": "Whether the data pin the curve down: its midpoint lies among them, and L and k "
    "exceed their standard errors.",
}


def introduce(report: plots.Report) -> None:
    """The question, and a picture of what HCA assumes."""
    parents = {"factor 2": ["factor 1"], "factor 3": ["factor 1", "factor 2"]}
    report.define(TERMS, columns=COLUMNS)
    report.introduce(
        "Models that do well on one benchmark tend to do well on others. Hierarchical component "
        "analysis (HCA; Jin et al. 2025) asks whether a few factors explain that, and whether earlier "
        "factors cause later ones, as in the picture. It assumes that the factors give the scores in "
        "the same way for every base, while the strengths of the arrows between factors differ by "
        "base. Those differences are what reveals the order. Some order always fits best, so this "
        "report first tests whether there is a hierarchy, and then whether its order holds up.",
        plots.causal_graph(parents | {"scores": ["factor 1", *parents]}, observed=["scores"]),
    )


def draw_evidence(report: plots.Report, fitted: Hierarchy, found: Stability) -> None:
    """The verdict on whether there is a hierarchy, and the three tests behind it."""
    assert found.evidence is not None
    unexplained, *chances = found.evidence
    tests = [
        ("Do the bases differ?", "shuffled base labels, and bases that differ only in scale"),
        (
            "Does a hierarchy explain more of their differences than it does of noise?",
            "shuffled base labels",
        ),
        (
            "Does it explain more than it does for unrelated bases?",
            "each base's sources, rotated at random",
        ),
    ]
    failures = (
        "the bases' graphs differ no more than sampling noise could make them",
        "it explains the differences between bases no better than it explains sampling noise",
        "it fits no better than it fits unrelated bases",
    )
    if len(fitted.factors) == 1:
        verdict = "With one factor there is no order and no graph, so MIC is 0 whatever the data."
        report.warn(verdict)
    elif found.supported:
        verdict = (
            f"The bases share a hierarchy (p = {found.p_value:.3f}): it leaves {unexplained:.1%} of the "
            "differences between them unexplained, which is less than for alike or unrelated bases."
        )
    else:
        reason = failures[chances.index(found.p_value)]
        verdict = f"A hierarchy is not shown (p = {found.p_value:.3f}): {reason}."
    report.findings.insert(0, verdict)
    report.results |= {"supported": found.supported, "p": found.p_value, "evidence": found.evidence}
    report.results |= {"shuffled_median_mic": np.median(found.shuffled), "shuffled_p": chances[1]}
    report.section(
        "Is there a hierarchy?",
        "A low MIC is not enough, because bases that are all alike fit every order. So MIC is taken as "
        "a share of how much the bases' ICA results differ, and compared with the same share in data "
        "that holds no hierarchy. All three tests must pass. Passing does not mean that the fit is "
        "exact; MIC says how close it is.",
    )
    report.show(pd.DataFrame(tests, columns=["question", "compared with"]).assign(p=chances))


def draw_stability(
    report: plots.Report, fitted: Hierarchy, found: Stability, changes: pd.DataFrame
) -> None:
    """The order, with words that follow from how often it survives."""
    order = " → ".join(fitted.factors)
    verdict = (
        "is stable"
        if found.survival >= 0.9
        else "is uncertain"
        if found.survival >= 0.5
        else "does not survive resampling"
    )
    commonest = found.places.sort_values("share").groupby("place").last()
    places = "; ".join(
        f"place {place} is {row['benchmark']} in {row['share']:.0%}"
        for place, row in commonest.iterrows()
    )
    report.findings[1:1] = [
        f"The best order, root first, is {order}, with MIC {fitted.mic:.4f}"
        + (" (found by a heuristic search)" if fitted.method == "heuristic" else "")
        + ("." if np.isnan(fitted.runner_up) else f"; the next best has {fitted.runner_up:.4f}."),
        f"That order {verdict}: it comes out in {found.survival:.0%} of {len(found.shuffled)} bootstrap "
        f"resamples. Most often, {places}.",
    ]
    if len(changes):
        report.findings.insert(
            3,
            f"The order is the same after {changes['same_order'].sum()} of {len(changes)} "
            "refits that drop or add one base.",
        )
    report.results |= {"survival": found.survival, "runner_up": fitted.runner_up, "gap": found.gap}
    report.results["gaussian_bases"] = fitted.gaussian_bases
    report.tables |= {"orders": found.orders, "sensitivity": changes}
    report.section(
        "Does the order hold up?",
        "Each bar is the share of bootstrap resamples that give that order of factors, root first. The "
        "order fitted to the whole table is orange. A factor is named after the benchmark that it "
        "follows best, so two factors of one resample can have the same name. "
        "The table below refits with one base dropped or added.",
        plots.bars(found.orders.head(10), "share", "order", marked=order),
    )
    if len(changes):
        report.show(changes)


def draw_graphs(report: plots.Report, fitted: Hierarchy, found: Stability) -> None:
    """Each base's graph, and how the factors relate to the benchmarks."""
    names = [f"{i}. {name}" for i, name in enumerate(fitted.factors, start=1)]
    edges, sound = found.edges, found.supported and found.survival >= 0.5 and not fitted.cautions
    doubt = "" if sound else "Given the findings and warnings above, do not read these as causal. "
    by_label, figures = dict(zip(fitted.labels, names, strict=True)), []
    nodes = {name: (float(i), 0.9 * (i % 2) + 0.25 * (i // 3)) for i, name in enumerate(names)}
    for base, rows in edges.groupby("base", sort=False):
        arrows = [
            plots.Edge(
                by_label[r["source"]],
                by_label[r["target"]],
                r["weight"],
                f"{r['weight']:.2f} [{r['low']:.2f}, {r['high']:.2f}]",
            )
            for r in rows.to_dict("records")
        ]
        figures.append(
            plots.graph(
                nodes,
                arrows,
                title=f"{base}: inexactness {fitted.inexactness[str(base)]:.4f}",
                heaviest=edges["weight"].abs().max(),
            )
        )
    report.section(
        "The graph of each base",
        f"{doubt}The number on an arrow is how many points the later factor rises for one point of the "
        "earlier one. Its 95% interval takes the fitted order as given.",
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
        "The weight of each benchmark in each factor.",
        plots.heatmap(weights, "weight", x="benchmark", y="factor"),
    )
    report.show(pd.DataFrame({"factor": names, "R²": fitted.r2}), printed=True)
    report.section(
        "What if a factor were raised?",
        f"{doubt}Each panel shows the predicted change in each benchmark when one factor is raised by a "
        "point and the later ones follow. A factor mixes benchmarks, so raising one while the earlier "
        "ones stay fixed can lower a benchmark.",
        plots.heatmap(moves, "change", x="benchmark", y="base", panel="factor"),
    )


def draw_subspaces(report: plots.Report, fitted: Hierarchy) -> None:
    """Whether the bases vary along the same directions."""
    table = report.tables["subspaces"] = capabilities.subspace_distances(fitted)
    report.section(
        "Do the bases share a subspace?",
        f"HCA assumes that all bases vary along the same {len(fitted.factors)} directions. The distance is "
        "1 minus the mean cosine between two bases' top principal directions, so 0 means the same "
        f"ones. They hold {table['explained'].min():.0%} to {table['explained'].max():.0%} of "
        "a base's variance.",
        plots.heatmap(table, "distance", x="other", y="base"),
    )


def draw_scaling(report: plots.Report, table: capabilities.Table | None) -> None:
    """Each benchmark against pretraining compute."""
    if table is None:
        return
    try:
        laws = capabilities.scaling_laws(models := table.scaling, table.benchmarks)
    except InputError as error:
        report.section(
            "Scaling laws",
            f"None was fitted. {error} Only official models count, and they need the columns Type, "
            "Official Providers, #Params (B) and Pretraining tokens (T).",
        )
        return
    report.tables["scaling"] = laws
    across, parts = np.linspace(models["compute"].min(), models["compute"].max(), 60), []
    for row in laws.to_dict("records"):
        title = f"{row['benchmark']}: R² {row['r2']:.2f}" + (
            "" if row["identified"] else ", not identified"
        )
        for tuned, own in models.groupby("tuned"):
            curve = capabilities.scaling_curve(row, across, bool(tuned))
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
        f"Each point is one of {len(models)} models from official providers. Compute, x, is log10(6 × "
        "billions of parameters × trillions of tokens). The curve is L / (1 + exp(-k (x - x0))) + b + c T: "
        "it starts at b, rises by L with steepness k around x0, and adds c if the model is "
        "fine-tuned (T = 1).",
        plots.fits(pd.concat(parts), "compute", "score", line="kind", panel="panel"),
    )
    report.show(laws)
