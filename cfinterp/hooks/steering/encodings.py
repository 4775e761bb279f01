"""How a site writes a variable: the directions to steer along, and the projection that erases it."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from cfinterp import arguments
from cfinterp.errors import InputError, require
from cfinterp.hooks.core.engine import observe
from cfinterp.hooks.core.sites import Site, check_site
from cfinterp.hooks.core.swapping import places, vectors
from cfinterp.models import Adapter, Model
from cfinterp.models.prompts import Prompts
from cfinterp.models.seam.lens import Lens

MAX_WIDTH, MAX_COLUMNS = 16_384, 4096
ROUNDING = 1e-6
"""Directions whose spread is below this share of the activations' size hold only rounding."""


@dataclass(frozen=True, eq=False, repr=False)
class Encoding:
    """What `encoding` returns. Give it to `steer` or `erase`.

    Attributes:
        site: Where it was measured.
        directions: The change in the activation for one unit of each of the variable's k channels,
            or each class's mean minus the overall mean, [k, width].
        centre: The mean activation, [width].
        removed: The matrix M of LEACE's erasure, h - (h - centre) M, as two factors [width, r] and
            [r, width].
        classes: The class of each direction; None for real values.
        rows: The number of activations that it was measured on.
        pooled: Whether some prompt gave activations at several positions.
    """

    site: Site
    directions: Float[Tensor, "k width"]
    centre: Float[Tensor, " width"]
    removed: tuple[Tensor, Tensor]
    classes: tuple[int, ...] | None
    rows: int
    pooled: bool

    def __repr__(self) -> str:
        return f"Encoding({self.site}, directions {list(self.directions.shape)})"


def encoding(model: Model | Lens, batch: Prompts, values: Any, site: Site) -> Encoding:
    """Measure the directions in which a site writes a variable, to steer or erase it.

    A probe's weights say how to read a variable. They lean on whichever directions have the least
    noise, and the model may ignore those. The encoding direction, Cov(h, v) / Var(v), is how the
    activation h moves with the variable v. Anything that is correlated with v moves too, so
    subtract from v what you want to leave alone.

    Args:
        model: `run.model`, or a TransformerLens model.
        batch: Prompts. For erasure, give at least ten times as many as the site has dimensions.
        values: The variable in each prompt: floats, [batch] or [batch, k], or integer classes,
            [batch]. A site's positions share their prompt's value.
        site: Where to measure. Several positions are pooled into one sample, so to erase the
            variable at each of them, measure an encoding for each.

    Returns:
        The encoding, on the CPU.

    Example:
        >>> import cfinterp
        >>> from cfinterp import hooks
        >>> run = cfinterp.load("regression")
        >>> batch, site = run.task.sample(1024, n=16), hooks.Site("resid_post", 3, "query")
        >>> noise = hooks.encoding(run.model, batch, batch.latents["u_z_minus_theta"], site)
        >>> with hooks.steer(run.model, noise, 1.0):
        ...     raised = run.predict(batch)
        >>> bool((raised - run.predict(batch)).mean() > 0.3)
        True
    """
    adapter = Adapter(model)
    check_site(adapter, site)
    prompts = adapter.as_batch(batch)
    labels, classes = _columns(values, len(prompts))
    rows, totals, origin, pooled = 0, list[Tensor](), None, False
    for chunk in adapter.chunks(prompts, outputs=False):
        at = places(chunk, site)
        seen = vectors(site, observe(adapter, chunk, [site.key])[site.key], at)
        require(
            seen.shape[-1] <= MAX_WIDTH,
            f"{site} has {seen.shape[-1]:,} dimensions, and the limit is {MAX_WIDTH:,}. Name fewer.",
        )
        real = (at >= 0).cpu()
        pooled |= bool((real.sum(1) > 1).any())
        h, v = seen.cpu()[real].double(), labels[chunk.numbers.cpu()[real.nonzero()[:, 0]]]
        if len(h):
            origin = h.mean(0) if origin is None else origin
            h = h - origin
            sums = [h.sum(0), v.sum(0), h.T @ h, h.T @ v, v.T @ v]
            totals = [a + b for a, b in zip(totals, sums, strict=True)] if totals else sums
            rows += len(h)
    if origin is None or rows < 2:
        raise InputError(f"Fewer than two prompts have a token for {site}.")
    require(totals[2].isfinite().all(), f"The activations at {site} are not finite.")
    mean_h, mean_v, hh, hv, vv = (total / rows for total in totals)
    hh, hv = hh - mean_h.outer(mean_h), hv - mean_h.outer(mean_v)
    vv, centre = vv - mean_v.outer(mean_v), origin + mean_h
    if classes is None:
        scales = vv.diagonal().sqrt()
        directions = torch.linalg.pinv(vv / scales.outer(scales), rtol=1e-10) @ (hv / scales).T
        directions = directions / scales[:, None]
    else:
        scales, directions = mean_v.sqrt(), (hv / mean_v).T
    require(directions.isfinite().all(), f"The variable must vary among the prompts with {site}.")
    removed = _leace(hh, hv / scales, float(centre.square().sum() + hh.trace()) ** 0.5)
    return Encoding(site, directions.float(), centre.float(), removed, classes, rows, pooled)


def _columns(values: Any, size: int) -> tuple[Float[Tensor, "batch k"], tuple[int, ...] | None]:
    """Real values, centred, or one column of ones and zeros for each class."""
    advice = f"values must be floats, [{size}] or [{size}, k], or integer classes, [{size}]"
    try:
        given = arguments.tensor("values", values).detach().cpu()
    except InputError:
        raise InputError(f"{advice}, not this {type(values).__name__}.") from None
    real = given.is_floating_point()
    require(
        given.shape[:1] == (size,) and given.ndim <= 1 + real,
        f"{advice}, not {given.dtype} {list(given.shape)}.",
    )
    require(given.isfinite().all(), "values holds NaN or infinity. Leave those prompts out.")
    require((given != given[:1]).any(0).all(), "values must vary from prompt to prompt.")
    if real:
        require(given[0].numel() <= MAX_COLUMNS, f"values may have {MAX_COLUMNS} channels at most.")
        columns = given.double().reshape(size, -1)
        return columns - columns.mean(0), None
    classes, index = given.long().unique(return_inverse=True)
    require(
        len(classes) <= MAX_COLUMNS,
        f"values may have {MAX_COLUMNS} classes at most. If they are quantities, pass floats.",
    )
    return F.one_hot(index).double(), tuple(classes.tolist())


def _leace(
    covariance: Float[Tensor, "width width"], cross: Float[Tensor, "width k"], size: float
) -> tuple[Tensor, Tensor]:
    """Whiten, project onto the whitened cross-covariance, and unwhiten (Belrose et al. 2023)."""
    variances, axes = torch.linalg.eigh(covariance)
    kept = variances > (ROUNDING * size) ** 2
    spreads, axes = variances[kept].sqrt(), axes[:, kept]
    span, strengths, _ = torch.linalg.svd((axes / spreads).T @ cross, full_matrices=False)
    span = span[:, strengths > ROUNDING]
    return (axes / spreads @ span).float(), ((axes * spreads) @ span).T.float()
