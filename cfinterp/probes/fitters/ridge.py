"""Ridge probes in closed form, from sums taken a chunk of rows at a time.

Memory: two dim × dim matrices of float64 a site, however many rows there are.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from cfinterp.probes.fitters.base import Fitted, gain_for
from cfinterp.probes.fitters.linear import ConvexProbe
from cfinterp.probes.inputs.features import CHUNK_ROWS, Features, Origin
from cfinterp.probes.inputs.labels import Targets, labellings, leaders
from cfinterp.probes.inputs.splits import TRAIN, VALIDATION, Split


@dataclass(frozen=True)
class Ridge(ConvexProbe):
    """Least squares with penalty alpha ‖w‖², as in scikit-learn. Classes are fitted one-hot.

    Args:
        alpha: The penalty, or several for the validation rows to choose among.
    """

    name = "ridge"
    option = "alpha"

    alpha: float | tuple[float, ...] = tuple(10.0**power for power in range(-3, 7))


class _Sums:
    """Sums and products of features and labels over the rows of one part of the split."""

    def __init__(self) -> None:
        self.count = 0
        self.x = self.y = self.xx = self.xy = torch.zeros((), dtype=torch.float64)

    def add(self, x: Float[Tensor, "site rows dim"], y: Float[Tensor, "rows column"]) -> None:
        self.count += len(y)
        yx = F.pad(y, (0, 1), value=1.0).T.contiguous() @ x  # the ones give the sum of x
        self.x, self.y = self.x + yx[:, -1:], self.y + y.sum(0)
        self.xx, self.xy = self.xx + x.mT @ x, self.xy + yx[:, :-1].mT

    def about(
        self, x: Float[Tensor, "site 1 dim"], y: Float[Tensor, " column"]
    ) -> tuple[Float[Tensor, "site dim dim"], Float[Tensor, "site dim column"]]:
        """The two products, with features measured from `x` and labels from `y`."""
        rest = self.x - self.count * x
        return self.xx - rest.mT * x - x.mT * self.x, self.xy - rest.mT * y - x.mT * self.y


def fit_ridge(
    settings: Sequence[Ridge],
    features: Features,
    families: list[Targets],
    split: Split,
) -> list[tuple[Fitted, Float[Tensor, "site labelling"]]]:
    """Every site and labelling from one pass over the features, each with its validation loss."""
    device = torch.device("cpu") if features.device.type == "mps" else features.device  # float64
    blocks = features.blocks(min(features.rows, CHUNK_ROWS))
    sums = {(block, part): _Sums() for block in blocks for part in (TRAIN, VALIDATION)}
    origins: dict[tuple[Origin, ...], Tensor] = {}
    for within, arrays in features.chunks():
        for part in (TRAIN, VALIDATION):
            if not len(rows := split.rows(part, within)):
                continue
            y = torch.cat([_columns(family, rows + within.start) for family in families], 1).to(
                device
            )
            for block in blocks:
                x = features.gather(arrays, block, rows).to(device).double()
                # Measuring from a first row keeps large means from swamping the products.
                sums[block, part].add(x.sub_(origins.setdefault(block, x[:, :1].clone())), y)
    return [
        result
        for probe in settings
        for block in blocks
        for result in _solve(
            probe,
            block,
            families,
            origins[block],
            sums[block, TRAIN],
            sums[block, VALIDATION],
            features.device,
        )
    ]


def _columns(targets: Targets, rows: Int[Tensor, " rows"]) -> Float[Tensor, "rows column"]:
    y = labellings(targets, rows)
    y = y if y.is_floating_point() else F.one_hot(y, targets[0].outputs).double()
    return y.movedim(1, 0).flatten(1)


def _solve(
    probe: Ridge,
    block: tuple[Origin, ...],
    families: list[Targets],
    origin: Float[Tensor, "site 1 dim"],
    train: _Sums,
    validation: _Sums,
    device: torch.device,
) -> list[tuple[Fitted, Float[Tensor, "site labelling"]]]:
    x_mean, y_mean = train.x / train.count, train.y / train.count
    gram, cross = train.about(x_mean, y_mean)
    gain = gain_for(x_mean + origin, gram.diagonal(0, 1, 2)[:, None] / train.count)
    values, vectors = torch.linalg.eigh(gram * gain * gain.mT)
    alphas = gram.new_tensor(probe.candidates(validation.count))
    shrunk = (vectors.mT @ (cross * gain.mT)) / (
        values.clamp_min(0)[..., None] + alphas[:, None, None, None]
    )
    weights = vectors @ shrunk  # [alpha, site, dim, column]
    gram, cross = validation.about(x_mean, y_mean)
    raw = weights * gain.mT
    losses = (raw * (gram @ raw - 2 * cross)).sum(2)  # up to a constant for each column

    frame = {"centre": (x_mean + origin).float().to(device), "gain": gain.float().to(device)}
    # float32 cannot hold the centre exactly; the bias makes up the difference.
    slip = (frame["centre"].to(origin.device) - origin - x_mean) * gain
    results, start = [], 0
    for family in families:
        shape = (len(leaders(family)), family[0].outputs)
        columns = slice(start, start := start + shape[0] * shape[1])
        loss, best = losses[..., columns].unflatten(-1, shape).sum(-1).min(0)
        best = best[:, leaders(family)]
        options = weights[..., columns].mT.unflatten(2, shape)
        weight = options.take_along_dim(best[None, ..., None, None], 0)[0]
        params = {"weight": weight, "bias": weight @ slip.mT[:, None], "chosen": alphas[best]}
        params = {name: tensor.float().to(device) for name, tensor in params.items()}
        centre = y_mean[columns].view(1, *shape, 1).cpu()
        scaling = {"y_centre": centre, "y_scale": torch.ones_like(centre)}
        results.append((Fitted(probe, block, family, params, frame | scaling), loss.cpu()))
    return results
