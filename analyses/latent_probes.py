"""Probe every layer, head and position of a run for its task's true latent variables."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd
import torch

import cfinterp
from analyses._study import launch
from analyses._subject import ModelOptions, describe, open_run
from analyses._words import figure_of
from cfinterp import hooks, plots, probes
from cfinterp.activations import Activations
from cfinterp.commands import working
from cfinterp.errors import require
from cfinterp.hooks.sites import sites_of
from cfinterp.tasks import Batch

SITES = ("resid_pre", "z", "mlp_out", "resid_post")
ROWS = 4096
MARGIN = 0.1
"""A latent is readable where its interval clears the control and the untrained copy by this."""


@dataclass(frozen=True, kw_only=True)
class Options(ModelOptions):
    """Options of this study."""

    prompts: int | None = None
    """By default 4096, or fewer where each prompt gives several rows."""
    probe: str | None = None
    """ridge, logistic, nuclear, mlp or one you registered. By default ridge or logistic."""


def study(options: Options) -> plots.Report:
    """Run the study."""
    run = open_run(options.model, options, options.train)
    task, n = run.task, run.task.typical_n if options.n is None else options.n
    glance = task.sample(64, options.seed, n)
    places = [name for name, latents in task.probe_targets(glance).items() if latents]
    require(
        places,
        f"The {task.name} task has nothing to probe. Give its batches latents and positions.",
    )
    widest = max(glance.position(name).shape[1] for name in places)
    size = max(ROWS // widest, 600) if options.prompts is None else options.prompts
    batch = task.sample(size, options.seed, n)
    targets, tables = task.probe_targets(batch), []
    untrained = cfinterp.load(run.path, step=0, device=options.device)
    for label, model in (("trained", run.model), ("untrained", untrained.model)):
        working(f"Probing the {label} model")
        for name, acts in _collect(model, batch, places).items():
            tables.append(
                probes.fit(acts, targets[name], probe=options.probe, model=label, seed=options.seed)
            )
    report = plots.Report(
        "Latent probes", f"{describe(options.model, run)}; {size:,} prompts of size {n}"
    )
    report.tables["probes"] = table = pd.concat(tables, ignore_index=True)
    _draw(report, table)
    return report


def _collect(
    model: cfinterp.models.Model, batch: Batch, places: list[str]
) -> dict[str, Activations]:
    """Every named position from one pass. Only layer 0's resid_pre is not also a resid_post."""
    sites = [site for site in SITES if site in sites_of(model.lens)]
    spots = [batch.position(name) for name in places]
    whole, start, parts = hooks.collect(model, batch, sites, torch.cat(spots, 1)), 0, {}
    for name, spot in zip(places, spots, strict=True):
        own = (
            slice(start, start := start + spot.shape[1])
            if batch.positions[name].ndim > 1
            else (start := start + 1) - 1
        )
        kept = {key: t[:, own] for key, t in whole.items() if key[0] != "resid_pre" or key[1] == 0}
        parts[name] = Activations(kept, whole.mask[:, own], name)
    return parts


def _draw(report: plots.Report, table: pd.DataFrame) -> None:
    stream = table[table["site"].str.startswith("resid")]
    stream = stream.assign(blocks=stream["layer"] + (stream["site"] == "resid_post"))
    keys = ["target", "position", "blocks"]
    trained, untrained = (stream[stream["model"] == name] for name in ("trained", "untrained"))
    both = trained.merge(
        untrained[[*keys, "score"]].rename(columns={"score": "untrained"}), on=keys
    )
    both["readable"] = both["low"] > both[["control", "untrained"]].max(axis=1) + MARGIN
    first = both[both["readable"]].sort_values("blocks", kind="stable").drop_duplicates(keys[:2])
    report.results["first_readable"] = first[[*keys, "score", "untrained"]].to_dict("records")
    inner = table[(table["model"] == "trained") & ~table["site"].str.startswith("resid")]
    inner = inner.assign(
        part=("head " + inner["head"].astype(str)).where(inner["site"] == "z", "MLP")
    )

    for place, (target, rows) in enumerate(both.groupby("target", sort=False)):
        metric = "R²" if rows["metric"].iloc[0] == "r2" else "accuracy"
        found = [
            f"at {row['position']} after {row['blocks']} block{'s' * (row['blocks'] != 1)} "
            f"({metric} {figure_of(row, 'score'):.2f}, untrained {row['untrained']:.2f})"
            for _, row in first[first["target"] == target].iterrows()
        ]
        best = rows.loc[rows["score"].idxmax()]
        text = f"{target} first becomes readable in the residual stream {'; '.join(found)}."
        if not found:
            text = (
                f"For {target}, no interval in the residual stream is {MARGIN} above both the control "
                f"and the untrained copy. Its best {metric} there is {figure_of(best, 'score'):.2f}, "
                f"untrained {best['untrained']:.2f}."
            )
        if place < 2:
            report.findings.append(text)
        control = rows.assign(model="control", score=rows["control"], low=None, high=None)
        lines = pd.concat([stream[stream["target"] == target], control])
        figures = [
            plots.curves(
                lines,
                "blocks",
                "score",
                line="model",
                panel="position",
                references={"control"},
                columns=4,
            ).update_yaxes(matches="y")
        ]
        if len(inner):
            own = inner[inner["target"] == target]
            figures.append(
                plots.heatmap(own, x="part", panel="position", limits=(0.0, 1.0), columns=4)
            )
        report.section(
            str(target),
            f"{text} Held-out {metric} along the residual stream, then in each head and MLP.",
            *figures,
        )
    best = both.sort_values("score", ascending=False).drop_duplicates("target").sort_index()
    report.section(
        "The best place for each latent", "In the residual stream, after that many blocks."
    )
    report.show(
        best[[*keys, "metric", "score", "low", "high", "untrained", "control"]], printed=True
    )


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command."""
    launch("latent_probes", Options, study, arguments)


if __name__ == "__main__":
    main()
