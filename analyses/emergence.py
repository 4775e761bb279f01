"""When did the model learn it? Behaviour, heads and probes over a run's checkpoints."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

import cfinterp
from analyses._study import StudyOptions, launch
from analyses._subject import describe, open_run
from cfinterp import hooks, plots, probes
from cfinterp.commands import working
from cfinterp.errors import require

COLUMNS = ["step", "measure", "line", "value", "low", "high"]


@dataclass(frozen=True, kw_only=True)
class Options(StudyOptions):
    """Options of this study."""

    run: str | None = None
    """A run folder, or a bundled run for its stored curves. By default regression-quick is trained."""


def study(options: Options) -> plots.Report:
    """Run the study."""
    run = open_run(options.run or "regression", options, train=options.run is None)
    report = plots.Report("Emergence over training", describe(run.path.name, run))
    table = measure(run, options.seed) if len(run.checkpoints) > 1 else run.curves("emergence")
    require(len(table), f"{run.path} has no checkpoints. Give a folder from `cfinterp train`.")
    if len(run.checkpoints) <= 1:
        report.findings.append(
            "These curves were measured on the run's checkpoints and stored with it."
        )
    report.tables["emergence"] = table

    onsets = []
    for name, rows in table[table["measure"] != "error"].groupby("measure", sort=False):
        final = rows.loc[rows.loc[rows["step"] == rows["step"].max(), "value"].idxmax()]
        own = rows[rows["line"] == final["line"]].sort_values("step")
        start = own.iloc[0]
        behind = own.loc[own["value"] < (start["value"] + final["value"]) / 2, "step"]
        rose = final["low"] > start["high"] + 0.1
        step = own.loc[own["step"] > behind.max(), "step"].min() if rose else None
        onsets.append(
            {
                "measure": name,
                "line": final["line"],
                "untrained": start["value"],
                "final": final["value"],
                "halfway_by_step": step,
            }
        )
        report.findings.append(
            f"{name} ({final['line']}) goes from {start['value']:z.2f} to {final['value']:z.2f}"
            + (
                f", and stays past halfway from step {step:,}."
                if rose
                else ", which is no clear rise."
            )
        )
    report.results["onsets"] = onsets

    # A log axis has no step 0, so the untrained model stands a little before the first checkpoint.
    first = table.loc[table["step"] > 0, "step"].min()
    drawn = table[(table["measure"] != "error") | (table["value"] > 1e-9)]
    drawn = drawn.assign(step=drawn["step"].clip(lower=first / 2))
    references = set(table.loc[table["measure"] == "error", "line"]) - {"model"} | {"control"}
    figure = plots.curves(
        drawn,
        "step",
        "value",
        line="line",
        panel="measure",
        references=references,
        log_x=True,
        columns=1,
    )
    figure.update_yaxes(type="log", row=1).update_xaxes(matches="x").update_layout(
        height=210 * table["measure"].nunique() + 110
    )
    report.section(
        "Over training",
        f"Prompts of size {run.task.typical_n}, the same at every checkpoint. The leftmost point is the "
        "untrained model. Head scores have a line a head, and the probe one for each layer.",
        figure,
    )
    report.show(pd.DataFrame(onsets), printed=True)
    return report


def measure(run: cfinterp.Run, seed: int) -> pd.DataFrame:
    """step, measure, line, value, low, high, at each checkpoint."""
    task, rows = run.task, []
    batch = task.sample(1024, seed, task.typical_n)
    targets = {name: latents for name, latents in task.probe_targets(batch).items() if latents}
    place = "query" if "query" in targets else next(iter(targets), None)
    if place is not None:
        batch = batch[: max(256, len(batch) // batch.position(place).shape[1])]
    kinds = [batch.relations[0].kind] if batch.relations else None
    for step in run.checkpoints:
        working(f"Step {step}")
        past = cfinterp.load(run.path, step=step, device=run.model.device)
        for name, figure in task.evaluate(past.model.read_unhooked, 1024, seed).items():
            if name.endswith("error"):
                rows.append(
                    (step, "error", name.removesuffix("error").rstrip("_") or "model", *figure)
                )
            elif name in ("slope", "accuracy", "correct") and not pd.isna(figure.value):
                rows.append((step, "index slope" if name == "slope" else name, "model", *figure))
        if not run.config.model.recurrent:
            scores = hooks.head_scores(past.model, batch[:128], kinds, seed=seed)
            rows += [
                (
                    step,
                    f"{row['kind']} score",
                    f"head {row['layer']}.{row['head']}",
                    row["score"],
                    row["low"],
                    row["high"],
                )
                for row in scores[~scores["kind"].isin(("copying", "duplicate_token"))].to_dict(
                    "records"
                )
            ]
        if place is not None:
            target, values = next(iter(targets[place].items()))
            acts = hooks.collect(past.model, batch, "resid_post", place)
            found = probes.fit(acts, {target: values[: len(batch)]}, probe="ridge", seed=seed)
            title = f"probe for {target}"
            rows += [
                (step, title, f"layer {r['layer']}", r["score"], r["low"], r["high"])
                for r in found.to_dict("records")
            ]
            rows.append((step, title, "control", found["control"].max(), math.nan, math.nan))
    table = pd.DataFrame(rows, columns=COLUMNS)
    return table.sort_values(
        "measure", key=lambda names: names != "error", kind="stable", ignore_index=True
    )


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command."""
    launch("emergence", Options, study, arguments)


if __name__ == "__main__":
    main()
