"""A model's algorithm in a few sentences, computed from the equations of its sites."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence

import pandas as pd

from cfinterp.experiments.equations.terms import Term, parsed


def story(terms: pd.DataFrame, positions: Sequence[str]) -> list[str]:
    """What each token carries, where products are formed, and how far values are centred."""
    terms = terms[~(terms["stability"] < 0.5)]  # most resamples put something else in their place
    if terms.empty:
        return ["No equation in these quantities explains a named token of the residual stream."]
    terms = terms.assign(factors=terms["term"].map(parsed), part=terms["part"].fillna(""))
    tokens = [
        (f"{position} token" + (f", for the {part}," if part else ""), rows)
        for position in positions
        for part, rows in terms[terms["position"] == position].groupby("part")
    ]
    carried = " ".join(_carried(token, rows) for token, rows in tokens)
    products = [text for token, rows in tokens for text in _products(token, rows)]
    formed = ["The model multiplies " + "; ".join(products) + "."] if products else []
    return [carried, *formed, *_centring(terms)]


def _carried(token: str, terms: pd.DataFrame) -> str:
    layers = [(layer, _crossing(rows)) for layer, rows in terms.groupby("layer")]
    spans = []
    for what, same in itertools.groupby(layers, key=lambda each: each[1]):
        numbers = [str(layer) for layer, _ in same]
        spans.append(f"{what} after layer{'s' if len(numbers) > 1 else ''} {_listed(numbers)}")
    return f"The {token} carries {', then '.join(spans)}."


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
    total = total.removeprefix("+ ") + (" with further terms" if len(said) < len(done) else "")
    total += " (partly formed)" if any(names in done for names in waiting.values()) else ""
    apart = [name for name, own in waiting.items() if own not in done]
    return _listed([total, *apart] if done else apart)


def _is_done(factors: Term) -> bool:
    return all(factor.origin == "source" for factor in factors)


def _products(token: str, terms: pd.DataFrame) -> Iterator[str]:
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
            firsts = [0, *(layer + 1 for layer in steps.index[:-1])]  # a layer may be unexplained
            where = [
                (f"layer {layer}" if layer == first else f"layers {first} to {layer}")
                + f" ({step:.0%})"
                for first, (layer, step) in zip(firsts, steps.items(), strict=True)
                if step > 0.05
            ]
            rest = "·".join(name for name in key[1:] if name not in late)
            yield f"{'·'.join(sorted(late))} into {rest} at the {token} in {_listed(where)}"


def _centring(terms: pd.DataFrame) -> Iterator[str]:
    """Where a site holds v_z less a multiple of v_mean, that multiple says how far v_z is centred."""
    for _, rows in terms.groupby(["position", "layer", "part"]):
        coefficients, row = dict(zip(rows["term"], rows["coefficient"], strict=True)), rows.iloc[0]
        for term, own in coefficients.items():
            name = re.fullmatch(r"source\.(\w+)_z", term)
            if name and 0 < (part := -coefficients.get(f"source.{name[1]}_mean", 0) / own) < 1.25:
                yield (
                    f"After layer {row['layer']} at the {row['position']} token, what is left of "
                    f"example z (its noise) is {part:.0%} centred: that share of {name[1]}_mean "
                    f"is taken off {name[1]}_z."
                )


def _listed(words: Iterable[str]) -> str:
    *most, last = list(words) or [""]
    return f"{', '.join(most)} and {last}" if most else last
