"""Fitted probes, to use again and to save."""

import dataclasses
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import safetensors
import safetensors.torch
import torch
from jaxtyping import Float
from torch import Tensor

from cfinterp.activations import Activations
from cfinterp.devices import full_precision
from cfinterp.errors import InputError, require, require_choice
from cfinterp.files import read_tensors, write_atomic
from cfinterp.options import build
from cfinterp.probes.evaluation.table import COLUMNS
from cfinterp.probes.fitters.base import Fitted
from cfinterp.probes.inputs.features import Origin, by_site, take
from cfinterp.probes.inputs.labels import Target
from cfinterp.probes.registry import HINT, PROBES

FORMAT, VERSION = "cfinterp-probes", 1
LEAST_GAIN = 0.02


@dataclass(frozen=True, eq=False, repr=False)
class FittedProbe:
    """One probe, for one site and target, as `Bank.get` returns it."""

    _fitted: Fitted
    caveat: str = ""
    """A sentence if its held-out score shows that it reads nothing, and otherwise empty."""

    def __repr__(self) -> str:
        return f"FittedProbe({self._fitted.probe.name} for {self.target!r} at {self.site})"

    @property
    def site(self) -> Origin:
        """Its site, layer and head."""
        return self._fitted.sites[0]

    @property
    def target(self) -> str:
        """What it predicts."""
        return self._fitted.targets[0].name

    @property
    def classes(self) -> tuple[Any, ...] | None:
        """The class of each output; None for real values."""
        return self._fitted.targets[0].classes

    @property
    def centre(self) -> Float[Tensor, " dim"]:
        """The mean training activation; zero for a probe that does not standardise."""
        centre, origin = self._fitted.frame["centre"][0, 0], self._fitted.frame.get("origin")
        return centre if origin is None else centre.cpu() + origin

    @property
    def directions(self) -> Float[Tensor, "output dim"]:
        """For a linear probe, how each output changes with the raw activation."""
        frame = self._fitted.frame
        weights = self._fitted.probe.weights(self._fitted.params)[0, 0] * frame["gain"][0]
        return (
            weights * frame["y_scale"][0, 0].float().to(weights.device)
            if "y_scale" in frame
            else weights
        )

    @full_precision()
    def outputs(self, features: Any) -> Float[Tensor, "... output"]:
        """Apply the probe.

        Args:
            features: Collected activations, a dict of arrays by site, or an array [..., dim].

        Returns:
            Logits or values, in float32. Values whose mean is beyond ±100,000 keep float64.
        """
        frame, (site, layer, head) = self._fitted.frame, self.site
        if isinstance(features, Activations) and layer is not None and (site, layer) in features:
            features = (
                features[site, layer] if head is None else features[site, layer][..., head, :]
            )
        elif isinstance(features, Mapping):
            features = by_site(features).get(self.site)
            require(features is not None, f"These features lack the probe's site, {self.site}.")
        x = features if isinstance(features, Tensor) else np.asarray(features)
        dim = frame["centre"].shape[-1]
        wrong = f"This probe reads finite vectors of {dim} numbers; got {list(x.shape)}."
        require(x.shape[-1:] == (dim,), wrong)
        rows = take(x.reshape(-1, dim), torch.arange(math.prod(x.shape[:-1])), frame.get("origin"))
        require(rows.isfinite().all(), wrong)
        outputs = self._fitted.outputs(rows[None].to(frame["centre"]))[0, 0].T
        if "y_centre" not in frame or frame["y_centre"].abs().max() < 1e5 or rows.is_mps:
            outputs = outputs.float()
        return outputs.reshape(*x.shape[:-1], outputs.shape[1]).to(rows.device)

    def predict(self, features: Any) -> np.ndarray:
        """Predict the target.

        Args:
            features: As for `outputs`.

        Returns:
            The most likely class, as it was given, or the values [..., channel].
        """
        outputs = self.outputs(features).cpu().numpy()
        if self.classes is None:
            return outputs
        mixed = len({*map(type, self.classes)}) > 1  # NumPy would turn them all into text
        return np.array(self.classes, object if mixed else None)[outputs.argmax(-1)]


@dataclass(frozen=True, eq=False, repr=False)
class Bank:
    """Fitted probes with their table, as `fit_bank` and `load` return them.

    Attributes:
        table: The scores, as `fit` returns them.
        probes: The probes for the true labels.
    """

    table: pd.DataFrame
    probes: tuple[FittedProbe, ...]

    def __post_init__(self) -> None:
        caveats = _caveats(self.table)
        keys = [(each.target, *each.site, each._fitted.probe.name) for each in self.probes]
        marked = [
            dataclasses.replace(each, caveat=caveats.get(key, ""))
            for each, key in zip(self.probes, keys, strict=True)
        ]
        object.__setattr__(self, "probes", tuple(marked))

    def __repr__(self) -> str:
        return f"Bank({len(self.probes)} probes)"

    def get(
        self,
        target: str | None = None,
        site: str | None = None,
        layer: int | None = None,
        head: int | None = None,
        probe: str | None = None,
    ) -> FittedProbe:
        """Find the one probe that matches whatever is given.

        Args:
            target: The target's name.
            site: The site's name, such as "resid_post".
            layer: Its layer.
            head: Its head.
            probe: The kind of probe, such as "ridge".

        Returns:
            The probe. No match, or several, is an error that lists some.
        """
        wanted = (target, site, layer, head, probe)
        found = [
            each
            for each in self.probes
            if all(
                w in (None, have)
                for w, have in zip(
                    wanted, (each.target, *each.site, each._fitted.probe.name), strict=True
                )
            )
        ]
        examples = ", ".join(map(repr, (found or self.probes)[:4]))
        require(
            len(found) == 1,
            f"{len(found)} probes match, not 1. Name the target, site, layer, head or probe of one, "
            f"such as {examples}.",
        )
        return found[0]

    def save(self, path: str | Path, overwrite: bool = False) -> None:
        """Write one safetensors file, which `probes.load` opens.

        Args:
            path: The file.
            overwrite: Replace it if it exists.
        """
        file = Path(path)
        require(
            overwrite or not file.exists(), f"{file} exists. Pass overwrite=True to replace it."
        )
        tensors: dict[str, Tensor] = {}
        entries = []
        for index, each in enumerate(self.probes):
            fitted = each._fitted
            for part, named in (("params", fitted.params), ("frame", fitted.frame)):
                tensors |= {f"{index}/{part}/{k}": t.cpu().contiguous() for k, t in named.items()}
            setting = {"probe": fitted.probe.name, "options": dataclasses.asdict(fitted.probe)}
            entries.append(
                {"site": each.site, "target": each.target, "classes": each.classes, **setting}
            )
        table = self.table.astype(object).where(self.table.notna(), None).to_numpy().tolist()
        about = json.dumps({"version": VERSION, "probes": entries, "table": table}, default=_plain)
        write_atomic(file, safetensors.torch.save(tensors, {FORMAT: about}))


def load(path: str | Path) -> Bank:
    """Open what `Bank.save` wrote, on the CPU. A probe of your own must be registered first.

    Args:
        path: The file.

    Returns:
        The probes, with their table.
    """
    try:
        stored, metadata = read_tensors(path)
        about = json.loads(metadata[FORMAT])
        parts: list[dict[str, dict[str, Tensor]]] = [
            {"params": {}, "frame": {}} for _ in about["probes"]
        ]
        for key, tensor in stored.items():
            index, part, name = key.split("/", 2)
            parts[int(index)][part][name] = tensor
    except (OSError, safetensors.SafetensorError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"{path} is missing, truncated or not from Bank.save ({error}).") from None
    require(about["version"] == VERSION, f"{path} is from a later cfinterp. Upgrade to open it.")
    kept = []
    for entry, tensors in zip(about["probes"], parts, strict=True):
        require_choice("probe", entry["probe"], PROBES, HINT)
        probe = build(PROBES[entry["probe"]], entry["options"], "option")
        classes = entry["classes"] and tuple(entry["classes"])
        labels = Target(entry["target"], torch.zeros(1, 0, dtype=torch.long), classes)
        kept.append(FittedProbe(Fitted(probe, (Origin(*entry["site"]),), (labels,), **tensors)))
    numbers = dict.fromkeys(("score", "low", "high", "control", "complexity"), float)
    table = pd.DataFrame(about["table"], columns=COLUMNS).astype(
        {"layer": "Int64", "head": "Int64", **numbers}
    )
    return Bank(table, tuple(kept))


def _caveats(table: pd.DataFrame) -> dict[tuple[Any, ...], str]:
    """A sentence for each probe that is not clearly better than a guess, by target, site and kind."""
    found = {}
    scored = table[table["metric"].isin(["r2", "accuracy"])].sort_values("low", kind="stable")
    for row in scored.astype(object).where(scored.notna(), None).itertuples():
        guess: float | None
        if row.metric == "r2":
            guess, figure = 0.0, "R²"
        else:
            guess, figure = row.control if row.control_kind == "permutation" else None, "accuracy"
        blind = guess is not None and row.low is not None and row.low < guess + LEAST_GAIN
        found[row.target, row.site, row.layer, row.head, row.probe] = (
            f"This probe reads next to nothing of {row.target!r}: its {figure} on held-out rows is "
            f"{row.score or 0:z.2f}, where a guess gets {guess or 0:.2f}."
            if blind
            else ""
        )
    return found


def _plain(value: Any) -> Any:
    """A NumPy number as a plain one, and a class that JSON cannot hold, such as a date, as text."""
    return value.item() if isinstance(value, np.number) else str(value)
