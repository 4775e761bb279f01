"""CausalGym (Arora, Jurafsky and Potts 2024): the log odds-ratio of one direction at each site.

The log odds-ratio is the rise, under the swap, in the logit of the source's answer less that of the
base's. A task's overall figure is that of the best region in each layer, averaged over the layers.
"""

from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import tyro

from benchmarks.timing import show, timed
from cfinterp import hooks, metrics, tasks
from cfinterp.commands import command
from cfinterp.errors import require_choice
from cfinterp.files import write_atomic
from cfinterp.models import Adapter, load_pretrained

ARBITRARY = (" dog", " give")
"""The two answers of the selectivity control."""


def sites_of(model: Any, pairs: tasks.Pairs) -> list[hooks.Site]:
    """The residual stream at each region's last token, from the first that the label changes."""
    base, source = pairs.base, pairs.source
    first = (base.inputs != source.inputs).long().argmax(1)
    names = [name for name in base.positions if name != "query"]
    reached = [bool((base.positions[n].maximum(source.positions[n]) >= first).any()) for n in names]
    layers = range(Adapter(model).n_layers)
    return [
        hooks.Site("resid_post", i, name) for name in names[reached.index(True) :] for i in layers
    ]


def arbitrary(model: Any, pairs: tasks.Pairs) -> tasks.Pairs:
    """The same prompts, with two unrelated words as the answers of the two types."""
    words = torch.tensor(
        [model.tokenizer.encode(w, add_special_tokens=False)[0] for w in ARBITRARY]
    )
    label = pairs.base.latents["label"].cpu() % 2
    base = pairs.base.replace(targets=words[label], wrong_targets=words[1 - label], candidates=None)
    return tasks.Pairs("arbitrary", base, pairs.source, words[1 - label])


def measure(model: Any, pairs: tasks.Pairs, seed: int) -> pd.DataFrame:
    """A row for each site, with the whole site's figure and the control's beside it."""
    both = [pairs, arbitrary(model, pairs)]
    how: dict[str, Any] = {"method": "linear", "metric": metrics.logit_diff, "controls": "unfitted"}
    table = hooks.align_sweep(model, both, sites_of(model, pairs), [1], seed=seed, **how).table
    own, control = (table[table["variable"] == each.variable].reset_index() for each in both)
    own = own.assign(log_odds=own["score"], control=control["score"])
    columns = ["layer", "position", "log_odds", "low", "high", "whole_site", "control"]
    return own[columns].assign(selectivity=own["log_odds"] - own["control"])


def published_recipe(
    name: str, pairs: tasks.Pairs, site: hooks.Site, seed: int
) -> tuple[float, float]:
    """The seconds that the benchmark's own fit takes in pyvene, and its log odds-ratio.

    That is 100 steps of 4 pairs by Adam at 0.005, with a tenth of warm-up and then linear decay.
    """
    import pyvene
    import transformers

    network = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    where = pyvene.RepresentationConfig(site.layer, "block_output", "pos", 1, 1)
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        config = pyvene.IntervenableConfig([where], pyvene.LowRankRotatedSpaceIntervention)
        swapped = pyvene.IntervenableModel(config, network)
    swapped.disable_model_gradients()
    fitted, scored = torch.arange(len(pairs.base)).tensor_split([3 * len(pairs.base) // 4])

    def logits(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        base, source = pairs.base[rows], pairs.source[rows]
        places = [each.position(str(site.positions))[None].tolist() for each in (source, base)]
        given = [{"input_ids": each.inputs} for each in (base, source)]
        own, new = swapped(
            given[0],
            given[1:],
            {"sources->base": tuple(places)},
            output_original_output=not torch.is_grad_enabled(),
        )
        at = torch.arange(len(rows)), base.read_at
        return (new if own is None else own).logits[at], new.logits[at]

    def fit() -> None:
        optimiser = torch.optim.Adam(swapped.get_trainable_parameters(), 0.005)
        schedule = transformers.get_linear_schedule_with_warmup(optimiser, 10, 100)
        for rows in fitted.repeat(4)[:400].split(4):
            torch.nn.functional.cross_entropy(logits(rows)[1], pairs.answer[rows]).backward()
            optimiser.step()
            schedule.step()
            optimiser.zero_grad()

    seconds, asked = timed(fit)[0], pairs.base[scored]
    asked = asked.replace(targets=pairs.answer[scored], wrong_targets=asked.targets)
    with torch.no_grad():
        before, after = (metrics.logit_diff(each, asked) for each in logits(scored))
    return seconds, float((after - before).mean())


def against_pyvene(
    name: str, pairs: tasks.Pairs, table: pd.DataFrame, seed: int
) -> dict[str, float]:
    """The published recipe at our best region of each layer. Its time is scaled to all the sites."""
    best = table.loc[table.groupby("layer")["log_odds"].idxmax()]
    sites = [hooks.Site("resid_post", row.layer, row.position) for row in best.itertuples()]
    seconds, odds = (
        torch.tensor([published_recipe(name, pairs, site, seed) for site in sites]).mean(0).tolist()
    )
    return {"pyvene log_odds": odds, "pyvene s": seconds * len(table)}


def overall(table: pd.DataFrame, column: str = "log_odds") -> float:
    """The best region in each layer, averaged over the layers."""
    return float(table.groupby("layer")[column].max().mean())


def main(
    file: tyro.conf.Positional[Path],
    out: Path = Path("causalgym.csv"),
    model: str = "EleutherAI/pythia-70m",
    only: tuple[str, ...] = (),
    pairs: int = 400,
    pyvene: bool = False,
    seed: int = 0,
) -> None:
    """Run each of the file's tasks.

    Args:
        file: CausalGym's templates.
        out: The CSV file to write, with a row for each task, layer and position.
        model: A Hugging Face id.
        only: The tasks to run; by default all.
        pairs: The pairs of each task, of which a quarter are scored.
        pyvene: Also run the benchmark's own recipe, which needs `pip install pyvene`.
        seed: Seeds the pairs.
    """
    templates = tasks.read_templates(file)
    for name in only:
        require_choice("task", name, templates)
    lens, tables, rows = load_pretrained(model, "cpu"), [], []
    for name in only or templates:
        drawn = templates[name].for_model(lens).pairs(pairs, "label", seed)
        seconds, table = timed(partial(measure, lens, drawn, seed))
        tables.append(table.assign(task=name)[["task", *table.columns]])
        figures = {c: overall(table, c) for c in ("log_odds", "whole_site", "selectivity")}
        rows.append({"task": name, **figures, "s": seconds})
        rows[-1] |= against_pyvene(model, drawn, table, seed) if pyvene else {}
        write_atomic(out, pd.concat(tables).to_csv(index=False))
    total = pd.DataFrame(rows).drop(columns="task")
    show([*rows, {"task": "all", **total.mean(), "s": total["s"].sum()}])


if __name__ == "__main__":
    with command():
        tyro.cli(main)
