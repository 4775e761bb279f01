"""The sections of a report that show a model's equations."""

from cfinterp import plots
from cfinterp.experiments import Explanation

PICTURE = (
    "Each box gives the change in the model's output when the residual stream at that token, after "
    "that layer, is taken from another prompt, the source. A prime marks a quantity of the source, "
    "and so shows what crosses the site: b x′ means that x crosses and is multiplied by b later, "
    "b′ x′ that the product is already there, and y[z′] that the index z crosses and y is looked up "
    "later. Each term is less its value on the base prompt. The small figure is the share of the "
    "change that the equation explains. Nothing crosses where there is no box."
)
COLUMNS = {
    "size": "The swap's effect on the output, as a share of the difference between whole prompts.",
    "explained": "The share of the swap's effect that the equation predicts, on pairs that did not "
    "choose its terms.",
    "equation": "What the swap does to the output. source.q is the source's q, q(source.z) is the "
    "base's q at the source's z, and same(q) is 1 if both have the same q and -1 if not.",
    "stability": "The share of resamples in which the term is chosen again.",
    "rivals": "Terms that fit no worse in this one's place, so that the swaps cannot tell them apart.",
}
_PICTURE_OF_CLASSES = (
    "Each box names the fewest variables whose swap predicts the model's answer when the residual "
    "stream at that token, after that layer, is taken from another prompt. The small figure is 1 "
    "less the answers that are predicted wrongly, as a share of those that the swap changes. "
    "Nothing crosses where there is no box."
)
_PICTURE_OF_LOGITS = (
    "Each box gives the logit of the right answer less that of its rival, when the residual stream "
    "at that token, after that layer, is taken from another prompt, the source. same(q) is 1 if the "
    "source has the same q and −1 if not, so it shows that q crosses the site. The small figure is "
    "the share of the variance that the equation explains. Nothing crosses where there is no box."
)


def show(report: plots.Report, found: Explanation) -> None:
    """Add the picture."""
    text = PICTURE if found.terms["coefficient"].notna().any() else _PICTURE_OF_CLASSES
    text = _PICTURE_OF_LOGITS if found.terms["term"].eq("1").any() else text
    report.section("What each site carries", text, plots.equations(found))


def show_tables(report: plots.Report, found: Explanation) -> None:
    """Add the equations behind the picture, and the terms that are in doubt."""
    report.section(
        "The equations",
        "The picture shows each site under the first kind of source that is explained to "
        "0.9, or else under the best. " + " ".join(found.notes),
    )
    sites = found.sites[found.sites["status"] != "nothing crosses"]
    columns = [
        "source",
        "position",
        "layer",
        "part",
        "size",
        "explained",
        "low",
        "high",
        "equation",
    ]
    report.show(sites[columns].dropna(axis=1, how="all").round(3), columns=COLUMNS)
    terms = found.terms.query("shown and trusted")
    doubtful = terms[(terms["rivals"] != "") | (terms["stability"] < 0.8)]
    if len(doubtful):
        report.paragraph("Other terms could stand in for these terms of the picture.")
        columns = ["position", "layer", "term", "stability", "rivals"]
        report.show(doubtful[columns].dropna(axis=1, how="all"), columns=COLUMNS)
