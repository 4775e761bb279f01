"""Part-of-speech probes on each layer of BERT or another text model, with a control task."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from analyses._reports.introduction import token_row
from analyses._reports.study import NameOrModel, StudyOptions, launch, run_study
from analyses._reports.subject import open_subject
from analyses._reports.words import figure_of
from cfinterp import experiments, plots, probes
from cfinterp.commands import announce
from cfinterp.errors import require

SAMPLE = Path(__file__).parent / "stored" / "tagged_sample.txt"
Sentence = tuple[Sequence[str], Sequence[str]]
"""A sentence's words, and then their tags."""


@dataclass(frozen=True, kw_only=True)
class Options(StudyOptions):
    """Options of this study."""

    model: NameOrModel = "google-bert/bert-base-uncased"
    """A Hugging Face id or folder."""
    train_file: Path | None = None
    """A CoNLL-U file to fit on. Without files, a small built-in sample is used."""
    test_file: Path | None = None
    """A CoNLL-U file to score on."""
    c: tuple[float, ...] = (0.01,)
    """The probe's inverse penalty. Of several, each layer's is chosen on a tenth of the training file."""


def analyse(model: NameOrModel = "google-bert/bert-base-uncased", **options: Any) -> plots.Report:
    """Probe each layer of a text model for parts of speech.

    Args:
        model: A TransformerLens model, or a Hugging Face id or folder.
        **options: Any field of `Options`, such as `train_file` and `test_file`.

    Returns:
        The report, with the table `probes`.
    """
    return run_study(Options, study, model=model, **options)


def study(options: Options) -> plots.Report:
    """Run the study."""
    probe, (train, test) = probes.Logistic(options.c), _sentences(options)
    subject = open_subject(options.model, options)
    require(subject.run is None, f"{subject.name} reads no text. Give a Hugging Face model.")
    announce(f"Probing {sum(len(words) for words, _ in [*train, *test]):,} words")
    table = experiments.probe_tags(subject.model, train, test, probe=probe, seed=options.seed)
    report = subject.report(
        "Part-of-speech probes",
        f"{len(train):,} sentences to fit, {len(test):,} to score",
        with_task=False,
    )
    report.introduce(
        "This report asks which layers of a text model hold each word's part of speech, such as noun "
        "or verb. A logistic probe predicts the tag from the word's vector, which is the mean over "
        "its pieces. A probe can also do well by remembering words, so it is given a control task "
        "too, in which each distinct word has one random tag (Hewitt and Liang 2019).",
        token_row(*test[0]),
    )
    report.define({"selectivity": "The accuracy on the real tags minus that on the control task."})
    if options.train_file is None:
        report.warn(
            f"This ran on the built-in sample of {len(train) + len(test)} model-labelled sentences, which "
            "only shows the method. For figures to quote, give --train-file and --test-file."
        )
    report.tables["probes"] = table = table.assign(model=subject.name)
    _draw(report, table)
    return report


def _sentences(options: Options) -> tuple[Sequence[Sentence], Sequence[Sentence]]:
    if options.train_file is not None and options.test_file is not None:
        train, test = map(experiments.read_conllu, (options.train_file, options.test_file))
        require(train != test, "The two files hold the same sentences. Score on held-out ones.")
        return train, test
    require(
        not (options.train_file or options.test_file), "Give --train-file and --test-file together."
    )
    lines = [line for line in SAMPLE.read_text("utf-8").splitlines() if not line.startswith("#")]
    sample = [_columns(*(pair.split("/") for pair in line.split())) for line in lines]
    return [s for index, s in enumerate(sample) if index % 3], sample[::3]


def _draw(report: plots.Report, table: pd.DataFrame) -> None:
    accuracy, selectivity = (table[table["metric"] == name] for name in ("accuracy", "selectivity"))
    best, first, last = (
        accuracy.loc[accuracy["validation"].idxmax()],
        *(selectivity.iloc[i] for i in (0, -1)),
    )
    trend = (
        "rises"
        if last["low"] > first["high"]
        else "falls"
        if last["high"] < first["low"]
        else "shows no clear change"
    )
    report.findings += [
        f"Accuracy peaks after {best['after'].replace('embedding', 'the embedding')}: "
        f"{figure_of(best, 'score'):.3f}, against {best['control']:.3f} on the control task. That "
        "layer was chosen on a tenth of the training sentences, and not on those that score it.",
        f"Selectivity {trend} with depth, from {figure_of(first, 'score'):.3f} at the embedding to "
        f"{figure_of(last, 'score'):.3f} after {last['after']}.",
    ]
    shown = accuracy[["layer", "after", "score", "low", "high", "control"]].rename(
        columns={"score": "accuracy"}
    )
    shown = shown.assign(selectivity=selectivity["score"].to_numpy())
    report.results["layers"] = shown.to_dict("records")
    control = accuracy.assign(line="control task", score=accuracy["control"], low=None, high=None)
    report.section(
        "Accuracy and selectivity by layer",
        "A probe on the embedding and on the output of each layer, scored on held-out sentences.",
        plots.curves(
            pd.concat([table.assign(line="tags"), control]),
            "after",
            "score",
            line="line",
            panel="metric",
            references={"control task"},
        ),
    )
    report.show(
        shown.drop(columns="layer"),
        printed=True,
        columns={
            "after": "The layer whose output is probed. Layers are counted from 0.",
            "control": "The accuracy on the control task.",
        },
    )


def _columns(*tagged: Sequence[str]) -> Sentence:
    return [word for word, _ in tagged], [tag for _, tag in tagged]


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command."""
    launch("pos_probing", Options, study, arguments)


if __name__ == "__main__":
    main()
