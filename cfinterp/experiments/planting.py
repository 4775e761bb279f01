"""Interchange-intervention training, which makes a model run an algorithm of your choice."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from cfinterp import causal
from cfinterp.arguments import count
from cfinterp.devices import seeded
from cfinterp.errors import require, require_choice
from cfinterp.hooks import Site
from cfinterp.hooks.alignment.objective import differs
from cfinterp.hooks.core import engine
from cfinterp.hooks.core.sites import check_site
from cfinterp.hooks.core.swapping import places, swapping, vectors
from cfinterp.models import Adapter, Model
from cfinterp.tasks import Batch, Pairs, Task


def planting_loss(
    task: Task,
    algorithm: causal.Graph | str,
    variable: str,
    site: Site,
    rank: int = 4,
    *,
    source: str | None = None,
    n: int | None = None,
    pairs: int = 32,
    weight: float = 1.0,
    seed: int = 0,
) -> Callable[[Model, Batch, int], Float[Tensor, ""]]:
    """Make the `extra_loss` with which `cfinterp.train` plants a variable at a site.

    At each step, the first `rank` channels of the site are swapped between fresh pairs of prompts.
    The loss is the error against the algorithm's answer after the same swap (Geiger et al. 2022).
    Planting one variable does not remove others that the model has learned.

    Args:
        task: The task that the model trains on.
        algorithm: A graph, or a name in `task.algorithms`.
        variable: The variable to plant.
        site: Where to plant it.
        rank: The number of channels that it gets.
        source: The kind of source prompt, from `task.sources`; by default the first.
        n: The size of the prompts. By default each step draws one of `task.sizes`.
        pairs: The pairs in each step.
        weight: Multiplies the loss, which is `task.loss` and so has the scale of the main one.
        seed: Seeds the pairs. None of them is a pair that a seed of 0 or more gives elsewhere.

    Returns:
        A function of the model, the step's batch and the step.

    Example:
        >>> import cfinterp
        >>> from cfinterp import experiments, hooks
        >>> run, site = cfinterp.load("regression"), hooks.Site("resid_post", 2, "index")
        >>> loss = experiments.planting_loss(run.task, "shift", "example", site, n=8)
        >>> options = {"init": run, "extra_loss": loss, "steps": 2, "progress": False}
        >>> cfinterp.train(run.config, "runs/planted", **options).step
        2
    """
    source = next(iter(task.sources)) if source is None else source
    require_choice("source", source, task.sources)
    count("rank", rank, most=65_536)
    count("pairs", pairs)
    require(0 < weight < torch.inf, f"weight must be a positive number, not {weight!r}.")
    draw = partial(causal.swaps, algorithm=algorithm, variable=variable, hold=task.sources[source])
    graph = task.algorithms.get(algorithm, algorithm) if isinstance(algorithm, str) else algorithm
    require(
        differs((trial := draw(task, size=max(pairs, 64), n=n)).answer, trial.base.targets).any(),
        f"Swapping {variable} from {source} sources changes no answer, so nothing would be planted. "
        "Choose another variable or kind of source.",
    )
    checked = False

    def planting(model: Model, _batch: Batch, step: int) -> Float[Tensor, ""]:
        nonlocal checked
        adapter, generator = Adapter(model), seeded("planting", seed, step)
        size, own_seed = torch.randint(2**40, (2,), generator=generator).tolist()
        size = task.sizes[size % len(task.sizes)] if n is None else n
        drawn = draw(task.to(adapter.device), size=pairs, n=size, seed=-1 - own_seed)
        if not checked:
            _check_reach(adapter, site, drawn.base)
            _check_change(adapter, site, trial)
            checked = True
        activation = engine.observe(adapter, drawn.source, [site.key], grad=True)[site.key]
        theirs = places(drawn.source, site)
        lent, at = vectors(site, activation, theirs), places(drawn.base, site)
        width = lent.shape[-1]
        require(rank <= width, f"{site} has {width} dimensions, so the rank can be at most that.")
        channels = torch.eye(width, rank, device=lent.device)[None]
        swap = swapping(replace(site, positions=at.where(theirs >= 0, -1)), lent, channels)
        outputs = engine.run(adapter, drawn.base, [swap], grad=True)
        return weight * task.loss(outputs, drawn.base.replace(targets=drawn.answer), 1.0)

    planting.description = (  # type: ignore[attr-defined]
        f"planting of {variable} of {graph} at {site}, rank {rank}, from {source} sources, n {n}, "
        f"{pairs} pairs, weight {weight:g}, seed {seed}"
    )
    return planting


def _check_reach(adapter: Adapter, site: Site, prompts: Batch) -> None:
    """Refuse a site from which no path leads to an output, whatever the weights are."""
    check_site(adapter, site)
    at = places(prompts, site)[:, :, None]
    reads = prompts.read_at.reshape(len(prompts), 1, -1)
    attends = site.name in ("resid_pre", "k", "v") or site.layer < adapter.n_layers - 1
    require(
        ((at >= 0) & ((at <= reads) if attends else (at == reads))).any(),
        f"A swap at {site} cannot reach the output, so nothing would be planted. Choose an earlier "
        "layer, or the position at which the output is read.",
    )


def _check_change(adapter: Adapter, site: Site, pairs: Pairs) -> None:
    """Refuse a site up to which each source is the same as its base, so that a swap is idle."""
    base, source = (
        vectors(site, engine.observe(adapter, each, [site.key])[site.key], places(each, site))
        for each in (pairs.base.to(adapter.device), pairs.source.to(adapter.device))
    )
    require(
        not base.equal(source),
        f"{site} is the same in the base and the source, so a swap there would plant nothing. "
        "Choose a position after the tokens that decide the variable.",
    )
