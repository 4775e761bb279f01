"""Fitting probes, and keeping them to use again."""

import dataclasses
import json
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
from cfinterp.errors import InputError, require, require_choice
from cfinterp.files import write_atomic
from cfinterp.options import build
from cfinterp.probes.base import Fitted
from cfinterp.probes.experiment import Experiment, Options
from cfinterp.probes.features import Site
from cfinterp.probes.labels import Labelling
from cfinterp.probes.registry import HINT, PROBES
from cfinterp.probes.table import COLUMNS, probe_table

FORMAT, VERSION = "cfinterp-probes", 1


def fit(features: Any, targets: Mapping[str, Any], **options: Any) -> pd.DataFrame:
    """Probe every site for every target, and return the table of held-out scores.

    `features` are collected or streamed activations, a dict of [rows, dim] arrays, or one array.
    Float targets are regressed on; integers and texts are classes. By default the split is by
    group, settings and epochs are chosen on validation rows, and each score has a label control
    and a 95% interval over groups. `probes.Options` lists the keywords.
    """
    return probe_table(Experiment(features, targets, build(Options, options, "option")))


def fit_bank(features: Any, targets: Mapping[str, Any], **options: Any) -> "Bank":
    """As `fit`, but keep the probes as well as the table."""
    experiment = Experiment(features, targets, build(Options, options, "option"))
    kept = tuple(FittedProbe(fitted.one(i, j)) for fitted, i, j in experiment.members)
    return Bank(probe_table(experiment), kept)


@dataclass(frozen=True, eq=False, repr=False)
class FittedProbe:
    """One probe, for one site and target."""

    _fitted: Fitted

    def __repr__(self) -> str:
        return f"FittedProbe({self._fitted.probe.name} for {self.target!r} at {self.site})"

    @property
    def site(self) -> Site:
        """Its site, layer and head."""
        return self._fitted.sites[0]

    @property
    def target(self) -> str:
        """What it predicts."""
        return self._fitted.labellings[0].target

    @property
    def classes(self) -> tuple[Any, ...] | None:
        """The class of each output; None for real values."""
        return self._fitted.labellings[0].classes

    @property
    def centre(self) -> Float[Tensor, " dim"]:
        """The mean training activation; zero for a probe that does not standardise."""
        return self._fitted.frame["centre"][0, 0]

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

    @torch.no_grad()
    def outputs(self, features: Any) -> Float[Tensor, "... output"]:
        """Logits or values, from collected activations or an array [..., dim]."""
        if isinstance(features, Activations):
            site, layer, head = self.site
            if layer is None or (site, layer) not in features:
                raise InputError(f"These activations lack the probe's site, {self.site}.")
            features = (
                features[site, layer] if head is None else features[site, layer][..., head, :]
            )
        centre = self._fitted.frame["centre"]
        if isinstance(features, pd.DataFrame):
            features = features.to_numpy(float, copy=True)
        x = torch.as_tensor(features)
        require(
            x.shape[-1:] == centre.shape[-1:] and x.isfinite().all(),
            f"This probe reads finite vectors of {centre.shape[-1]} numbers; got {list(x.shape)}.",
        )
        rows = x.reshape(1, -1, x.shape[-1]).to(centre)
        return self._fitted.outputs(rows)[0, 0].T.reshape(*x.shape[:-1], -1).float().to(x.device)

    def predict(self, features: Any) -> np.ndarray:
        """The most likely class, as it was given, or the values [..., channel]."""
        outputs = self.outputs(features).cpu().numpy()
        return outputs if self.classes is None else np.array(self.classes)[outputs.argmax(-1)]


@dataclass(frozen=True, eq=False, repr=False)
class Bank:
    """Fitted probes with their table."""

    table: pd.DataFrame
    probes: tuple[FittedProbe, ...]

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
        """The one probe that matches whatever is given."""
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
        """Write one safetensors file, which `probes.load` opens."""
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
        about = json.dumps({"version": VERSION, "probes": entries, "table": table})
        write_atomic(file, safetensors.torch.save(tensors, {FORMAT: about}))


def load(path: str | Path) -> Bank:
    """Open what `Bank.save` wrote, on the CPU. A probe of your own must be registered first."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            about = json.loads(file.metadata()[FORMAT])
            parts: list[dict[str, dict[str, Tensor]]] = [
                {"params": {}, "frame": {}} for _ in about["probes"]
            ]
            for key in file.keys():  # noqa: SIM118
                index, part, name = key.split("/", 2)
                parts[int(index)][part][name] = file.get_tensor(key).clone()
    except (OSError, safetensors.SafetensorError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"{path} is missing, truncated or not from Bank.save ({error}).") from None
    require(about["version"] == VERSION, f"{path} is from a later cfinterp. Upgrade to open it.")
    kept = []
    for entry, tensors in zip(about["probes"], parts, strict=True):
        require_choice("probe", entry["probe"], PROBES, HINT)
        probe = build(PROBES[entry["probe"]], entry["options"], "option")
        classes = entry["classes"] and tuple(entry["classes"])
        labels = Labelling(entry["target"], torch.zeros(0, dtype=torch.long), classes)
        kept.append(FittedProbe(Fitted(probe, (Site(*entry["site"]),), (labels,), **tensors)))
    numbers = dict.fromkeys(("score", "low", "high", "control", "complexity"), float)
    table = pd.DataFrame(about["table"], columns=COLUMNS).astype(
        {"layer": "Int64", "head": "Int64", **numbers}
    )
    return Bank(table, tuple(kept))
