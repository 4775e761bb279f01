"""Scoring heads against attention relations. Patterns are reduced as they are made, not kept."""

import math
from collections.abc import Iterable

import pandas as pd
import torch
from jaxtyping import Bool, Float, Shaped
from torch import Tensor

from cfinterp import arguments
from cfinterp.errors import require_choice
from cfinterp.hooks.attention.copying import copying_scores, has_copying_score
from cfinterp.hooks.attention.relations import TOKEN_KINDS, relation_masks, uniform_attention
from cfinterp.hooks.attention.tables import head_table
from cfinterp.hooks.core.engine import observe
from cfinterp.hooks.core.repeats import pooled
from cfinterp.hooks.core.sites import check_heads, check_sites
from cfinterp.models import Adapter, Model
from cfinterp.models.prompts import Prompts, check_tokens
from cfinterp.models.read_in import token_ids
from cfinterp.models.seam.anatomy import without_hooks
from cfinterp.models.seam.lens import Lens
from cfinterp.stats import share_interval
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
    """Score every head on attention relations, such as induction or abduction.

    A score is the mean attention that a relation's queries put on its keys. Where a kind has
    several sets of queries, each head gets its best one. `copying` is read from the weights.

    Args:
        model: `run.model`, or a TransformerLens model.
        batch: A task's batch, token ids or texts.
        kinds: The relations to score. By default they are the task's own, `previous_token`,
            `duplicate_token`, `induction` and `copying`, where the prompts have a query for them.
        attention_mask: For token ids, 0 at padding.
        seed: Has no effect, since these intervals draw nothing at random.

    Returns:
        One row per head and kind: layer, head, kind, query, score, low, high, chance. The interval
        is 95%, over prompts, and `chance` is the score of uniform attention. The score is NaN for a
        kind that was asked for and has no query.

    Example:
        >>> import cfinterp
        >>> from cfinterp import hooks
        >>> run = cfinterp.load("regression")
        >>> scores = hooks.head_scores(run.model, run.task.sample(32, n=8), "abduction")
        >>> scores.nlargest(1, "score")[["layer", "head", "query"]].values.tolist()
        [[1, 0, 'index']]
    """
    adapter = Adapter(model)
    prompts = adapter.as_batch(batch, attention_mask)
    check_heads(adapter, None)
    check_sites(adapter, ["pattern"])
    known = list(dict.fromkeys([*(relation.kind for relation in prompts.relations), *TOKEN_KINDS]))
    if has_copying_score(adapter):
        known.append("copying")
    wanted = arguments.names(known if kinds is None else kinds)
    for kind in wanted:
        require_choice("kind of score", kind, known)

    check_tokens(token_ids(prompts), adapter.n_ctx, adapter.d_vocab)
    visible = adapter.visible_keys(prompts.length)
    parts = [_attention_sums(adapter, c, visible) for c in adapter.chunks(prompts, outputs=False)]
    tables = []
    for kind, query in parts[0]:
        attention, chance, count = map(
            torch.cat, zip(*(p[kind, query] for p in parts), strict=True)
        )
        if kind in wanted and (kinds is not None or count.any()):
            table = head_table(share_interval(*pooled([prompts], attention, count)), "score")
            chance_level = (chance.sum(0) / count.sum()).double().numpy().repeat(adapter.n_heads)
            tables.append(table.assign(kind=kind, query=query, chance=chance_level))
    if "copying" in wanted:
        with adapter.state.running(None), without_hooks(adapter.lens):  # it runs the norms
            scores = copying_scores(adapter.lens)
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


def _attention_sums(
    adapter: Adapter, chunk: Batch, visible: Bool[Tensor, "layer pos pos"]
) -> dict[tuple[str, str], tuple[Tensor, ...]]:
    """For each relation and prompt: attention [layer, head], uniform attention, and queries."""
    masks = relation_masks(adapter, chunk)
    stacked = torch.stack(list(masks.values()), -1).flatten(1, 2).float()

    def on_keys(
        site: str, pattern: Float[Tensor, "batch head q k"]
    ) -> Float[Tensor, "batch head r"]:
        scored = pattern.float().where(chunk.real_tokens[:, None, :, None], 0)
        return (scored.flatten(2) @ stacked).cpu()

    keys = [("pattern", layer) for layer in range(adapter.n_layers)]
    attention = torch.stack(list(observe(adapter, chunk, keys, on_keys).values()), 1)
    chance = on_keys("pattern", uniform_attention(visible, chunk))
    return {
        name: (attention[..., i], chance[..., i], mask.any(-1).sum(1).cpu())
        for i, (name, mask) in enumerate(masks.items())
    }
