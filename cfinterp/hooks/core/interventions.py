"""Changing the activations at a site, for one pass or for every pass inside a `with` block."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from cfinterp.errors import require
from cfinterp.hooks.core.positions import locate
from cfinterp.hooks.core.sites import Site, check_site
from cfinterp.models import Adapter, Model
from cfinterp.models.hooking import Hook
from cfinterp.models.prompts import Prompts
from cfinterp.models.seam.lens import Lens
from cfinterp.tasks import Batch

Change = Callable[[Tensor, Batch], Tensor]
"""`change(activation, batch)`: the new value of a site's activation in the running prompts."""


class Intervention(NamedTuple):
    """One change at one site. The change must not edit its argument in place."""

    site: Site
    change: Change

    def apply(
        self,
        activation: Float[Tensor, "batch pos ..."],
        chunk: Batch,
        at: Int[Tensor, "batch ..."] | None,
    ) -> Float[Tensor, "batch pos ..."]:
        """The whole activation with the change made at `at`, as a new tensor if it changed."""
        old = self.site.read(activation, at)
        if (new := self.change(old, chunk)) is old:
            return activation
        require(
            isinstance(new, Tensor) and _broadcasts(new.shape, old.shape),
            f"The change at {self.site} must return a tensor like the one it was given, "
            f"{list(old.shape)}, not {list(new.shape) if isinstance(new, Tensor) else new!r}. The "
            "model runs a chunk of prompts at a time, and `batch.rows` says which.",
        )
        return self.site.written(activation, at, new)

    def hook(self) -> Hook:
        """The hook that makes this change in whichever prompts are running."""
        positions = self.site.positions
        return Hook(self.site.key, lambda x, chunk: self.apply(x, chunk, locate(chunk, positions)))


def _broadcasts(new: torch.Size, old: torch.Size) -> bool:
    return len(new) <= len(old) and all(
        a in (1, b) for a, b in zip(new[::-1], old[::-1], strict=False)
    )


@contextlib.contextmanager
def intervening(adapter: Adapter, interventions: Iterable[Intervention]) -> Iterator[None]:
    """Make these changes in every pass inside the block."""
    listed = list(interventions)
    for site, _ in listed:
        check_site(adapter, site)
    with adapter.holding([intervention.hook() for intervention in listed]):
        yield


def intervene(
    model: Model | Lens, site: Site | Iterable[Site], change: Change
) -> contextlib.AbstractContextManager[None]:
    """Change a site's activation in every pass of the model inside a `with` block.

    It applies however the model is run: by `predict`, by the other tools, or by a direct call.
    Blocks nest, and the outer change comes first. Other threads are refused meanwhile.

    Args:
        model: `run.model`, or a TransformerLens model.
        site: Where to act. With a list of sites, the same change is made at each.
        change: `change(activation, batch)` returns the new activation. `activation` is the site's
            part only, [batch, positions, ...], and an axis is dropped where the site names a single
            position, head or neuron. `batch` holds the prompts now running. They may be a chunk of
            yours, and then `batch.rows` says which.

    Returns:
        A context manager, which leaves the model as it was even if your code raises.

    Example:
        >>> import cfinterp
        >>> from cfinterp import hooks, metrics
        >>> run = cfinterp.load("regression")
        >>> batch = run.task.sample(64, n=8)
        >>> site = hooks.Site("resid_post", layer=1, positions="index")
        >>> with hooks.intervene(run.model, site, lambda activation, batch: 0 * activation):
        ...     damaged = metrics.mse(hooks.predict(run.model, batch), batch)
        >>> bool(damaged.mean() > metrics.mse(hooks.predict(run.model, batch), batch).mean())
        True
    """
    require(callable(change), "change must be a function of (activation, batch).")
    sites = site if isinstance(site, Iterable) and not isinstance(site, str) else [site]

    def on_a_copy(activation: Tensor, batch: Batch) -> Tensor:
        return change(activation.clone(), batch)

    return intervening(Adapter(model), [Intervention(each, on_a_copy) for each in sites])


def predict(
    model: Model | Lens,
    batch: Prompts,
    *,
    grad: bool = False,
    attention_mask: Shaped[Tensor, "..."] | None = None,
) -> Float[Tensor, "batch ..."]:
    """Run any model on prompts, under whatever interventions and hooks are in force.

    Args:
        model: `run.model`, or a TransformerLens model.
        batch: A task's batch, token ids or texts. Ids and texts are read at every position.
        grad: Keep the autograd graph, so that gradients reach the weights and any tensor that an
            intervention uses. Memory then grows with the number of prompts.
        attention_mask: For token ids, 0 at padding.

    Returns:
        The outputs at `batch.read_at`, [batch, *reads, output], on the model's device: values in
        the task's units, or logits.

    Example:
        >>> import cfinterp, torch
        >>> from cfinterp import hooks
        >>> run = cfinterp.load("regression", device="cpu")
        >>> push = torch.zeros(64, requires_grad=True)
        >>> site = hooks.Site("resid_post", layer=2, positions="index")
        >>> with hooks.intervene(run.model, site, lambda activation, batch: activation + push):
        ...     outputs = hooks.predict(run.model, run.task.sample(8, n=4), grad=True)
        >>> torch.autograd.grad(outputs.sum(), push)[0].shape
        torch.Size([64])
    """
    adapter = Adapter(model)
    return adapter.predict(adapter.as_batch(batch, attention_mask), grad)
