"""Edge attribution on GPT-2: its speed against TransformerLens, its memory, and a known circuit."""

import resource
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import tyro
from jaxtyping import Float
from torch import Tensor

from benchmarks.timing import show, timed
from cfinterp import hooks, tasks
from cfinterp.models import load_pretrained

ENDS = ["source", "target", "input"]


def edge_scores(found: Any) -> pd.Series:
    """TransformerLens's edge scores under our names, summed over positions."""

    def name(node: Any) -> str:
        if node.kind in ("embed", "logits"):
            return "embed" if node.kind == "embed" else "output"
        return f"m{node.layer}" if node.head is None else f"a{node.layer}.{node.head}"

    rows = [
        (name(source), name(target), "" if target.head is None else target.kind[0], score)
        for (source, target), score in found.edge_scores.items()
    ]
    return pd.DataFrame(rows, columns=[*ENDS, "score"]).groupby(ENDS)["score"].sum()


def speed(pairs: int = 12, device: str = "auto") -> None:
    """Time EAP and TransformerLens 4's `attribution_patch`, on pairs of one length."""
    from transformer_lens.tools.analysis import EdgeAttributionConfig, attribution_patch

    model = load_pretrained("gpt2", device)
    table = tasks.indirect_objects(12 * pairs)[::12]
    prompts = hooks.text_pairs(model, table["clean"], table["corrupt"], " Tom", " Kate")
    right, wrong = map(model.to_single_token, (" Tom", " Kate"))

    def metric(logits: Float[Tensor, "1 pos vocab"]) -> Float[Tensor, ""]:
        return logits[0, -1, right] - logits[0, -1, wrong]

    model(prompts.base.inputs)
    fast, ours = timed(lambda: hooks.attribute(model, prompts, method="eap"))
    # It takes the gradient on its second set of prompts, so the roles and the sign are swapped.
    swapped = prompts.source.inputs, prompts.base.inputs
    slow, theirs = timed(
        lambda: attribution_patch(model, *swapped, metric, EdgeAttributionConfig("edge"))
    )
    scores = ours.set_index(ENDS)["score"]
    gap = scores.add(edge_scores(theirs)).abs().max(skipna=False)
    row = {"pairs": pairs, "ours, s": fast, "TransformerLens, s": slow, "ratio": slow / fast}
    show([row | {"largest score": scores.abs().max(), "largest gap": gap}], device)


def memory(pairs: int = 40) -> None:
    """The process's peak memory after EAP on some pairs, and then on ten times as many."""
    model, rows = load_pretrained("gpt2", "cpu"), []
    for size in (pairs, 10 * pairs):
        prompts = hooks.text_pairs(model, *tasks.indirect_objects(size).T.to_numpy())
        seconds, _ = timed(lambda: hooks.attribute(model, prompts, method="eap"))  # noqa: B023
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
        rows.append({"pairs": size, "seconds": seconds, "peak, MiB": peak})
    show(rows)


def greater_than(data: Path, /, device: str = "auto") -> None:
    """Attribute on rows 0 to 99 of Hanna et al.'s greater_than_data.csv, and test on 500 to 599."""
    model, table = load_pretrained("gpt2", device), pd.read_csv(data)
    years = torch.tensor([model.to_single_token(f"{year:02}") for year in range(100)])

    def task(rows: pd.DataFrame) -> tuple[tasks.Pairs, Any]:
        signs = (torch.arange(100) > torch.tensor(rows["label"].to_numpy())[:, None]) * 2 - 1

        def prob_diff(logits: Float[Tensor, "batch vocab"], batch: tasks.Batch) -> Tensor:
            return (logits.softmax(-1)[:, years] * signs.to(logits.device)[batch.rows]).sum(1)

        return hooks.text_pairs(model, rows["clean"], rows["corrupted"]), prob_diff

    search, (fresh, metric), rows = task(table[:100]), task(table[500:600]), []
    for method in ("eap-ig", "eap"):
        seconds, edges = timed(lambda: hooks.attribute(model, *search, method=method))  # noqa: B023
        found = hooks.faithfulness(model, fresh, edges.head(200), metric)
        rows.append(
            {"method": method, "seconds": seconds, "edges": len(edges), "kept": len(found.edges)}
            | {name: getattr(found, name) for name in ("value", "full", "empty", "score")}
            | {"random": found.random.value}
        )
    show(rows, device)


if __name__ == "__main__":
    commands = (speed, memory, greater_than)
    tyro.extras.subcommand_cli_from_dict(
        {command.__name__.replace("_", "-"): command for command in commands}
    )
