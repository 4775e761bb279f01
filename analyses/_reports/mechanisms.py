"""Why the variants differ, told from the table that `experiments.compare_runs` gives for each seed."""

import pandas as pd

from analyses._reports.verdicts import abducts
from analyses._reports.words import counted, listed
from cfinterp import experiments, plots

HEADS = {
    "bind": "binding head",
    "relay": "relay head",
    "fetch_y": "abduction head",
    "fetch_x": "x-fetching head",
    "carry": "carrying head",
}
TERMS = {
    "binding head": "A head that copies x_z to the token y_z, so that one token holds the example.",
    "relay head": "A head that copies z from the index token to the query, for a later head that "
    "fetches from there.",
    "abduction head": "A head that fetches y_z, from the index token or from the query.",
    "x-fetching head": "A head that fetches x_z itself, from the index token or from the query.",
    "carrying head": "A head that moves what was fetched from the index token to the query.",
    "example variable": "The pair (x_z, y_z). The shift algorithm keeps it, and answers "
    "y_z + b (x_cf − x_z), where b is the estimate of β.",
    "noise variable": "y_z − b x_z, where b is the estimate of β. The abduct algorithm adds it to "
    "b x_cf.",
    "centred noise variable": "The noise less its mean over the examples, which the residual "
    "algorithm uses. This search cannot tell it from the noise itself.",
}
TOKENS = {"index": "the index token", "query": "the query", "y_z": "y_z"}
EXAMPLE, NOISE = ("example",), ("noise", "centred_noise")
MOSTLY = 0.75
"""One route is said to carry an effect if it has more than this share."""
METHOD = (
    "Heads are matched across seeds by their role, since seeds rarely number them alike. A head has "
    "a role if its attention fits, and if patching it alone passes on clearly more than a tenth of "
    "the effect of the value that it moves. A variable is found where swapping a few directions of "
    "the residual stream between two prompts changes the answer as swapping the variable would. "
    "Each cell names the heads or the layer, and the token. Fetching heads that follow the word also "
    "are weaker, and may act at the other token. An empty cell means that none was found."
)
ABLATION_COLUMNS = {
    "seeds": "The seeds that have such a head. The figures are medians over them.",
    "ablated slope": "The figure with the role's heads replaced by their mean output at that token.",
    "control slope": "The same with as many other heads replaced there, which have no role.",
}
ABLATION_COLUMNS |= {k.replace("slope", "error"): v for k, v in ABLATION_COLUMNS.items()}


def explain(report: plots.Report, name: str, errors: pd.DataFrame) -> None:
    """Answer the study's questions on mechanisms. `errors` holds the rows of one n."""
    if "mechanisms" not in report.tables:
        if report.results["stored"]:
            report.warn(
                "These stored results hold errors only, so they do not say why the models differ. "
                f"`python -m analyses.{name} --scale quick` also finds each seed's heads and variables."
            )
        else:
            report.warn(
                "The roles of heads are defined for regression only, so this report compares errors. "
                "To look inside one of its runs, use the studies circuit and algorithms."
            )
        return
    models = errors.dropna(subset="seed")
    outcomes = models[["variant", "seed", "share"]].assign(abducts=abducts(models))
    parts = report.tables["mechanisms"].merge(outcomes)
    parts = parts[parts["model"] != "mlp_only"]
    parts = parts.assign(run=parts["variant"] + ", seed " + parts["seed"].astype(str))
    report.define(TERMS)
    for heading, question in (
        ("What does a one-layer model lack?", one_layer),
        ("How does an attention-only model compute the noise?", without_mlps),
        ("Do all seeds find the same mechanism?", across_seeds),
    ):
        answer, text, table = question(parts)
        if answer and report.results["provenance"]["scale"] != "smoke":
            report.findings.append(answer)
            report.section(heading, answer)
            if len(table):
                report.paragraph(text)
                report.show(table)
    _show_runs(report, parts)
    _show_ablations(report, parts)


def one_layer(parts: pd.DataFrame) -> tuple[str, str, pd.DataFrame]:
    """What the deeper runs that abduct mostly have, and the runs of one layer mostly do not."""
    shallow, deep = parts[parts["layers"] == 1], parts[(parts["layers"] > 1) & parts["abducts"]]
    if shallow.empty:
        return "", "", pd.DataFrame()
    answer = f"Of {_runs(shallow)} with one layer, {_count(shallow[shallow['abducts']])} abduct."
    if deep.empty:
        return (
            f"{answer} No deeper run abducts, so there is nothing to compare.",
            "",
            pd.DataFrame(),
        )
    has = [
        rows[rows["kind"] != "route"].groupby("part", sort=False)["found"]
        for rows in (shallow, deep)
    ]
    few, most = (each.mean() for each in has)
    lacking = [
        f"the {_name(part)} ({has[0].sum()[part]} of {_count(shallow)}, against "
        f"{has[1].sum()[part]} of {_count(deep)})"
        for part in most.index
        if few[part] < 0.5 <= most[part]
    ]
    answer += (
        f" Beside the deeper runs that abduct, they lack {listed(lacking)}."
        if lacking
        else " No part that most deeper abducting runs have is missing from most of them."
    )
    heads = deep[(deep["kind"] == "role") & deep["found"]]
    layers = heads.set_index("run")["heads"].str.findall(r"(\d+)\.").explode()
    chained = (layers.groupby("run").nunique() > 1).sum()
    text = (
        "The prediction is read at the query, and z is written only on the index token. To bring the "
        "chosen example to the query, one head must therefore use what another has written, and "
        "heads of the same layer cannot. The heads "
        f"that were found span two layers or more in {chained} of the {_runs(deep)} that are deeper "
        "and abduct."
    )
    columns = ("runs with one layer", "deeper runs that abduct")
    counts = {c: each.agg(_some) for c, each in zip(columns, has, strict=True)}
    return answer, text, pd.DataFrame(counts).rename(index=_name).reset_index()


def without_mlps(parts: pd.DataFrame) -> tuple[str, str, pd.DataFrame]:
    """Where the attention-only runs that abduct hold the noise, and which way x_z gets there."""
    bare, able = parts[parts["model"] == "attn_only"], parts[parts["abducts"]]
    if bare.empty:
        return "", "", pd.DataFrame()
    if not bare["abducts"].any():
        return (
            "No attention-only run abducts, so none is seen to compute the noise.",
            "",
            pd.DataFrame(),
        )
    bare, full = bare[bare["abducts"]], able[able["model"] == "full"]
    example, noise = _holding(bare, EXAMPLE), _holding(bare, NOISE)
    answer = (
        f"Of the {counted(_count(bare), 'attention-only run')} that abduct, the example is found as "
        f"a variable in {example}, and the noise, plain or centred, in {noise}."
    )
    if len(full):
        answer += (
            f" With MLPs they are found in {_holding(full, EXAMPLE)} and {_holding(full, NOISE)} "
            f"of {_count(full)}."
        )
    if alone := _holding(bare, EXAMPLE + NOISE) - noise:
        answer += f" The example is found without the noise in {alone} of the attention-only runs"
        if len(full):
            answer += f" and {_holding(full, EXAMPLE + NOISE) - _holding(full, NOISE)} with MLPs"
        answer += (
            ". That fits the shift algorithm but does not show it, since a model may fetch the "
            "example on its way to the noise, and this quick search can miss a variable."
        )
    routes = bare.loc[bare["kind"] == "route", "score"]
    answer += (
        f" The share of x_z's effect that passes through where the heads attend is {_spread(routes)}, "
        "as the median and range over these runs. "
    )
    by_patterns, by_values = (routes > MOSTLY).sum(), (routes < 1 - MOSTLY).sum()
    shared = len(routes) - by_patterns - by_values
    if by_patterns > len(routes) / 2:
        answer += "So x_z usually enters the product b x_z through the softmax of attention."
    elif by_values > len(routes) / 2:
        answer += (
            "So x_z is usually copied as a value, and the factor b must come from the attention "
            "weights or the layer norms that scale it."
        )
    elif shared > len(routes) / 2:
        answer += "So usually neither the softmax nor the copied values account for the product b x_z alone."
    else:
        answer += (
            f"The runs differ: x_z goes mostly through the softmax in {by_patterns}, mostly as a "
            f"copied value in {by_values}, and both ways in {shared}."
        )
    text = (
        "The noise is y_z − b x_z, which takes a product. Without MLPs, only attention and the layer "
        "norms can multiply. To see which way x_z goes, it is changed in a copy of each prompt, and "
        "only the attention patterns are taken from the copy. The table gives the share of the "
        "model's response that this reproduces, as the median and range over the seeds that abduct. "
        "The response includes the small part that x_z has in the estimate b."
    )
    rows = [
        {
            "variant": variant,
            "example found in": f"{_holding(own, EXAMPLE)} of {_count(own)}",
            "noise found in": f"{_holding(own, NOISE)} of {_count(own)}",
            "share through the patterns": _spread(own.loc[own["kind"] == "route", "score"]),
        }
        for variant, own in able.groupby("variant", sort=False)
    ]
    return answer, text, pd.DataFrame(rows)


def across_seeds(parts: pd.DataFrame) -> tuple[str, str, pd.DataFrame]:
    """Whether the seeds of a variant that abduct have the same roles at the same tokens."""
    able = parts[parts["abducts"]]
    steps = {run: _steps(own) for run, own in experiments.RunComparison(able).mechanisms.items()}
    fetch = able[able["part"] == "fetch_y"]
    fetch = fetch.assign(mechanism=fetch["run"].map(steps))
    several = fetch[fetch.duplicated("variant", keep=False)].groupby("variant", sort=False)
    if not len(several):
        return (
            "No variant has two seeds that abduct, so their mechanisms cannot be compared.",
            "",
            pd.DataFrame(),
        )
    known = several["found"].all()
    same, level = (known & (several[column].nunique() == 1) for column in ("mechanism", "layer"))
    commonest = fetch["mechanism"].value_counts()
    agree = "find the same mechanism" if same.all() else "are not all found to share a mechanism"
    tied = (commonest == commonest.iloc[0]).sum() > 1
    answer = (
        f"The seeds of a variant that abduct {agree}. They have the same roles at the same "
        f"tokens in {same.sum()} of {counted(len(same), 'variant')}, and the strongest abduction "
        f"head in the same layer in {level.sum()}. "
        f"{'One of the commonest mechanisms' if tied else 'The commonest mechanism'}, in "
        f"{commonest.iloc[0]} of the {_runs(able)} that abduct, is this: {commonest.index[0]}."
    )
    rows = [
        {"variant": variant, "mechanism": mechanism, "seeds": ", ".join(map(str, own["seed"]))}
        | {"layers of the abduction head": ", ".join(own["layer"].astype("string").fillna("none"))}
        for (variant, mechanism), own in fetch.groupby(["variant", "mechanism"], sort=False)
    ]
    text = (
        "A mechanism here is the set of roles that a run's heads have, whatever their layers. The "
        "token and the layer of a role are those of its strongest head. Seeds "
        "are compared only within variants in which two or more abduct."
    )
    return answer, text, pd.DataFrame(rows)


def _show_runs(report: plots.Report, parts: pd.DataFrame) -> None:
    layout = experiments.RunComparison(parts).layout
    layout = layout.loc[:, (layout != "").any() | layout.columns.isin(["bind", "fetch_y"])]
    shares = parts.groupby("run")["share"].first().rename("abduction share")
    report.section("The mechanism of each seed", METHOD)
    shown = layout.rename(columns=_name).rename_axis(columns=None)
    report.show(shares.to_frame().join(shown, how="right").reset_index())


def _show_ablations(report: plots.Report, parts: pd.DataFrame) -> None:
    heads = parts[(parts["kind"] == "role") & parts["found"]]
    if heads.empty:
        return
    figures = [
        f"{how}{name}" for name in ("slope", "error") for how in ("", "ablated_", "control_")
    ]
    groups = heads.assign(role=heads["part"].map(HEADS)).groupby(["variant", "role"], sort=False)
    table = groups[figures].median().rename(columns={"slope": "index slope"})
    table.insert(0, "seeds", groups.size())
    report.section(
        "What does ablating those heads do?",
        "The index slope shows whether the model still follows z. The error also shows the loss of "
        "x_z, which the slope can miss. These errors come from fewer prompts than those above.",
    )
    shown = table.reset_index().rename(columns=lambda name: name.replace("_", " "))
    report.show(shown, columns=ABLATION_COLUMNS)


def _steps(roles: tuple[tuple[str, str], ...]) -> str:
    names = [
        HEADS[role] + (f" at {TOKENS[token]}" if role.startswith("fetch") else "")
        for role, token in roles
    ]
    return ", ".join(names) or "no single head"


def _name(part: str) -> str:
    return HEADS.get(part, f"{part.replace('_', ' ')} variable")


def _count(rows: pd.DataFrame) -> int:
    return rows["run"].nunique()


def _holding(rows: pd.DataFrame, variables: tuple[str, ...]) -> int:
    return _count(rows[rows["part"].isin(variables) & rows["found"]])


def _runs(rows: pd.DataFrame) -> str:
    return counted(_count(rows), "run")


def _some(found: pd.Series) -> str:
    return f"{found.sum()} of {len(found)}"


def _spread(values: pd.Series) -> str:
    span = f" ({values.min():z.2f} to {values.max():z.2f})" if len(values) > 1 else ""
    return f"{values.median():z.2f}{span}"
