"""The circuit study's greedy search over whole heads, with the paths between them."""

import pandas as pd
import torch

from analyses._reports.glossary import INTERVAL
from analyses._reports.words import figure_of, head_name, head_names, heads_of
from cfinterp import hooks, metrics, plots, stats, tasks
from cfinterp.commands import announce
from cfinterp.devices import seeded
from cfinterp.models import Adapter

Head = tuple[int, int]
RANDOM_SETS = 8
INPUTS = {"q": "queries", "k": "keys", "v": "values"}
DRAWN = 0.1
"""The share of the effect from which a path is drawn."""
FIGURES = [f"{name}{end}" for name in ("kept", "lost") for end in ("", "_low", "_high")]


def head_circuit(
    report: plots.Report,
    model: torch.nn.Module,
    search: tasks.Pairs,
    fresh: tasks.Pairs,
    metric: metrics.Metric | None,
    roles: pd.DataFrame,
    keep: float,
    seed: int,
) -> None:
    """Find heads that are enough and heads that are needed, and measure them on the fresh pairs."""
    announce("Searching for heads")
    circuit = hooks.find_circuit(model, search, keep, metric)
    share = (1 + keep) / 2  # with room for fresh prompts
    core = hooks.find_core(model, search, circuit, share, metric)
    report.results |= {"circuit": circuit, "core": core}
    announce("Measuring the heads on fresh prompts")
    members = roles.loc[[head in circuit for head in heads_of(roles)], ["layer", "head", "role"]]
    members = members.reset_index(drop=True).reindex(columns=[*members, "effect", "low", "high"])
    if circuit:
        alone = hooks.resample_heads(
            model, fresh, [[h] for h in circuit], metric, within=circuit, seed=seed
        )
        members[["effect", "low", "high"]] = alone[FIGURES[3:]].to_numpy()
    report.tables["circuit"] = members
    _sets(report, model, fresh, metric, circuit, seed)
    if circuit:
        _necessity(report, model, fresh, metric, circuit, core, seed)
        announce("Patching paths")
        _paths(report, model, fresh, metric, members, seed)


def _all_heads(model: torch.nn.Module) -> list[Head]:
    shape = Adapter(model)
    return [(layer, head) for layer in range(shape.n_layers) for head in range(shape.n_heads)]


def _random_sets(heads: list[Head], count: int, seed: int) -> list[list[Head]]:
    orders = (
        torch.randperm(len(heads), generator=seeded("sets", seed, i)) for i in range(RANDOM_SETS)
    )
    return [[heads[index] for index in order[:count]] for order in orders]


def _sets(
    report: plots.Report,
    model: torch.nn.Module,
    pairs: tasks.Pairs,
    metric: metrics.Metric | None,
    circuit: list[Head],
    seed: int,
) -> None:
    heads = _all_heads(model)
    sets = [circuit, [], *_random_sets(heads, len(circuit), seed)]
    table = hooks.resample_heads(model, pairs, sets, metric, seed=seed)
    kept, lost = (stats.Estimate(*table.loc[0, each]) for each in (FIGURES[:3], FIGURES[3:]))
    chance, without = table[["kept", "lost"]][2:].mean(), table["kept"][1]
    report.results |= {"kept": kept, "lost_without": lost, "kept_with_no_heads": without}
    report.results |= {"random_kept": chance["kept"], "random_lost": chance["lost"]}
    report.findings.append(
        f"The head circuit has {len(circuit)} of {len(heads)} heads ({head_names(circuit)}). With "
        f"all others resampled it keeps {kept:.2f} of the effect of changing {pairs.variable}, and "
        f"without it {lost:.2f} is lost. Random sets of that size, drawn from all heads, keep "
        f"{chance['kept']:z.2f} and lose {chance['lost']:z.2f} on average; with no heads at all, "
        f"{without:z.2f} is kept."
    )
    names = ["circuit", "no heads", *["random"] * RANDOM_SETS]
    table = table.assign(set=names, heads=list(map(head_names, sets)))[["set", "heads", *FIGURES]]
    report.tables["sets"] = table
    report.section(
        "Which heads are enough, and are they needed?",
        "This search leaves every MLP in place, and drops whole heads for as long as the rest keep "
        "the effect. A dropped head is resampled. The prompts below were not used in the search.",
    )
    report.show(
        table.round(3),
        columns=dict.fromkeys(FIGURES, INTERVAL)
        | {
            "kept": "The share of the effect that is left when all other heads are resampled.",
            "lost": "The share of the effect that goes when these heads are resampled.",
        },
    )


def _necessity(
    report: plots.Report,
    model: torch.nn.Module,
    pairs: tasks.Pairs,
    metric: metrics.Metric | None,
    circuit: list[Head],
    core: list[Head],
    seed: int,
) -> None:
    carried = stats.Estimate(
        *hooks.resample_heads(model, pairs, [core], metric, seed=seed).loc[0, FIGURES[3:]]
    )
    report.results["core_carries"] = carried
    text = f"Resampling just {head_names(core)} carries over {carried:.2f} of the effect."
    base, source = pairs.base, pairs.source
    known = base.task is not None and pairs.answer.is_floating_point()
    exact = [next(iter(base.task.references(b).values()), None) for b in (base, source) if known]
    if known and exact[0] is not None and exact[1] is not None:
        ideal, start, weights = exact[1] - exact[0], hooks.predict(model, base), base.read_weights

        def along_ideal(change: torch.Tensor) -> torch.Tensor:
            products = ((change * ideal).sum(-1) * weights).where(weights > 0, 0)
            return products.reshape(len(base), -1).sum(1)

        def slope(heads: list[Head]) -> stats.Estimate:
            """The variable changes, while these heads keep their values from before the change."""
            with hooks.ablate(model, heads, mode="resample", reference=base):
                moved = along_ideal(hooks.predict(model, source) - start)
            return stats.estimate(stats.ratio_interval(moved, along_ideal(ideal), seed))

        before, after = slope([]), slope(core)
        outside = [head for head in _all_heads(model) if head not in circuit]
        sets = _random_sets(outside, len(core), seed) if len(outside) >= len(core) else []
        others = [slope(heads).value for heads in sets]
        report.results["slope"] = {"intact": before, "core_resampled": after, "random_sets": others}
        text += f" It takes the {pairs.variable} slope from {before:.2f} to {after:.2f}."
        if others:
            text += f" Random sets from outside the circuit leave it at {min(others):.2f} or more."
    report.findings.append(text)


def _paths(
    report: plots.Report,
    model: torch.nn.Module,
    pairs: tasks.Pairs,
    metric: metrics.Metric | None,
    members: pd.DataFrame,
    seed: int,
) -> None:
    """Patch every path between the circuit's heads, and draw those that matter."""
    some = pairs._replace(base=pairs.base[:128], source=pairs.source[:128])
    paths = hooks.circuit_paths(model, some, heads_of(members), metric, seed=seed)
    paths = report.tables["edges"] = paths.drop(columns=["metric", "direction"])
    strong = paths[(paths["effect"].abs() >= DRAWN) & (paths["low"] * paths["high"] > 0)]

    shown = members.assign(name=members.apply(head_name, axis=1))
    labels = dict(zip(shown["name"], shown["name"] + " (" + shown["role"] + ")", strict=True))
    labels["output"] = "output"
    joined = shown[shown["name"].isin([*strong["source"], *strong["target"]])]
    rows = [list(own) for _, own in joined.groupby("layer")["name"]] + [["output"]]
    nodes = {  # rows are staggered, so that a long arrow does not pass through a node
        labels[name]: (place - len(row) / 2 + 0.45 * (level % 2) + 0.12 * level, level)
        for level, row in enumerate(rows)
        for place, name in enumerate(row)
    }
    arrows = [
        plots.Edge(
            labels[str(source)],
            labels[str(target)],
            own["effect"].sum(),
            ", ".join(own["input"].fillna("") + own["effect"].map(" {:.2f}".format)),
        )
        for (source, target), own in strong.groupby(["source", "target"])
    ]
    inner = strong[strong["target"] != "output"].sort_values("effect", ascending=False)
    for _, row in inner.head(3).iterrows():
        report.findings.append(
            f"Head {labels[row['source']]} feeds the {INPUTS[row['input']]} of head "
            f"{labels[row['target']]}: that path alone carries {figure_of(row, 'effect'):.2f} of "
            "the effect."
        )
    report.section(
        "The paths between those heads",
        f"An arrow is a path into a query (q), key (k) or value (v), or into the output, that "
        f"carries {DRAWN} of the effect or more. Paths may pass through MLPs, and need not add up "
        "to 1. A head without such a path is only in the table.",
        *([plots.graph(nodes, arrows)] if arrows else []),
    )
    report.show(
        shown.assign(head=shown["name"])[["head", "role", "effect", "low", "high"]],
        printed=True,
        columns={"effect": "The share of the effect that the circuit loses without this head."},
    )
