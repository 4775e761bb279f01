"""Drawing a study's table of errors, and judging the paper's claims by it, with seeds as the unit."""

from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from scipy import stats

from analyses._reports.words import counted, listed, predictor_name
from cfinterp import plots
from cfinterp.experiments import ErrorRatio

BANDS = (
    "A line is the mean over seeds, and its band spans every seed's 95% interval over prompts. "
    "Dashed lines are the reference predictors, on the same prompts."
)
WORDING = {
    "held": "Reproduced",
    "failed": "Not reproduced at this scale",
    "inconclusive": "Inconclusive",
}
TERMS = {
    "seed": "One training run of each model. The seed sets the starting weights and the training "
    "data, so models that share a seed have seen the same prompts.",
    "abducts": "A model abducts if the 95% intervals of its abduction share and its index slope "
    "both lie above 0.5, and abducts in part if they lie above 0.",
}
COLUMNS = {
    "variant": "A model, or a reference predictor, which has no parameters.",
    "mse": "The mean squared error, averaged over seeds.",
    "low": "The span of all the seeds' 95% intervals for the error.",
    "high": "The span of all the seeds' 95% intervals for the error.",
}
PAIR_COLUMNS = {
    "error ratio": "The first model's error over the second's: the geometric mean over seeds.",
    "range": "The least and the greatest ratio in any seed.",
    "below": "The ratio that the claim says it stays below.",
    "seeds that agree": "The seeds in which the ratio is on the side that the claim says.",
    "p": "From a two-sided test that flips the sign of each seed's log ratio.",
}


def rows_of(errors: pd.DataFrame, **values: Any) -> pd.DataFrame:
    """The rows that have these values."""
    return errors[(errors[list(values)] == pd.Series(values)).all(axis=1)]


def headline_n(errors: pd.DataFrame) -> int:
    """The paper's 35 examples, or else the most that were measured."""
    return 35 if (errors["n"] == 35).any() else int(errors["n"].max())


def over_seeds(errors: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    """A row for each value of `by`: the mean over seeds, and the span of their intervals."""
    how = {"mse": "mean", "low": "min", "high": "max", "share": "mean", "slope": "mean"}
    how |= {"share_low": "min", "slope_low": "min", "parameters": "first"}
    errors = errors.assign(variant=errors["variant"].map(predictor_name))
    return errors.groupby(by, sort=False, dropna=False).agg(how).reset_index()


def error_curves(
    errors: pd.DataFrame, x: str = "n", panel: str | None = None, **look: Any
) -> go.Figure:
    """Error on a log axis, a line a variant. An exact predictor's zero error is not drawn."""
    references = set(errors.loc[errors["seed"].isna(), "variant"].map(predictor_name))
    table = over_seeds(errors[errors["mse"] > 1e-9], ["variant", x, *([panel] if panel else [])])
    return plots.curves(
        table, x, "mse", line="variant", panel=panel, references=references, log_y=True, **look
    )


def abducts(errors: pd.DataFrame, above: float = 0.5) -> pd.Series:
    """For each row, whether its abduction share and index slope are both clearly above this."""
    return (errors["share_low"] > above) & (errors["slope_low"] > above)


def summarise(report: plots.Report, errors: pd.DataFrame, by: list[str]) -> None:
    """Show a row for each variant and then each seed, and say how many seeds abduct."""
    table = over_seeds(errors, by)
    flags = pd.DataFrame({"fully": abducts(errors), "at all": abducts(errors, 0), "seeds": 1})
    counts = flags.groupby([errors[name] for name in by], sort=False, dropna=False).sum()
    fully, at_all, seeds = (counts.reset_index(drop=True)[name] for name in flags)
    judged = table["share"].notna()
    table["abducts"] = (fully.astype(str) + " of " + seeds.astype(str)).where(judged)
    table["in part"] = (at_all - fully).astype("Int64").where(judged & (at_all > fully))
    label = table[by].astype(str).agg(" ".join, axis=1)
    if len(by) == 1:
        table = table.sort_values("parameters", key=pd.isna, kind="stable")  # references last
    shown = table[[*by, "parameters", "mse", "low", "high", "share", "slope", "abducts", "in part"]]
    shown = shown.rename(columns={"share": "abduction share", "slope": "index slope"})
    n = int(errors["n"].max())
    report.paragraph(f"These are the figures at n = {n}.")
    report.show(shown.dropna(axis=1, how="all"), printed=True, columns=COLUMNS)
    if judged.any():
        groups = [
            f"{count} of {counted(total, 'seed')} for {listed(names)}"
            for (count, total), names in label[judged].groupby([fully, seeds])
        ]
        report.findings.append(f"At n = {n}, the model abducts in {'; in '.join(groups[::-1])}.")
    if seeds.max() > 1:
        _show_seeds(report, errors.dropna(subset="seed"), by)


def _show_seeds(report: plots.Report, errors: pd.DataFrame, by: list[str]) -> None:
    errors = errors.assign(model=errors[by].astype(str).agg(" ".join, axis=1))
    wide = errors.pivot(index="model", columns="seed", values="mse").loc[errors["model"].unique()]
    report.paragraph("A mean can hide that seeds end differently. This is the error of each.")
    report.show(wide.add_prefix("seed ").rename_axis(columns=None).reset_index())
    if errors["share"].notna().any():
        names = {"share": "abduction share", "share_low": "low", "share_high": "high"}
        shares = errors[["model", "seed", *names]].rename(columns=names)
        report.paragraph(
            "This is the abduction share of each. The colours stop at −1.",
            plots.heatmap(shares, "abduction share", x="seed", y="model", limits=(-1, 1)),
        )


def how_claims_are_judged(seeds: int, scale: str) -> str:
    """The rule that applies with this many seeds, for the top of the report."""
    if seeds >= ErrorRatio.enough_seeds:
        rule = (
            "Models are compared in pairs that share a seed. A claim is reproduced if a test over "
            f"the seeds supports each of its comparisons at p ≤ {ErrorRatio.level}, and is not reproduced at "
            "this scale if the test finds the opposite for one of them."
        )
    else:
        rule = (
            f"A test over seeds needs {ErrorRatio.enough_seeds} of them and these results have {seeds}, "
            "so every verdict is provisional. "
            "A comparison is decided only if the intervals over prompts of all "
            "one model's seeds lie apart from those of all the other's. A claim is reproduced if "
            "each of its comparisons goes its way, and is not reproduced at this scale if one goes "
            "against it."
        )
    return rule + (
        " A result below the paper's scale does not refute it." if scale != "paper" else ""
    )


def claim(report: plots.Report, text: str, *parts: ErrorRatio, withheld: str = "") -> None:
    """Record a claim, which holds if all its parts do and fails if any does, or say why it is `withheld`."""
    verdicts, seeds = {part.verdict for part in parts}, min(len(part.ratios) for part in parts)
    verdict = (
        "held" if verdicts == {"held"} else "failed" if "failed" in verdicts else "inconclusive"
    )
    judged = not withheld and report.results["provenance"]["scale"] != "smoke"
    verdict = verdict if judged else "inconclusive"
    report.results["claims"].append(
        {"claim": text, "verdict": verdict, "judged": judged, "seeds": seeds}
        | {"comparisons": [asdict(part) for part in parts] if judged else []}
    )
    words = "Not judged" if not judged else WORDING[verdict]
    if withheld:
        words += f", because {withheld}"
    elif judged and not seeds:
        words += ", with some models left out"
    elif judged and seeds < ErrorRatio.enough_seeds:
        words += f", on only {counted(seeds, 'seed')}"
    report.findings.append(f"{words}: {text}.")


def show_contrasts(report: plots.Report) -> None:
    """Add the comparisons behind the claims, as a section and as the table `comparisons`."""
    rows = [
        {key: part[key] for key in ("first", "second", "factor")}
        | {"seeds": len(ratios), "agree": int((ratios < part["factor"]).sum())}
        | {"ratio": stats.gmean(ratios), "least": ratios.min(), "greatest": ratios.max()}
        | {"p": part["p"], "verdict": part["verdict"], "claim": each["claim"]}
        for each in report.results["claims"]
        for part in each["comparisons"]
        if len(ratios := np.array(part["ratios"]))
    ]
    if not rows:
        return
    table = report.tables["comparisons"] = pd.DataFrame(rows)
    report.section(
        "The comparisons behind the claims",
        "Each row divides one model's error by another's, in the same seed and on the same prompts.",
    )
    shown = pd.DataFrame(
        {
            "first": table["first"],
            "second": table["second"],
            "error ratio": table["ratio"],
            "range": table.apply("{0.least:.3g} to {0.greatest:.3g}".format, axis=1),
            "below": table["factor"],
            "seeds that agree": table["agree"].astype(str) + " of " + table["seeds"].astype(str),
            "p": table["p"],
            "verdict": table["verdict"].map(WORDING).str.lower(),
        }
    )
    unused = {"range": table["seeds"].max() == 1, "below": (table["factor"] == 1).all()}
    shown = shown.drop(columns=[name for name, drop in unused.items() if drop])
    report.show(shown.drop_duplicates().dropna(axis=1, how="all"), columns=PAIR_COLUMNS)
