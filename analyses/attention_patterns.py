"""Describe every head without a hypothesis: entropy, distance, token roles and mean patterns."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from jaxtyping import Int
from torch import Tensor

from analyses._reports.glossary import score_name
from analyses._reports.introduction import token_row
from analyses._reports.study import NameOrModel, StudyOptions, launch, run_study
from analyses._reports.subject import Subject, open_subject, require_heads
from analyses._reports.words import figure_of, head_name, heads_of, named_heads
from cfinterp import hooks, plots
from cfinterp.commands import announce
from cfinterp.errors import require
from cfinterp.files import read_text
from cfinterp.models import Adapter
from cfinterp.tasks import Batch

MAX_TOKENS = 256
SHOWN_WEIGHTS = 3_000_000
"""About the most attention weights that one explorer of the report shows."""
SAMPLE = Path(__file__).parent / "stored" / "text_sample.txt"
FEW_LINES = 32


@dataclass(frozen=True, kw_only=True)
class Options(StudyOptions):
    """Options of this study."""

    model: NameOrModel = "regression"
    """A bundled run, a run folder, or a Hugging Face id."""
    n: int | None = None
    """For a run, the size of the prompts. Its task has a default."""
    text: Path | None = None
    """For a pretrained model, a file with one prompt a line. By default, 32 sample sentences."""


def analyse(model: NameOrModel = "regression", **options: Any) -> plots.Report:
    """Describe every attention head of a model, without a hypothesis.

    Args:
        model: A `Run` or a TransformerLens model, or a bundled run's name, a run folder or a
            Hugging Face id.
        **options: Any field of `Options`, such as `n` or `text`.

    Returns:
        The report, with the tables `heads` and `roles`. For a text model, `sink` has each head's
        attention on the first token and `head_scores` its scores on repeated random tokens.
    """
    return run_study(Options, study, model=model, **options)


def study(options: Options) -> plots.Report:
    """Run the study."""
    text = read_text(options.text or SAMPLE, max_bytes=2**20)
    subject = open_subject(options.model, options)
    require_heads(subject)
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

    announce("Describing heads")
    summary = hooks.describe_attention(subject.model, batch, roles, seed=options.seed)
    report = subject.report("Attention patterns", source, with_task=False)
    if not subject.run:
        report.introduce(
            "The model reads lines of text, as tokens like these from the start of the first line.",
            token_row(subject.labels(batch), [roles[0][role] for role in roles[1][0]]),
        )
    report.introduce(
        "This report describes every attention head without a hypothesis: how sharply it attends, "
        "how far back, and between which kinds of token. It shows where heads look, and not whether "
        "the model needs them."
    )
    if len(batch) < FEW_LINES:
        report.warn(
            f"The text has fewer than {FEW_LINES} lines ({len(batch)}). Intervals are over lines, so "
            "they may be too narrow."
        )
    report.tables |= {"heads": summary.heads, "roles": summary.roles}
    between, scores = summary.roles.dropna(subset="attention"), {"": summary.heads}
    between = between[between.groupby("key_role")["chance"].transform("max") > 0]
    _spread(report, summary.heads)
    if subject.run:
        start = positional = _roles(report, between)
        prompts = subject.task.sample(
            2, options.seed, min(subject.task.sizes, key=lambda size: abs(size - 8))
        )
    else:
        scores = {"repeated": _induction(report, subject, options.seed), **scores}
        scores["first token"] = _sink(report, subject, batch, options.seed)
        _roles(report, between.query("query_role != 'first' and key_role != 'first'"))
        start, positional = (
            heads_of(scores["repeated"].query(f"kind == '{kind}'").nlargest(1, "score"))[0]
            for kind in ("induction", "previous_token")
        )
        prompts = _shown_lines(subject, text)
    report.section(
        "Explore the attention",
        f"Every head on {len(prompts)} prompts. "
        + (
            "The first is a line written twice, on which induction heads show. "
            if not subject.run
            else ""
        )
        + "Click a thumbnail, or a cell of a map of layers and heads above, to open that head.",
        plots.attention_explorer(
            subject.model, prompts, scores=scores, start=start, seed=options.seed
        ),
    )
    reached = int(batch.real_tokens.any(0).sum())
    shown = min(reached, _longest(subject, 1))
    report.section(
        "Mean patterns",
        "Each head's attention by position, averaged over the prompts"
        + (f", for the first {shown} of {reached} positions" if shown < reached else "")
        + ". What depends on content is blurred, and what depends on position stays.",
        plots.Explorer.from_patterns(
            summary.mean_patterns[..., :shown, :shown], scores=scores, start=positional
        ),
    )
    return report


def _spread(report: plots.Report, heads: pd.DataFrame) -> None:
    maps = []
    for measure, unit in (("entropy", "bits"), ("distance", "tokens")):
        rows = heads[heads["measure"] == measure].sort_values("value")
        least, most = rows.iloc[0], rows.iloc[-1]
        report.findings.append(
            f"Attention {measure} runs from {figure_of(least, 'value')} {unit} in head "
            f"{head_name(least)} to {figure_of(most, 'value')} in head {head_name(most)}. Uniform "
            f"attention gives {least['chance']:.3g}."
        )
        report.results[measure] = {"least": least.to_dict(), "most": most.to_dict()}
        maps.append(plots.heatmap(rows.rename(columns={"value": unit}), unit, title=measure))
    report.define(
        {
            "entropy": "How spread out a token's attention is. 0 bits is all of it on one token.",
            "distance": "How many tokens away the attention goes, on average.",
        }
    )
    report.section(
        "How sharp, and how far?", "Each cell is one head's mean over all tokens.", *maps
    )


def _induction(report: plots.Report, subject: Subject, seed: int) -> pd.DataFrame:
    kinds, task = ["induction", "previous_token", "duplicate_token"], subject.task
    scores = hooks.head_scores(subject.model, task.sample(32, seed), kinds, seed=seed)
    report.tables["head_scores"] = scores
    top = scores[scores["kind"] == "induction"].nlargest(5, "score")
    listed = ", ".join(f"{head_name(row)} ({row['score']:.2f})" for _, row in top.iterrows())
    report.findings.append(
        f"The highest induction scores are those of heads {listed}. Chance is {top['chance'].max():.3f}."
    )
    report.section(
        "Which heads follow a repeat?",
        f"Scores on 32 prompts in which {task.typical_n} random tokens occur twice.",
        plots.heatmap(
            scores.assign(kind=scores["kind"].map(score_name)), panel="kind", limits=(0.0, 1.0)
        ),
    )
    return scores


def _sink(report: plots.Report, subject: Subject, batch: Batch, seed: int) -> pd.DataFrame:
    rows = hooks.describe_attention(subject.model, batch, seed=seed).roles
    rows = rows.query("query_role == 'other' and key_role == 'first'")
    sink = report.tables["sink"] = rows.drop(columns=["query_role", "key_role"])
    resting = int((sink["attention"] > 0.5).sum())
    report.results["sink"] = {"mean": sink["attention"].mean(), "heads_over_half": resting}
    report.findings.append(
        f"The first token gets {sink['attention'].mean():.2f} of the other tokens' attention (chance "
        f"{sink['chance'].max():.2f}), and over half of it in {resting} of {len(sink)} heads."
    )
    report.section(
        "The first token",
        "A head's attention must sum to 1, so a head with nothing to look for often rests on the first "
        "token, which is then called an attention sink. That says little about the text, so the next "
        "section leaves the first token out.",
        plots.heatmap(sink, "attention", limits=(0.0, 1.0)),
    )
    return sink.rename(columns={"attention": "score"})


def _roles(report: plots.Report, between: pd.DataFrame) -> tuple[int, int]:
    """Show the heads that most prefer one kind of token, and return the first of them."""
    between = between.rename(columns={"query_role": "from", "key_role": "to"})
    between = between.assign(lead=between["attention"] - between["chance"])
    favourites = between.sort_values("lead", ascending=False).drop_duplicates(["layer", "head"])
    favourites = favourites.groupby(["from", "to"]).head(3)
    # Within one kind, the leaders are mostly heads in which each token attends to itself.
    across = favourites[favourites["from"] != favourites["to"]]
    first = (across if len(across) else favourites).iloc[0]
    report.findings.append(
        f"The strongest preference for {'another' if len(across) else 'a'} kind of token is that of "
        f"head {head_name(first)}, from {first['from']} to {first['to']}: "
        f"{figure_of(first, 'attention'):.2f} of its attention, against {first['chance']:.2f} by chance."
    )
    panels = named_heads(favourites.head(12)[["layer", "head"]].merge(between))
    report.section(
        "Which tokens attend to which?",
        "The share of attention that goes from tokens of one kind to tokens of another, for the heads "
        "whose favourite is furthest above chance, and at most three with the same favourite. A token's "
        "attention to itself counts for its own kind. The table roles.csv has every head.",
        plots.heatmap(
            panels.assign(head="head " + panels["head"]),
            "attention",
            x="to",
            y="from",
            panel="head",
            limits=(0.0, 1.0),
        ),
    )
    shown = named_heads(favourites.head(8))
    report.show(shown[["head", "from", "to", "attention", "low", "high", "chance"]], printed=True)
    return int(first["layer"]), int(first["head"])


def _longest(subject: Subject, prompts: int) -> int:
    """The most tokens at which every head's attention on this many prompts fits in a page."""
    shape = Adapter(subject.model)
    return math.isqrt(SHOWN_WEIGHTS // (prompts * shape.n_layers * shape.n_heads))


def _shown_lines(subject: Subject, text: str) -> Batch:
    """The first line twice over, then the next three, each cut to what a page can hold."""
    first, *others = _lines(text)[:4]
    shape = Adapter(subject.model)
    longest = min(_longest(subject, 4), shape.n_ctx)
    opening = subject.model.tokenizer.encode(first, add_special_tokens=False)[: (longest - 2) // 2]
    first = subject.model.tokenizer.decode(opening)
    batch = shape.as_batch([f"{first} {first}", *others])
    return shape.as_batch(batch.inputs[:, :longest], batch.real_tokens[:, :longest])


def _lines(text: str) -> list[str]:
    return [line.strip() for line in text.splitlines() if line.strip()]


def _text_batch(subject: Subject, text: str) -> Batch:
    lines = _lines(text)
    require(lines, "The text file is empty. Put one prompt on each line.")
    batch = Adapter(subject.model).as_batch(lines)
    require(
        batch.length <= MAX_TOKENS,
        f"A line has {batch.length} tokens and the limit is {MAX_TOKENS}. Split it into several.",
    )
    return batch


def _text_roles(subject: Subject, batch: Batch) -> tuple[list[str], Int[Tensor, "batch pos"]]:
    tokenizer = subject.model.tokenizer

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
