"""Moving activations along a direction, or erasing it, for a block of code."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from cfinterp.errors import InputError, require
from cfinterp.hooks.edits import position_mask
from cfinterp.hooks.sites import (
    Positions,
    check_editable,
    check_heads,
    check_layers,
    hook_name,
    resolve_positions,
)
from cfinterp.models import Model
from cfinterp.models.lens import Lens, attached
from cfinterp.models.model import RUNNING
from cfinterp.models.running import lens_of
from cfinterp.tasks import Batch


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
    """Inside the block, activations are moved along `direction`.

    Given a fitted linear probe, this is the shortest move at the probe's own site that raises its
    reading by `amount`: a number, or one for each output. Given a vector, with `site` and `layer`,
    `amount` times the vector is added.
    """
    rows, amounts = _rows(direction), torch.as_tensor(amount).detach().cpu().double().flatten()
    require(
        len(amounts) in (1, len(rows)) and amounts.isfinite().all(),
        f"amount must be a finite number, or one for each of the {len(rows)} directions.",
    )
    require(
        len(amounts) > 1 or not getattr(direction, "classes", None),
        "Raising every class alike changes nothing. Give an amount for each of `probe.classes`.",
    )
    along = torch.linalg.pinv(rows, rtol=1e-5) if hasattr(direction, "directions") else rows.T
    shift = along @ amounts.expand(len(rows))
    with _changing(
        model,
        direction,
        (site, layer, head),
        positions,
        lambda x: x + shift.to(x.dtype).to(x.device),
    ):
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
    """Inside the block, activations are held at `centre` along `direction`.

    `direction` is a fitted linear probe, whose centre is its training mean, or vectors [..., dim],
    whose centre is zero. The probe then reads a constant; another may still find the target.
    """
    rows = _rows(direction)
    _, sizes, basis = torch.linalg.svd(rows, full_matrices=False)
    basis = basis[sizes > 1e-5 * sizes[0]].float()
    origin = torch.as_tensor(
        getattr(direction, "centre", 0.0) if centre is None else centre
    ).float()
    require(
        origin.numel() in (1, rows.shape[1]), f"centre must be a vector of {rows.shape[1]} numbers."
    )

    def project(x: Float[Tensor, "... dim"]) -> Float[Tensor, "... dim"]:
        return x - (x - origin.to(x)) @ basis.to(x).T @ basis.to(x)

    with _changing(model, direction, (site, layer, head), positions, project):
        yield


def _rows(direction: Any) -> Float[Tensor, "direction dim"]:
    rows = torch.as_tensor(getattr(direction, "directions", direction)).detach().cpu().double()
    require(
        rows.ndim in (1, 2) and rows.isfinite().all() and rows.any(),
        "direction must be a fitted linear probe, or finite vectors [dim] or [k, dim], not all zero.",
    )
    return torch.atleast_2d(rows)


def _changing(
    model: Model | Lens,
    direction: Any,
    place: tuple[str | None, int | None, int | None],
    positions: Positions,
    change: Callable[[Tensor], Tensor],
) -> contextlib.AbstractContextManager[None]:
    lens, width = lens_of(model), _rows(direction).shape[1]
    own = getattr(direction, "site", ("resid_post", None, None))
    site = place[0] or own[0]
    layer, head = own[1] if place[1] is None else place[1], own[2] if place[2] is None else place[2]
    if layer is None:
        raise InputError("Say where to act: pass layer=, and site= unless it is resid_post.")
    check_editable(lens, site)
    require(
        site not in ("q", "k", "v"),
        f"Steer or erase at z, not {site}: some models share or ignore it.",
    )
    check_layers(lens, [layer])
    require(
        (head is not None) == (site == "z"),
        f"{site} needs head=." if head is None else f"{site} has no heads; leave out head=.",
    )
    check_heads(lens, [] if head is None else [(layer, head)])

    def hook(
        activation: Float[Tensor, "batch pos ..."], hook: Any
    ) -> Float[Tensor, "batch pos ..."]:
        require(
            activation.shape[-1] == width,
            f"The direction has {width} numbers and {site} has {activation.shape[-1]}.",
        )
        chosen = position_mask(_where(positions, activation), activation)
        if head is not None:
            heads = torch.arange(activation.shape[2], device=activation.device)
            chosen = chosen & heads.eq(head)[:, None]
        return torch.where(chosen, change(activation.float()).to(activation.dtype), activation)

    return attached(lens, [(hook_name(site, layer), hook)])


def _where(positions: Positions, activation: Float[Tensor, "batch pos ..."]) -> Tensor | None:
    """Positions in the prompts now running. A call made straight to a lens has no named ones."""
    if positions is None:
        return None
    chunk = RUNNING.get()
    if chunk is None:
        require(
            activation.shape[1] > 1
            or (isinstance(positions, int | str) and positions in (-1, "last")),
            "The model is reading one token, as `generate` does with its cache, so its position is "
            "unknown. Pass use_past_kv_cache=False, or leave positions out.",
        )
        blank = torch.zeros(activation.shape[:2], dtype=torch.long)
        chunk = Batch(
            inputs=blank, read_at=blank, positions={"last": blank[:, 0] + blank.shape[1] - 1}
        )
    if isinstance(positions, Tensor) and positions.ndim and chunk.rows is not None:
        require(
            chunk.rows.max() < len(positions), "A tensor of positions needs a row for every prompt."
        )
        positions = positions[chunk.rows.to(positions.device)]
    return resolve_positions(chunk, positions)
