"""Running a config's experiments."""

import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from cfinterp.devices import Device
from cfinterp.errors import InputError
from cfinterp.probes.evaluation.experiment import Experiment, Options
from cfinterp.probes.evaluation.table import largest_complexities, probe_table
from cfinterp.probes.fitters.descent import DescentProbe
from cfinterp.probes.probe_ably.config import Plan, Representation, read_plan

UNDERTRAINED = 0.02
"""A grid is undertrained if faster training gains this much accuracy, beyond the interval too."""


def fit_config(
    config: str | Path, *, params: Sequence[str | Path] = (), seed: int = 0, device: Device = "auto"
) -> pd.DataFrame:
    """Run a Probe-Ably config, as `cfinterp probe` does, and return its table.

    Args:
        config: The JSON file.
        params: Parameter files, besides those in a config/params folder.
        seed: Seeds the split, the controls, the settings and the training.
        device: Where to fit.

    Returns:
        The table of `probes.fit` for every setting. `model` is the representation and `target` the
        task, and `dim` and `rows` give the representation's size.
    """
    plan = read_plan(Path(config), [*map(Path, params)], seed)
    table, notes = run_plan(plan, seed, device, lambda _: None)
    for note in notes:
        warnings.warn(note, stacklevel=2)
    return table


def run_plan(
    plan: Plan, seed: int, device: Device, say: Callable[[str], None]
) -> tuple[pd.DataFrame, list[str]]:
    """The probe table, with `model` the representation and `target` the task; and the warnings.

    A task's hypervolumes share one bound for each kind of probe, so that they can be compared.
    """
    tables, notes = [], []
    for task in dict.fromkeys(each.task for each in plan.representations):
        experiments = {}
        for each in (each for each in plan.representations if each.task == task):
            say(f"Fitting {len(plan.settings)} probes and their controls on {each.name}")
            options = Options(
                probe=plan.settings,
                metrics=plan.metrics,
                control="memorisation" if each.control is None else {task: each.control},
                split=plan.shares,
                select=False,
                model=each.name,
                seed=seed,
                device=device,
            )
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                try:
                    experiments[each] = Experiment(each.features, {task: each.labels}, options)
                except InputError as error:
                    raise InputError(f"{each.file}: {error}") from None
            # Classes are numbered as they appear, so a warning's list of them would mislead.
            texts = (re.sub(r" \([\d, ]+\)", "", str(warning.message)) for warning in caught)
            notes += [f"{task}, {each.name}: {text}" for text in texts]
        bounds = largest_complexities(experiments.values())
        for each, experiment in experiments.items():
            table = probe_table(experiment, bounds)
            notes += _undertrained(each, experiment, table)
            tables.append(table.assign(dim=each.features.shape[1], rows=len(each.labels)))
    return pd.concat(tables, ignore_index=True), list(dict.fromkeys(notes))


def _undertrained(
    data: Representation, experiment: Experiment, table: pd.DataFrame
) -> Iterator[str]:
    """Train each kind's best setting again at ten times the rate, and say if that beats its grid."""
    for member in experiment.best:
        if not isinstance(probe := member.fitted.probe, DescentProbe):
            continue
        faster = replace(probe, lr=10 * probe.lr)
        options = replace(experiment.options, probe=faster, metrics="accuracy", control=None)
        with warnings.catch_warnings(action="ignore"):  # they were given for the grid
            try:
                again = probe_table(
                    Experiment(data.features, {data.task: data.labels}, options)
                ).iloc[0]
            except InputError:  # it diverged, so the rate was not too low
                continue
        best = table["score"][
            (table["probe"] == probe.name) & (table["metric"] == "accuracy")
        ].max()
        if best < min(again["low"], again["score"] - UNDERTRAINED):
            yield (
                f"{data.task}, {data.name}: the {probe.name} probes are undertrained. Their best "
                f"accuracy is {best:.2f}, and ten times the learning rate gives {again['score']:.2f}. "
                "Raise epochs in the setup, or list lr among the probe's params."
            )
