"""Part-of-speech probes on each layer of BERT or another text model, with a control task."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from analyses._study import StudyOptions, launch
from analyses._subject import open_subject
from analyses._treebank import Sentence, read_conllu, read_sample, word_vectors
from analyses._words import figure_of
from cfinterp import plots, probes
from cfinterp.commands import working
from cfinterp.errors import require


@dataclass(frozen=True, kw_only=True)
class Options(StudyOptions):
    """Options of this study."""

    model: str = "google-bert/bert-base-uncased"
    """A Hugging Face id or folder."""
    train_file: Path | None = None
    """A CoNLL-U file to fit on. Without files, a small built-in sample is used."""
    test_file: Path | None = None
    """A CoNLL-U file to score on."""
    c: tuple[float, ...] = (0.01,)
    """The probe's inverse penalty. Of several, each layer's is chosen on a tenth of the training file."""


def study(options: Options) -> plots.Report:
    """Run the study."""
    probe, (train, test) = probes.Logistic(options.c), _sentences(options)
    subject = open_subject(options.model, options)
    require(subject.run is None, f"{options.model} reads no text. Give a Hugging Face model.")
    parts = ["train"] * len(train) + ["test"] * len(test)
    if len(options.c) > 1:
        for index in np.random.default_rng(options.seed).permutation(len(train))[::10]:
            parts[index] = "validation"
    sentences = train + test
    lengths = [len(sentence.words) for sentence in sentences]
    working(f"Reading {sum(lengths):,} words")
    features = word_vectors(subject.model, sentences)
    working("Fitting probes")
    table = probes.fit(
        features,
        {"upos": [tag for sentence in sentences for tag in sentence.tags]},
        probe=probe,
        metrics=["accuracy", "selectivity"],
        groups=np.repeat(np.arange(len(sentences)), lengths),
        types=[word.lower() for sentence in sentences for word in sentence.words],
        split=np.repeat(parts, lengths),
        model=options.model,
        seed=options.seed,
    )
    report = plots.Report(
        "Part-of-speech probes",
        f"{subject}; {len(train):,} sentences to fit, {len(test):,} to score",
    )
    if options.train_file is None:
        report.warn(
            f"This ran on the built-in sample of {len(sentences)} model-labelled sentences, which "
            "only shows the method. For figures to quote, give --train-file and --test-file."
        )
    report.tables["probes"] = table
    _draw(report, table)
    return report


def _sentences(options: Options) -> tuple[list[Sentence], list[Sentence]]:
    if options.train_file is not None and options.test_file is not None:
        train, test = read_conllu(options.train_file), read_conllu(options.test_file)
        require(train != test, "The two files hold the same sentences. Score on held-out ones.")
        return train, test
    require(
        not (options.train_file or options.test_file), "Give --train-file and --test-file together."
    )
    sample = read_sample()
    return [s for index, s in enumerate(sample) if index % 3], sample[::3]


def _draw(report: plots.Report, table: pd.DataFrame) -> None:
    accuracy, selectivity = (table[table["metric"] == name] for name in ("accuracy", "selectivity"))
    best, first, last = (
        accuracy.loc[accuracy["score"].idxmax()],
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
        f"Accuracy peaks at layer {best['layer']}: {figure_of(best, 'score'):.3f}, against "
        f"{best['control']:.3f} on the control task.",
        f"Selectivity {trend} with depth, from {figure_of(first, 'score'):.3f} at the embedding to "
        f"{figure_of(last, 'score'):.3f} at layer {last['layer']}.",
    ]
    shown = accuracy[["layer", "score", "low", "high", "control"]].rename(
        columns={"score": "accuracy"}
    )
    shown = shown.assign(selectivity=selectivity["score"].to_numpy())
    report.results["layers"] = shown.to_dict("records")
    control = accuracy.assign(line="control task", score=accuracy["control"], low=None, high=None)
    report.section(
        "Accuracy and selectivity by layer",
        "Layer 0 is the embedding. The control task gives each word type one random tag, so a probe "
        "can learn it only by remembering words. Selectivity is the gap between the two.",
        plots.curves(
            pd.concat([table.assign(line="tags"), control]),
            "layer",
            "score",
            line="line",
            panel="metric",
            references={"control task"},
        ),
    )
    report.show(shown, printed=True)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command."""
    launch("pos_probing", Options, study, arguments)


if __name__ == "__main__":
    main()
