"""Describe every head without a hypothesis: entropy, distance, token roles and mean patterns."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from jaxtyping import Int
from torch import Tensor

from analyses._study import StudyOptions, launch
from analyses._subject import Subject, open_subject
from analyses._words import figure_of, head_name
from cfinterp import hooks, plots
from cfinterp.commands import working
from cfinterp.errors import require
from cfinterp.files import read_text
from cfinterp.models.running import as_batch, lens_of
from cfinterp.plots.attention import MAX_WEIGHTS
from cfinterp.tasks import Batch

MAX_TOKENS = 256
SAMPLE = """\
The ferry left at dawn, and by noon the island was a grey line behind us.
When Mara lent her bicycle to Tom, Tom promised to bring it back before dark.
Salt lowers the freezing point of water, which is why roads are salted in winter.
The keys that the caretaker hung beside the door were gone the next morning.
If the test fails, read the log first; the log usually names the cause.
She counted the coins twice, wrote the total in a notebook, and locked the drawer.
Nobody knew who had planted the orchard, but everybody picked its apples.
A small boat, a large debt and a bad map were all that the captain left.
"""


@dataclass(frozen=True, kw_only=True)
class Options(StudyOptions):
    """Options of this study."""

    model: str = "regression"
    """A bundled run, a run folder, or a Hugging Face id."""
    n: int | None = None
    """For a run, the size of the prompts. Its task has a default."""
    text: Path | None = None
    """For a pretrained model, a file with one prompt a line. By default, eight sample sentences."""


def study(options: Options) -> plots.Report:
    """Run the study."""
    text = SAMPLE if options.text is None else read_text(options.text, max_bytes=2**20)
    subject = open_subject(options.model, options)
    if subject.run:
        require(options.text is None, "--text is for pretrained models; a run has its own task.")
        n = subject.task.typical_n if options.n is None else options.n
        batch = subject.task.sample(256, options.seed, n)
        roles, source = subject.task.roles(batch), f"256 prompts of size {n}"
    else:
        require(
            options.n is None, "--n is for runs; give a pretrained model its prompts with --text."
        )
        batch = _text_batch(subject, text)
        roles = _text_roles(subject, batch)
        source = f"{len(batch)} lines of {options.text or 'built-in sample text'}"

    working("Describing heads")
    summary = hooks.describe_attention(subject.model, batch, roles, seed=options.seed)
    heads, between = summary.heads, summary.roles.dropna(subset="attention")
    report = plots.Report("Attention patterns", f"{subject}; {source}")
    report.tables |= {"heads": heads, "roles": summary.roles}

    maps = []
    for measure, unit in (("entropy", "bits"), ("distance", "tokens")):
        rows = heads[heads["measure"] == measure].sort_values("value")
        least, most = rows.iloc[0], rows.iloc[-1]
        report.findings.append(
            f"Attention {measure} runs from {figure_of(least, 'value')} {unit} in head "
            f"{head_name(least)} to {figure_of(most, 'value')} in head {head_name(most)}; uniform "
            f"attention gives {least['chance']:.3g}."
        )
        report.results[measure] = {"least": least.to_dict(), "most": most.to_dict()}
        maps.append(plots.heatmap(rows.rename(columns={"value": unit}), unit, title=measure))
    report.section(
        "How sharp, and how far?",
        "The entropy of a query's attention, and the mean distance to the keys that it attends to.",
        *maps,
    )

    between = between.assign(lead=between["attention"] - between["chance"])
    favourites = between.sort_values("lead", ascending=False).drop_duplicates(["layer", "head"])
    first = favourites.iloc[0]
    report.findings.append(
        f"The strongest preference between roles is head {head_name(first)}'s, from "
        f"{first['query_role']} to {first['key_role']}: {figure_of(first, 'attention'):.2f} of its "
        f"attention, against {first['chance']:.2f} by chance."
    )
    report.section(
        "Which tokens attend to which?",
        "The share of attention that queries of one role put on keys of another, for the heads "
        "that depart most from uniform attention. roles.csv has every head.",
        plots.heatmap(
            favourites.head(12)[["layer", "head"]]
            .merge(between)
            .pipe(lambda rows: rows.assign(name="head " + rows.apply(head_name, axis=1))),
            "attention",
            x="key_role",
            y="query_role",
            panel="name",
            limits=(0.0, 1.0),
        ),
    )
    top = favourites.head(8).assign(head=lambda rows: rows.apply(head_name, axis=1))
    report.show(
        top[["head", "query_role", "key_role", "attention", "low", "high", "chance"]], printed=True
    )

    cfg = lens_of(subject.model).cfg
    reached = int(batch.real_tokens.any(0).sum())
    shown = min(reached, math.isqrt(MAX_WEIGHTS // (cfg.n_layers * cfg.n_heads)))
    report.section(
        "Mean patterns",
        f"Each head's attention by position, averaged over the prompts, for {shown} of "
        f"{reached} positions. What depends on content is blurred; what depends on position stays.",
        plots.attention_map(
            summary.mean_patterns[..., :shown, :shown],
            start=(int(first["layer"]), int(first["head"])),
        ),
    )
    return report


def _text_batch(subject: Subject, text: str) -> Batch:
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    require(lines, "The text file is empty. Put one prompt on each line.")
    batch = as_batch(subject.model, lines)
    require(
        batch.length <= MAX_TOKENS,
        f"A line has {batch.length} tokens and the limit is {MAX_TOKENS}. Split it into several.",
    )
    return batch


def _text_roles(subject: Subject, batch: Batch) -> tuple[list[str], Int[Tensor, "batch pos"]]:
    tokenizer = lens_of(subject.model).tokenizer

    def role(token: int) -> int:
        if token in tokenizer.all_special_ids:
            return 3
        return 1 if any(letter.isalnum() for letter in tokenizer.decode([token])) else 2

    ids = torch.tensor([[0, *map(role, row[1:])] for row in batch.inputs.tolist()])
    return ["first", "word", "punctuation", "special"], ids


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command."""
    launch("attention_patterns", Options, study, arguments)


if __name__ == "__main__":
    main()
