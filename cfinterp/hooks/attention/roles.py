"""Naming each head after the strongest attention relation that it shows."""

import itertools

import pandas as pd
from jaxtyping import Bool, Int
from torch import Tensor

from cfinterp.hooks.attention.relations import TOKEN_KINDS
from cfinterp.hooks.attention.scores import head_scores
from cfinterp.hooks.core.sites import check_heads
from cfinterp.models import Adapter, Model
from cfinterp.models.prompts import Prompts
from cfinterp.models.seam.lens import Lens
from cfinterp.tasks import Pairs
from cfinterp.tasks.batch import Relation

NAMED = 0.2
"""A head is named after a relation only if it is this far above chance."""
NARROW = 0.75
"""The weight of a relation between two positions, which may be one case of a general relation."""


def head_roles(model: Model | Lens, batch: Prompts, *, seed: int = 0) -> pd.DataFrame:
    """Name each head after the attention relation in which it is furthest above chance.

    The candidates are the kinds of `head_scores`, and attention from one named position to
    another, such as `query_to_index`. The second sort must lead by a third, since it may be one
    case of the first, and a previous-token head is never named after two neighbouring tokens. A role
    says where a head looks, and is no evidence that the model uses it.

    Args:
        model: `run.model`, or a TransformerLens model.
        batch: The prompts. Pairs of texts get up to three more named positions: `changed`, the first
            token in which a pair differs, and `answer` and `wrong`, where those first occur.
        seed: Has no effect, since these intervals draw nothing at random.

    Returns:
        One row per head: layer, head, role, score, low, high, chance. A head that is nowhere 0.2
        above chance has the role "other" and no score.

    Example:
        >>> import cfinterp
        >>> from cfinterp import hooks
        >>> run = cfinterp.load("regression")
        >>> roles = hooks.head_roles(run.model, run.task.sample(32, n=8))
        >>> roles.set_index(["layer", "head"])["role"][[(0, 0), (1, 0), (3, 3)]].tolist()
        ['previous_token', 'abduction', 'query_to_index']
    """
    adapter = Adapter(model)
    prompts = adapter.as_batch(batch)
    places = dict(prompts.positions)
    if isinstance(batch, Pairs) and prompts.task is None and prompts.inputs.ndim == 2:
        for name, at in _landmarks(batch).items():
            if not any(at.equal(known) for known in places.values()):
                places.setdefault(name, at)
    single = [name for name, at in places.items() if at[0].numel() == 1]
    between = [Relation(f"{a}_to_{b}", a, b) for a, b in itertools.permutations(single, 2)]
    relations = (*prompts.relations, *between)
    kinds = dict.fromkeys([*(relation.kind for relation in relations), *TOKEN_KINDS])
    scored = prompts.replace(positions=places, relations=relations)
    scores = head_scores(model, scored, kinds).rename(columns={"kind": "role"})
    excess = scores["score"] - scores["chance"]
    narrow = scores["role"].isin([relation.kind for relation in between])
    ranked = scores.assign(strength=excess.where(~narrow, NARROW * excess))[excess >= NAMED]
    adjacent = [
        kind for kind, a, b in between if _follows(places[a].flatten(), places[b].flatten())
    ]
    previous = ranked["role"].eq("previous_token").groupby([ranked["layer"], ranked["head"]])
    ranked = ranked[~(ranked["role"].isin(adjacent) & previous.transform("any"))]
    best = ranked.sort_values("strength", kind="stable").drop_duplicates(
        ["layer", "head"], keep="last"
    )
    heads = pd.DataFrame(check_heads(adapter, None), columns=["layer", "head"])
    table = heads.merge(best, how="left").fillna({"role": "other"})
    return table[["layer", "head", "role", "score", "low", "high", "chance"]]


def _follows(query: Int[Tensor, " batch"], key: Int[Tensor, " batch"]) -> bool:
    return bool(((query == key + 1) | (query < 0) | (key < 0)).all())


def _landmarks(pairs: Pairs) -> dict[str, Int[Tensor, " batch"]]:
    """The positions that any pair of token prompts has, where most of the prompts have them."""
    base = pairs.base
    found = {"changed": base.inputs != pairs.source.inputs}
    for name, tokens in (("answer", base.targets), ("wrong", base.wrong_targets)):
        if tokens is not None and tokens[0].numel() == 1:
            found[name] = (base.inputs == tokens.view(-1, 1)) & base.real_tokens
    return {name: _first(at) for name, at in found.items() if at.any(1).float().mean() > 0.5}


def _first(at: Bool[Tensor, "batch pos"]) -> Int[Tensor, " batch"]:
    return at.int().argmax(1).where(at.any(1), -1)
