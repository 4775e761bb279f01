"""Moving activations along a direction, or erasing it, for a block of code."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from cfinterp import arguments
from cfinterp.errors import InputError, require
from cfinterp.hooks.alignment.result import Alignment
from cfinterp.hooks.core.interventions import Intervention, intervening
from cfinterp.hooks.core.positions import Positions, rows_for
from cfinterp.hooks.core.sites import HEAD_SITES, Site
from cfinterp.hooks.steering.encodings import Encoding
from cfinterp.models import Adapter, Model
from cfinterp.models.seam.lens import Lens
from cfinterp.tasks import Batch

Vectors = Float[Tensor, "batch place width"]


class _Directions(NamedTuple):
    """Some directions at one site, and the mean activation there."""

    site: Site
    rows: Float[Tensor, "direction width"]
    centre: Any


@contextlib.contextmanager
def steer(
    model: Model | Lens,
    direction: Any,
    amount: Any = 1.0,
    *,
    site: str | None = None,
    layer: int | None = None,
    head: int | None = None,
    positions: Positions = None,
) -> Iterator[None]:
    """Move activations along a direction inside a `with` block.

    To ask whether a model uses a variable, steer along its `hooks.encoding`. The model may ignore
    the direction that a probe reads, even where it does use the variable.

    Args:
        model: `run.model`, or a TransformerLens model.
        direction: An `Encoding`, for the move that goes with a rise of `amount` in its variable.
            Vectors, [dim] or [k, dim], or the basis vectors of an `Alignment`, which are added
            `amount` times. Or a fitted linear probe, for the shortest move that raises its reading
            by `amount`; one that reads nothing gives a warning.
        amount: One number, one for each of the k directions, or a [batch, k] tensor with a row for
            each prompt ([batch] will do where k is 1).
        site: The activation to change; by default the direction's own, or `"resid_post"`.
        layer: Its layer; by default the direction's own.
        head: Its head, at `z`; by default the direction's own.
        positions: The positions to change, as in `Site`. By default those of an encoding or an
            alignment, and otherwise all.

    Returns:
        A context manager, which leaves the model as it was even if your code raises.
    """
    (target, rows, _), *others = _located(direction, site, layer, head, positions)
    require(
        not others,
        "The directions at an alignment's several sites do not correspond, so one amount cannot "
        "steer them all. Steer along one of its `.bases`, transposed.",
    )
    amounts = arguments.tensor("amount", amount).detach().cpu().double()
    shared = amounts.numel() in (1, len(rows))
    amounts = amounts.reshape(1 if shared else len(amounts), -1)
    require(
        (shared or amounts.shape[1] == len(rows)) and amounts.isfinite().all(),
        f"amount must be a finite number, one for each of the {len(rows)} directions, or "
        f"[batch, {len(rows)}] with a row for each prompt.",
    )
    require(
        amounts.shape[1] > 1 or not getattr(direction, "classes", None),
        "Raising every class alike changes nothing. Give an amount for each of its `.classes`.",
    )
    is_probe = hasattr(direction, "directions") and not isinstance(direction, Encoding)
    if is_probe and (caveat := getattr(direction, "caveat", "")):
        warnings.warn(
            f"{caveat} Raising its reading takes a huge move in an arbitrary direction, so the "
            "effect says nothing about its target.",
            stacklevel=3,
        )
    along = torch.linalg.pinv(rows, rtol=1e-5).T if is_probe else rows
    shifts = (amounts.expand(-1, len(rows)) @ along).float()

    def move(x: Vectors, chunk: Batch) -> Vectors:
        own = shifts if shared else rows_for(chunk, shifts, "amount")
        return x + own.to(x.device)[:, None]

    with intervening(Adapter(model), [_on_vectors(target, rows.shape[1], move)]):
        yield


@contextlib.contextmanager
def erase(
    model: Model | Lens,
    direction: Any,
    *,
    centre: Any = None,
    site: str | None = None,
    layer: int | None = None,
    head: int | None = None,
    positions: Positions = None,
) -> Iterator[None]:
    """Remove a variable, or some directions, from activations inside a `with` block.

    An `Encoding` is erased by LEACE, the least change after which no linear probe can read its
    variable (Belrose et al. 2023). Anything else is held at `centre` along its directions. For a
    probe, that fixes its own reading at its mean, and another probe may still find the target.

    Args:
        model: `run.model`, or a TransformerLens model.
        direction: An `Encoding`, an `Alignment`, a fitted linear probe, or vectors, [dim] or
            [k, dim].
        centre: The point whose projection is kept. By default the mean activation on which the
            direction was fitted, or zero for plain vectors.
        site: As in `steer`.
        layer: As in `steer`.
        head: As in `steer`.
        positions: As in `steer`.

    Returns:
        A context manager, which leaves the model as it was even if your code raises.
    """

    def project(read: Tensor, write: Tensor, origin: Tensor, x: Vectors, _: Batch) -> Vectors:
        return x - (x - origin.to(x)) @ read.to(x) @ write.to(x)

    interventions = []
    for target, rows, mean in _located(direction, site, layer, head, positions):
        width, origin = (
            rows.shape[1],
            arguments.tensor("centre", mean if centre is None else centre).float(),
        )
        require(origin.numel() in (1, width), f"centre must be a vector of {width} numbers.")
        if isinstance(direction, Encoding):
            read, write = direction.removed
            if direction.pooled:
                warnings.warn(
                    "This encoding pools several positions, so a probe for one of them may still "
                    "read the variable. Measure and erase an encoding for each position.",
                    stacklevel=3,
                )
            if direction.rows < 4 * width:
                warnings.warn(
                    f"This encoding was measured on {direction.rows} activations of width {width}, "
                    "so on other prompts the variable may stay readable. Give it more prompts.",
                    stacklevel=3,
                )
        else:
            _, sizes, basis = torch.linalg.svd(rows, full_matrices=False)
            write = basis[sizes > 1e-5 * sizes[0]].float()
            read = write.T
        interventions.append(_on_vectors(target, width, partial(project, read, write, origin)))
    with intervening(Adapter(model), interventions):
        yield


def _located(
    direction: Any, name: str | None, layer: int | None, head: int | None, positions: Positions
) -> Sequence[_Directions]:
    """The directions at each of their sites, with whatever the caller named in place of their own."""
    if isinstance(direction, Alignment):
        rows = [_rows(basis.T) for basis in direction.bases]
        own = list(map(_Directions, direction.sites, rows, direction.centres))
    elif isinstance(direction, Encoding):
        own = [_Directions(direction.site, direction.directions.double(), direction.centre)]
    else:
        rows = [_rows(getattr(direction, "directions", direction))]
        place = getattr(direction, "site", ("resid_post", None, None))
        name, layer = name or place[0], place[1] if layer is None else layer
        head = place[2] if head is None else head
        if layer is None:
            raise InputError("Say where to act: pass layer=, and site= unless it is resid_post.")
        require(
            name not in ("q", "k", "v"),
            f"Steer or erase at z, not {name}: some models share or ignore it.",
        )
        require(head is not None or name != "z", "z needs head=.")
        own = [
            _Directions(Site(name, layer, head=head), rows[0], getattr(direction, "centre", 0.0))
        ]
    given = {"name": name, "layer": layer, "head": head, "positions": positions}
    changes: dict[str, Any] = {field: value for field, value in given.items() if value is not None}
    require(
        len(own) == 1 or not changes,
        "An alignment that spans several sites acts at those. Leave out site, layer, head and positions.",
    )
    return [each._replace(site=replace(each.site, **changes)) for each in own]


def _rows(directions: Any) -> Float[Tensor, "direction width"]:
    advice = (
        "direction must be an encoding, an alignment, a fitted linear probe, or finite vectors "
        "[dim] or [k, dim], not all zero."
    )
    try:
        rows = arguments.tensor("direction", directions).detach().cpu().double()
    except InputError:
        raise InputError(advice) from None
    require(rows.ndim in (1, 2) and rows.isfinite().all() and rows.any(), advice)
    return torch.atleast_2d(rows)


def _on_vectors(site: Site, width: int, change: Callable[[Tensor, Batch], Tensor]) -> Intervention:
    """Make the change in float32, on one vector for each position, with heads side by side."""
    several_heads = site.name in HEAD_SITES and not isinstance(site.head, int)
    axes = 0 if isinstance(site.neurons, int) else 1 + several_heads

    def apply(x: Float[Tensor, "batch ..."], chunk: Batch) -> Float[Tensor, "batch ..."]:
        own = x.shape[x.ndim - axes :].numel()
        require(own == width, f"The direction has {width} numbers and {site.name} has {own}.")
        return change(x.float().reshape(len(x), -1, width), chunk).view(x.shape)

    return Intervention(site, apply)
