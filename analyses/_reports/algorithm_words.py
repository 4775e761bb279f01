"""What the report on algorithms says, computed from its verdict."""

import itertools
from collections.abc import Iterator
from typing import Any

import pandas as pd

from analyses._reports.words import figure_of, listed
from cfinterp import causal, tasks
from cfinterp.experiments import Verdict

METHOD = (
    "This report swaps parts of the model between two prompts, in two ways. First it swaps whole "
    "sites, and fits a short equation to the change in the output, which needs no guess about the "
    "algorithm. Then it tests named algorithms with three questions. Does the model do the task, "
    "and give the algorithm's answers? Is one of the algorithm's variables there, in a subspace "
    "that is learned by distributed alignment search? Does something else fit clearly better? A "
    "variable is found where the interval of its score lies above 0.5, and 0.25 above the "
    "untrained, shuffled and random controls."
)
COMPARING = (
    "Two algorithms that give different answers are tested by which of them the model gives. There "
    "a score of 1 is a perfect match, and 0 is as far from the answer as the rival's answer is. "
    "Those that remain are tested at the deepest site that holds a variable of just one of them. "
    "Both tests use only the prompts on which the two disagree. The rival is behind if the interval "
    "of the lead lies above 0.05, and ruled out if it lies above 0.2 and its own variable is not "
    "found there."
)
CHECKING = (
    "For each variable that is found, an equation is fitted to the swaps of its subspace. The "
    "variable is a near miss if the interval of the equation's lead lies above 0.05."
)
CHECK_COLUMNS = {
    "isolation": "How the subspace's score compares with that of swapping its whole site.",
    "transmitted": "How much of the variable's effect appears when the whole site is swapped. "
    "Under 0.25 the subspace drives a pathway that the model does not use, and does not count.",
    "hypothesis": "The share of the subspace's effect that the variable predicts.",
    "explained": "The share that the equation predicts.",
    "lead": "The second share minus the first.",
}
OUTPUT_COLUMNS = {
    "agreement": "How closely the model gives the algorithm's answers: 1 is exactly, and 0 is no "
    "closer than a constant.",
    "error": "The algorithm's own error against the true answers, beside the model's.",
    "oracle": "Whether the algorithm needs values that the prompt does not determine.",
}
SPREADING = (
    "Each of these scored under 0.8 at every single site. It was then given a subspace in the "
    "output of every attention layer and MLP at the tokens that were searched most thoroughly, all "
    "swapped at once. The table lists the sites that it needed."
)
JOINING = (
    "Each variable is taken from a source of its own, in the same pass. The score says how "
    "completely the algorithm explains the model. It is a lower bound, since a wider search might "
    "find better subspaces. It does not rank the algorithms, because each has its own swaps. The "
    "random subspaces are not trained."
)
COLUMNS = {
    "standing": "Supported: the model gives the algorithm's answers, a variable that sets it apart "
    "is found, and nothing fits clearly better. Behind: a rival or an equation fits better. Ruled "
    "out: the model does not give its answers, or a rival leads by far. No evidence: none of these.",
    "position": "The token whose activations are swapped.",
    "layer": "The layer after which they are swapped. Layers are counted from 0.",
    "shuffled": "The score of the same search for answers that were dealt to other pairs.",
    "untrained": "The score of the same search in the model before it was trained. This control "
    "and the shuffled one are left out where the score itself is too low to be found.",
    "random": "The score of a random subspace of the same rank.",
    "whole_site": "The score when everything at the site is swapped. If it is far lower, the site "
    "holds other things too.",
    "lead": "The algorithm's score minus its rival's, on the same pairs.",
    "outcome": "What this test says of the rival.",
    "apart": "The score with the subspaces as they were fitted, one variable at a time. For the "
    "main score they were then trained together, on other prompts than they are scored on.",
}
_SOURCES = {
    "independent": "Source prompts that are drawn afresh.",
    "same_theta": "Source prompts that keep the base's θ and redraw all else. With independent "
    "sources the noise is mostly θ, which a model can know without looking at example z.",
    "same_start": "Source prompts with the base's starting grid and another program.",
    "same_parameters": "Source prompts with the base's coefficients and other examples.",
    "shuffled_span": "Source prompts with the base's tokens in another order.",
}
_REGRESSION = {
    "b": "The best estimate of the slope β from the prompt's examples.",
    "y_mean": "The mean of y over the prompt's examples, as x_mean is of x.",
    "shift": "The algorithm that fetches the example (x_z, y_z) and answers y_z + b (x_cf − x_z), "
    "where the slope b is the best estimate of β.",
    "abduct": "The algorithm that computes the noise y_z − b x_z and answers b x_cf + noise.",
    "residual": "The algorithm that computes centred_noise, the noise minus its mean over the "
    "prompt's examples, and adds the means of x and y back at the end.",
    "residual stream": "The vector at each token that every layer reads from and adds to.",
}
_GRID_WORLD = {
    "simulate": "The algorithm that finds the pose after one action, at the token called step, and "
    "runs the rest of the program from there.",
    "parallel": "The algorithm in which each action's token works out its own heading from the "
    "turns, and the moves are combined at the end. step_move is whether the action at the token "
    "called step is a move, and which way.",
}
_REPEAT = {
    "pointer": "The algorithm that keeps the place to copy from, whatever token is there. Its rival, "
    "induction, looks the present token up."
}
_TRAJECTORIES = {
    "shift": "The algorithm that adds the factual path's increment to the last value.",
    "abduct": "The algorithm that adds the noise's increment and the new drift to the last value.",
    "twin": "The factual counterpart of the value being predicted, which is predicted at the token "
    "called step. The token before that is called previous.",
}


def terms(task: tasks.Task, verdict: Verdict) -> dict[str, str]:
    """The report's own terms."""
    classes = "interchange_accuracy" in set(verdict.alignments["metric"])
    own = {
        tasks.Regression: _REGRESSION,
        tasks.GridWorld: _GRID_WORLD,
        tasks.Repeat: _REPEAT,
        tasks.LotkaVolterra: _TRAJECTORIES,
    }
    return {
        "swap": "Running one prompt, the base, with a variable or some activations taken from "
        "another, the source. It is also called an interchange intervention.",
        "site": "A place in the model, such as the residual stream at one token after one layer.",
        "rank": "The number of directions in a subspace.",
        "score": "On held-out pairs whose answer the swap changes, the share in which the model "
        "gives the new answer."
        if classes
        else "The share of the change in the algorithm's answer that the model's output follows, "
        "on held-out pairs. 1 is a perfect match, and 0 is no better than doing nothing.",
        **{name: text for name, text in _SOURCES.items() if name in task.sources},
        **(_graph(task) if isinstance(task, tasks.GraphTask) else own.get(type(task), {})),
    }


def _graph(task: tasks.GraphTask) -> dict[str, str]:
    """The algorithms that a graph's task derives, and their variables."""
    x, y = task.intervene, " and ".join(task.outcomes)
    rivals = {
        "shift": f"The algorithm that fetches example z whole, and moves its {y} by effect times "
        f"the change in {x}. Here effect is the best estimate of the total effect of {x} on {y}.",
        "total_effect": f"The algorithm that keeps only residual, which is example z's {y} minus "
        f"effect times its {x}, and adds effect times the new value to it. Both values of {x} are "
        "measured from its mean.",
        "abduct": "The algorithm that recovers example z's noise and runs the graph's equations "
        "again. A name that ends in _weights is the estimate of that equation's coefficients, one "
        "in _noise is what they leave of example z, and one in _cf is a counterfactual value.",
        "adjust": f"The algorithm that estimates each equation, and from them the effect of {x} on "
        f"{y} and an intercept, which is the expected {y} when {x} is set to its mean.",
        "ignores_graph": f"The algorithm whose naive_slope comes from regressing {y} on {x} alone, "
        "with no regard for the other variables.",
    }
    slopes = {
        name: "The best estimate of the slope on the arrow from {} to {}.".format(*edge)
        for edge in task.graph.edges
        if (name := "b_{}_{}".format(*edge)) in task.quantities.nodes
    }
    slopes["b_naive"] = f"The slope of {y} on {x} alone."
    return slopes | {a: text for a, text in rivals.items() if a not in task.own_algorithms}


def steps_of(graph: causal.Graph) -> str:
    """An algorithm in one line."""
    names = (*graph.variables, graph.answer)
    return "; ".join(f"{', '.join(graph.parents[name])} → {name}" for name in names)


def labelled(verdict: Verdict, table: pd.DataFrame) -> pd.DataFrame:
    """The table with a `label` for each variable, which names its algorithm where a name has two meanings."""
    trained = verdict.alignments.query("model == 'trained'")
    scores = trained.groupby(["variable", "algorithm"])["score"].sum()
    several = table["variable"].map(scores.groupby("variable").nunique()) > 1
    names = table["variable"].astype(str)
    return table.assign(
        label=names.where(~several, names + " of " + table["algorithm"].astype(str))
    )


def _fitting(verdict: Verdict, table: pd.DataFrame) -> pd.DataFrame:
    """Without algorithms whose answers the model does not give: a swap can force those on it."""
    return table[~table["algorithm"].isin(verdict.outputs.query("other_answers")["algorithm"])]


def found_sites(verdict: Verdict) -> pd.DataFrame:
    """Under the first source, a row for each variable and site where it is found, best first."""
    source = verdict.variables["source"].iloc[0]
    rows = labelled(
        verdict, _fitting(verdict, verdict.alignments).query("found and model == 'trained'")
    )
    rows = rows[rows["source"] == source].sort_values("validation", ascending=False, kind="stable")
    return rows.drop_duplicates(["label", "layer", "position"])


def is_located(verdict: Verdict, algorithm: str, variable: str) -> bool:
    """Whether the variable's entry in `verdict.subspaces` counts as found."""
    key = algorithm, variable, verdict.subspaces[algorithm, variable].score.value
    return any(
        row["found"] and (row["algorithm"], row["variable"], row["score"]) == key
        for table in (verdict.variables, verdict.spread)
        for _, row in table.iterrows()
    )


def best_probes(verdict: Verdict) -> pd.DataFrame:
    """Each variable's row for the site where a probe reads it best."""
    ranked = verdict.probes.sort_values("score", ascending=False, kind="stable")
    return ranked.drop_duplicates(["algorithm", "variable"]).sort_index()


def findings(verdict: Verdict) -> list[str]:
    """The verdict, the reason for each standing, and then what is where."""
    return [
        _headline(verdict),
        *(
            f"{name} {'has' if own == 'no evidence' else 'is'} {own}. {verdict.reasons[name]}"
            for name, own in verdict.standing.items()
            if verdict.does_task
        ),
        *_ties(verdict),
        *_places(verdict),
        *_spread(verdict),
        *(
            f"With {row['algorithm']}'s variables {listed(row['variables'].split(', '))} "
            f"swapped at once, each from its own source, the score is {figure_of(row, 'score'):z.2f}."
            for _, row in verdict.joint.iterrows()
        ),
        *_readable(verdict),
    ]


def warnings(verdict: Verdict, n_layers: int, quick: bool) -> Iterator[str]:
    """Reasons to doubt the verdict."""
    forced = verdict.variables.drop(_fitting(verdict, verdict.variables).index).query("found")
    if len(forced):
        yield (
            f"The model does not give the answers of {listed(forced['algorithm'].unique())}, so a "
            "high score for its variables shows only that a swap can force those answers on it."
        )
    if quick:
        yield "A quick search has no untrained or shuffled control. Leave out --quick to add them."
    fragile = {name: None for (_, name), found in verdict.subspaces.items() if found.score.caveat}
    if fragile:
        yield (
            f"A few pairs dominate the best score of {listed(fragile)}, so its interval may be too "
            "narrow. Raise --prompts."
        )
    if n_layers == 1:
        yield (
            "This model has one layer, so only the read-out follows the sites. A swap there can "
            "score high by reading a variable that the model does not use."
        )


def _headline(verdict: Verdict) -> str:
    def having(standing: str) -> list[str]:
        return [name for name, own in verdict.standing.items() if own == standing]

    winners = verdict.winners
    if not verdict.does_task:
        return f"{next(iter(verdict.reasons.values()))} So there is no evidence on any algorithm."
    if len(winners) > 1:
        text = f"The swaps support {listed(winners)}, and cannot separate them."
    elif winners:
        text = f"The swaps support {winners[0]}."
    else:
        text = "The swaps support no algorithm at the sites searched."
    for standing, sentence in (
        ("ruled out", "The data rule out {}."),
        ("behind", "Something else fits better than {}."),
        ("no evidence", "There is no evidence for or against {}." if winners else ""),
    ):
        if having(standing) and sentence:
            text += " " + sentence.format(listed(having(standing)))
    return text


def _places(verdict: Verdict) -> Iterator[str]:
    found = found_sites(verdict)
    for position in verdict.positions:
        here = found[found["position"] == position]
        layers = [
            f"after layer {layer}, "
            + listed(f"{r['label']} ({r['score']:.2f})" for _, r in rows.iterrows())
            for layer, rows in here.groupby("layer")
        ]
        if layers:
            yield f"The {position} token holds, {'; '.join(layers)}."
    tested = labelled(
        verdict, _fitting(verdict, verdict.variables).dropna(subset="score")
    ).drop_duplicates("label")
    missing = tested[~tested["label"].isin(found["label"])]
    if len(missing):
        best = (f"{row['label']} ({row['score']:z.2f} at best)" for _, row in missing.iterrows())
        yield (
            f"With {missing['source'].iloc[0]} sources, the search does not find {listed(best, 'or')} "
            "at any one site of the residual stream."
        )
    others = labelled(verdict, verdict.alignments.query("found and model == 'trained'"))
    others = others[others["label"].isin(missing["label"])]
    ranked = others.sort_values("validation", ascending=False, kind="stable")
    for _, row in ranked.drop_duplicates("label").iterrows():
        yield (
            f"With {row['source']} sources it does find {row['label']} ({row['score']:.2f}), after "
            f"layer {row['layer']} at the {row['position']} token."
        )


def _spread(verdict: Verdict) -> Iterator[str]:
    for _, row in labelled(verdict, verdict.spread).drop_duplicates("label").iterrows():
        best = verdict.subspaces[row["algorithm"], row["variable"]]
        sites, score = best.sites, f"{figure_of(row, 'score'):z.2f}"
        if row["found"] and best.score.value == row["score"]:
            layers: dict[Any, dict[str, None]] = {}
            for site in sites:
                layers.setdefault(site.positions, {})[str(site.layer)] = None
            where = "; ".join(
                f"layer{'s' if len(own) > 1 else ''} {listed(own)} at the {position} token"
                for position, own in layers.items()
            )
            count = f"{len(sites)} sites at once" if len(sites) > 1 else sites[0].name
            yield (
                f"Swapped at {count}, {row['label']} scores {score}, against "
                f"{row['untrained']:z.2f} untrained. It is written by {where}."
            )
        elif not is_located(verdict, row["algorithm"], row["variable"]):
            yield f"At several sites at once {row['label']} scores {score}, {_short_of(row)}."


def _short_of(row: pd.Series) -> str:
    """Why a search's result does not count for its variable."""
    if row["found"]:
        return "which is little more than at its best single site"
    if row["score"] > 0.5:
        return "which is not clearly above both 0.5 and its controls"
    return "which is too low to count as found"


def _ties(verdict: Verdict) -> Iterator[str]:
    tests = verdict.comparisons[verdict.comparisons["test"] == "swaps"]
    for pair in itertools.combinations(verdict.winners, 2):
        tied = tests[tests["algorithm"].isin(pair) & tests["rival"].isin(pair)]
        evidence = "; ".join(
            f"with {row['source']} sources, after layer {row['layer']} at the {row['position']} "
            f"token, {row['variable']} scores {row['score']:z.2f} and {row['rival_variable']} "
            f"{row['rival_score']:z.2f}, a lead of {figure_of(row, 'lead'):z.2f}"
            for _, row in tied.iterrows()
        )
        if evidence:
            yield f"{listed(pair)} are not separated: {evidence}."


def _readable(verdict: Verdict) -> Iterator[str]:
    """For states that are classes, whether what a probe reads is what the model acts on."""
    for _, row in (
        labelled(verdict, _fitting(verdict, best_probes(verdict)))
        .query("metric == 'accuracy'")
        .iterrows()
    ):
        if row["low"] < max(0.5, row["control"] + 0.25):
            continue
        found = found_sites(verdict)
        used = found[(found["label"] == row["label"]) & (found["position"] == row["position"])]
        text = (
            f"A linear probe reads {row['label']} at the {row['position']} token with accuracy "
            f"{row['score']:.2f}, after layer {row['layer']}"
        )
        if len(used):
            best = used.iloc[0]
            yield (
                f"{text}. The model also uses it there: a swap after layer {best['layer']} scores "
                f"{best['score']:.2f}."
            )
        else:
            table = verdict.alignments.query("model == 'trained'")
            names = ["algorithm", "variable", "position"]
            swaps = table[(table[names] == row[names]).all(axis=1)]
            best = swaps.loc[swaps["score"].idxmax()]
            if best["score"] > 0.5:
                yield (
                    f"{text}. A swap there scores up to {best['score']:.2f}, with {best['source']} "
                    f"sources and against {best['random']:.2f} for a random subspace, which does "
                    "not settle whether the model uses it."
                )
            else:
                yield (
                    f"{text}, but the answer does not follow that token's copy: no swap there "
                    f"scores above {best['score']:.2f}."
                )
