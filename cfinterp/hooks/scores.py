"""Scoring heads against attention relations. Patterns are reduced as they are made, not kept."""

import math
from collections.abc import Iterable

import pandas as pd
import torch
from jaxtyping import Float, Shaped
from torch import Tensor

from cfinterp.errors import require_choice
from cfinterp.hooks.collection import observe
from cfinterp.hooks.copying import copying_scores
from cfinterp.hooks.relations import TOKEN_KINDS, relation_masks, uniform_attention
from cfinterp.hooks.sites import check_heads
from cfinterp.hooks.tables import head_table
from cfinterp.models import Model
from cfinterp.models.lens import Lens
from cfinterp.models.running import Prompts, as_batch, chunks, is_causal, lens_of
from cfinterp.stats import ratio_interval
from cfinterp.tasks import Batch

COLUMNS = ["layer", "head", "kind", "query", "score", "low", "high", "chance"]


def head_scores(
    model: Model | Lens,
    batch: Prompts,
    kinds: str | Iterable[str] | None = None,
    *,
    attention_mask: Shaped[Tensor, "..."] | None = None,
    seed: int = 0,
) -> pd.DataFrame:
    """A row for each head and kind: layer, head, kind, query, score, low, high, chance.

    A score is the mean attention that the relation's queries put on its keys, with a 95% interval
    over prompts; `chance` is the score of uniform attention. Where a kind has several sets of
    queries, each head gets its best, named in `query`. `copying` is read from the weights and has
    no interval. A kind with no query in these prompts is left out, or is NaN if asked for.
    """
    prompts, lens = as_batch(model, batch, attention_mask), lens_of(model)
    check_heads(lens, None)
    known = list(dict.fromkeys([*(relation.kind for relation in prompts.relations), *TOKEN_KINDS]))
    reads_what_it_writes = lens.cfg.d_vocab_out in (lens.cfg.d_vocab, -1)
    if not prompts.inputs.is_floating_point() and reads_what_it_writes and is_causal(model):
        known.append("copying")
    wanted = known if kinds is None else [kinds] if isinstance(kinds, str) else list(kinds)
    for kind in wanted:
        require_choice("kind of score", kind, known)

    parts = [_attention_sums(model, chunk) for chunk in chunks(model, prompts, outputs=False)]
    tables = []
    for kind, query in parts[0]:
        attention, chance, count = map(
            torch.cat, zip(*(p[kind, query] for p in parts), strict=True)
        )
        if kind in wanted and (kinds is not None or count.any()):
            table = head_table(ratio_interval(attention, count, seed), "score")
            chance_level = (chance.sum() / count.sum()).item()
            tables.append(table.assign(kind=kind, query=query, chance=chance_level))
    if "copying" in wanted:
        scores = copying_scores(lens)
        table = head_table(torch.stack([scores, scores * math.nan, scores * math.nan]), "score")
        tables.append(table.assign(kind="copying", query="weights", chance=0.0))
    if not tables:
        return pd.DataFrame(columns=COLUMNS)
    ranked = pd.concat(tables, ignore_index=True).sort_values(
        "score", ascending=False, kind="stable"
    )
    best = ranked.drop_duplicates(["layer", "head", "kind"]).assign(
        order=lambda t: t.kind.map(wanted.index)
    )
    return best.sort_values(["order", "layer", "head"], ignore_index=True)[COLUMNS]


def _attention_sums(model: Model | Lens, chunk: Batch) -> dict[tuple[str, str], tuple[Tensor, ...]]:
    """For each relation and prompt: attention [layer, head], uniform attention, and queries."""
    masks = relation_masks(model, chunk)
    stacked = torch.stack(list(masks.values()), -1).flatten(1, 2).float()

    def on_keys(
        site: str, pattern: Float[Tensor, "batch head q k"]
    ) -> Float[Tensor, "batch head r"]:
        scored = pattern.float().where(chunk.real_tokens[:, None, :, None], 0)
        return (scored.flatten(2) @ stacked).cpu()

    keys = [("pattern", layer) for layer in range(lens_of(model).cfg.n_layers)]
    attention = torch.stack(list(observe(model, chunk, keys, on_keys).values()), 1)
    chance = on_keys("pattern", uniform_attention(model, chunk)[:, None])[:, 0]
    return {
        name: (attention[..., i], chance[:, i], mask.any(-1).sum(1).cpu())
        for i, (name, mask) in enumerate(masks.items())
    }
