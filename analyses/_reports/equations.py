"""A model's algorithm in words and in one picture, computed from the equations of its sites."""

import itertools
import math
import re
from collections.abc import Iterator
from typing import Any

import pandas as pd

from analyses._reports.words import listed
from cfinterp import plots
from cfinterp.experiments import Explanation
from cfinterp.experiments.equations.accounts import rounded
from cfinterp.experiments.equations.terms import Factor, Term
from cfinterp.plots.algorithms import equation_grid
from cfinterp.plots.style import plain

CLOSE, LINE = 0.9, 30
"""The `explained` that a source needs to be shown first, and the characters in a line of the picture."""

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
_PLACE = ["source", "position", "layer", "part"]


def shown_sites(found: Explanation) -> pd.DataFrame:
    """For each site that anything crosses, the first source that is explained closely, or the best."""
    sites = found.sites[found.sites["status"] != "nothing crosses"].fillna({"part": ""})
    ranked = sites.assign(rank=-sites["explained"].clip(upper=CLOSE)).sort_values(
        "rank", kind="stable"
    )
    return (
        ranked.drop_duplicates(_PLACE[1:]).drop(columns="rank").sort_values("layer", kind="stable")
    )


def shown_terms(found: Explanation) -> pd.DataFrame:
    """The terms of those sites, where their equations can be trusted."""
    terms = found.terms[found.terms["trusted"]].fillna({"part": ""})
    return shown_sites(found)[_PLACE].merge(terms, on=_PLACE)


def story(found: Explanation) -> list[str]:
    """What each token carries, where products are formed, and how far values are centred."""
    terms = shown_terms(found)
    if terms.empty:
        return ["No equation in the task's quantities explains what crosses any site."]
    terms = terms.assign(factors=[found.factors[term] for term in terms["term"]])
    order = found.sites["position"].unique()
    tokens = [(p, terms[terms["position"] == p]) for p in order if (terms["position"] == p).any()]
    carried = " ".join(_carried(position, rows) for position, rows in tokens)
    products = [text for position, rows in tokens for text in _products(position, rows)]
    formed = ["The model multiplies " + "; ".join(products) + "."] * bool(products)
    return [carried, *formed, *_centring(terms)]


def show(report: plots.Report, found: Explanation) -> None:
    """Add the picture."""
    terms, cells = shown_terms(found), []
    for (position, layer), sites in shown_sites(found).groupby(["position", "layer"]):
        here = terms[(terms["position"] == position) & (terms["layer"] == layer)]
        lines = [
            line for part, rows in here.groupby("part") for line in _lines(found, str(part), rows)
        ]
        best = sites[sites["status"] == "explained"]
        figures = ", ".join(f"{each:z.2f}" for each in (best if lines else sites)["explained"])
        note = figures if lines else f"unexplained ({figures})"
        cells.append({"position": position, "layer": layer, "lines": lines, "note": note})
    table = pd.DataFrame(cells, columns=["position", "layer", "lines", "note"])
    positions, layers = list(found.sites["position"].unique()), found.sites["layer"].max() + 1
    text = PICTURE if terms["coefficient"].notna().any() else _PICTURE_OF_CLASSES
    text = _PICTURE_OF_LOGITS if terms["term"].eq("1").any() else text
    report.section("What each site carries", text, equation_grid(table, positions, layers))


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


def show_tables(report: plots.Report, found: Explanation) -> None:
    """Add the equations behind the picture, and the terms that are in doubt."""
    report.section(
        "The equations",
        "The picture shows each site under the first kind of source that is explained to "
        f"{CLOSE}, or else under the best. " + " ".join(found.notes),
    )
    sites = found.sites[found.sites["status"] != "nothing crosses"]
    columns = [*_PLACE, "size", "explained", "low", "high", "equation"]
    report.show(sites[columns].dropna(axis=1, how="all").round(3), columns=COLUMNS)
    terms = shown_terms(found)
    doubtful = terms[(terms["rivals"] != "") | (terms["stability"] < 0.8)]
    if len(doubtful):
        report.paragraph("Other terms could stand in for these terms of the picture.")
        columns = ["position", "layer", "term", "stability", "rivals"]
        report.show(doubtful[columns].dropna(axis=1, how="all"), columns=COLUMNS)


def _carried(position: str, terms: pd.DataFrame) -> str:
    layers = [(layer, _crossing(rows)) for layer, rows in terms.groupby("layer")]
    spans = []
    for what, same in itertools.groupby(layers, key=lambda each: each[1]):
        numbers = [str(layer) for layer, _ in same]
        spans.append(f"{what} after layer{'s' * (len(numbers) > 1)} {listed(numbers)}")
    return f"The {position} token carries {', then '.join(spans)}."


def _crossing(terms: pd.DataFrame) -> str:
    """The sum that is already computed, and then what will only be used later."""
    done, waiting = dict[frozenset[str], tuple[bool, int, str]](), dict[str, frozenset[str]]()
    for row in terms.sort_values("share", ascending=False).itertuples():
        names = frozenset(factor.quantity for factor in row.factors)
        crossing = [f.pointer or f.quantity for f in row.factors if f.origin != "base"]
        if not math.isnan(row.coefficient) and crossing and _is_done(row.factors):
            done[names] = row.coefficient < 0, len(crossing), "·".join(crossing)
        elif crossing:
            waiting[
                "×".join(crossing) if row.factors[0].origin == "same" else "·".join(crossing)
            ] = names
    said = list(done.values())[: 3 if len(done) <= 3 else 2]
    total = " ".join(f"{'−' if minus else '+'} {name}" for minus, _, name in sorted(said))
    total = total.removeprefix("+ ") + " with further terms" * (len(said) < len(done))
    total += " (partly formed)" * any(names in done for names in waiting.values())
    return listed([total] * bool(done) + [name for name, own in waiting.items() if own not in done])


def _is_done(factors: Term) -> bool:
    return all(factor.origin == "source" for factor in factors)


def _products(position: str, terms: pd.DataFrame) -> Iterator[str]:
    """For each product, how much of it is formed after each layer, by the terms' coefficients."""
    terms = terms[terms["coefficient"].notna()]
    keys = [(r.part, *sorted(f.quantity for f in r.factors)) for r in terms.itertuples()]
    for key in dict.fromkeys(keys):
        own = terms[[each == key for each in keys]]
        done = own["factors"].map(_is_done)
        late = {f.quantity for factors in own["factors"] for f in factors if f.origin == "base"}
        weights = own["coefficient"].abs()
        shares = (weights * done).groupby(own["layer"]).sum() / weights.groupby(own["layer"]).sum()
        steps = shares.diff().fillna(shares)
        if late and done.any() and (steps > -0.05).all():
            where = [f"layer {layer} ({step:.0%})" for layer, step in steps.items() if step > 0.05]
            rest = "·".join(name for name in key[1:] if name not in late)
            yield f"{'·'.join(sorted(late))} into {rest} at the {position} token in {listed(where)}"


def _centring(terms: pd.DataFrame) -> Iterator[str]:
    """Where a site holds v_z less a multiple of v_mean, that multiple says how far v_z is centred."""
    for _, rows in terms.groupby(_PLACE[1:]):
        coefficients, row = dict(zip(rows["term"], rows["coefficient"], strict=True)), rows.iloc[0]
        for term, own in coefficients.items():
            name = re.fullmatch(r"source\.(\w+)_z", term)
            if name and 0 < (part := -coefficients.get(f"source.{name[1]}_mean", 0) / own) < 1.25:
                yield (
                    f"After layer {row['layer']} at the {row['position']} token, what is left of "
                    f"example z (its noise) is {part:.0%} centred: that share of {name[1]}_mean "
                    f"is taken off {name[1]}_z."
                )


def _lines(found: Explanation, part: str, terms: pd.DataFrame) -> list[str]:
    pieces = [f"{plain(part)}:"] * bool(part)
    for number, row in enumerate(terms.to_dict("records")):
        pieces.append(_piece(found.factors[row["term"]], row, first=not number))
    lines = [""]
    for piece in pieces:
        if lines[-1] and len(re.sub("<.*?>", "", lines[-1] + piece)) > LINE:
            lines.append("")
        lines[-1] = f"{lines[-1]} {piece}".strip()
    return lines


def _piece(factors: Term, row: dict[str, Any], first: bool) -> str:
    if math.isnan(coefficient := row["coefficient"]):
        return "and " * (not first) + plain(factors[0].quantity)
    sign = "− " if coefficient < 0 else "+ " * (not first)
    return " ".join([sign + rounded(abs(coefficient)), *map(_symbol, factors)])


def _symbol(factor: Factor) -> str:
    """A factor as mathematics, with what follows an underscore as a subscript."""
    name = plain(factor.quantity)
    if factor.origin == "same":
        return f"same({name})"
    if factor.origin == "pointer" and re.fullmatch(rf"[^\W_]+_{re.escape(factor.pointer)}", name):
        return f"<i>{name.partition('_')[0]}</i>[<i>{plain(factor.pointer)}</i>′]"
    mark = "′" * (factor.origin == "source")
    if simple := re.fullmatch(r"([^\W_])_(\w+)", name):
        text = f"<i>{simple[1]}</i>{mark}<sub>{simple[2].replace('_', '→')}</sub>"
    else:
        text = f"<i>{name}</i>{mark}"
    return text + f"[{plain(factor.pointer)}′]" * bool(factor.pointer)
