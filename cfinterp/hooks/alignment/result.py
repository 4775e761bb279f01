"""A subspace that alignment search found, with its score and controls."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from jaxtyping import Float
from torch import Tensor

from cfinterp.errors import InputError, require
from cfinterp.files import read_tensors, write_atomic
from cfinterp.hooks.core.sites import Site
from cfinterp.stats import UNDEFINED, Estimate, estimate

FORMAT, VERSION = "cfinterp-alignment", 1
CONTROLS = ("untrained", "shuffled", "random", "whole_site")


@dataclass(frozen=True, eq=False, repr=False)
class Alignment:
    """The subspace whose swap best does what swapping a variable should do.

    Attributes:
        variable: The variable's name.
        sites: The sites that are swapped together; usually one.
        bases: An orthonormal basis for each site, [width, rank].
        centres: The mean activation at each site over base and source prompts, [width].
        score: The score on pairs that were used neither to fit nor to choose. 1 is a perfect match.
        metric: `"explained_change"` for real outputs, where 0 is no better than doing nothing, or
            `"interchange_accuracy"` for classes.
        validation: The score on the pairs that are kept for choosing a site or a rank.
        controls: Scores on the same pairs as `score`. `"untrained"` is the same search in an
            untrained model, `"shuffled"` the same search for answers dealt to other pairs, and
            `"random"` a random subspace of this rank. All three should be low. `"whole_site"` swaps
            everything at the sites. At `mlp_post`, `"read_out"` swaps only the part of the subspace
            that the MLP's output weights read. If that is far below `score`, the search has woken a
            pathway that the model does not use.
        terms: Each scored pair's part of the score's numerator and denominator, [pairs, 2].
    """

    variable: str
    sites: tuple[Site, ...]
    bases: tuple[Tensor, ...]
    centres: tuple[Tensor, ...]
    score: Estimate
    metric: str
    validation: float
    controls: dict[str, Estimate]
    terms: Float[Tensor, "pairs 2"]

    def __repr__(self) -> str:
        where = "; ".join(map(str, self.sites))
        controls = "".join(f", {name} {each.value:z.2f}" for name, each in self.controls.items())
        return (
            f"Alignment({self.variable} at {where}, rank {self.rank}: {self.score:z.2f}{controls})"
        )

    @property
    def rank(self) -> int:
        """The number of directions at each site."""
        return self.bases[0].shape[1]

    @property
    def site(self) -> Site:
        """The site, if there is only one."""
        self._require_one()
        return self.sites[0]

    @property
    def basis(self) -> Float[Tensor, "width rank"]:
        """The orthonormal basis, if there is only one site."""
        self._require_one()
        return self.bases[0]

    def row(self) -> dict[str, Any]:
        """Describe this result as a row of a table.

        Returns:
            variable, site, layer, position, head, rank, score, low, high, validation, metric, and a
            column for each control. Where several sites differ, their values are joined by "+".
        """

        def joined(field: str) -> Any:
            values = [getattr(site, field) for site in self.sites]
            shown = ["chosen" if isinstance(value, Tensor) else value for value in values]
            distinct = list(dict.fromkeys(shown))
            return distinct[0] if len(distinct) == 1 else "+".join(map(str, distinct))

        return {
            "variable": self.variable,
            "site": joined("name"),
            "layer": joined("layer"),
            "position": joined("positions"),
            "head": joined("head"),
            "rank": self.rank,
            **dict(zip(("score", "low", "high"), self.score, strict=True)),
            "validation": self.validation,
            "metric": self.metric,
            **dict.fromkeys(CONTROLS, UNDEFINED.value),
            **{name: each.value for name, each in self.controls.items()},
        }

    def save(self, path: str | Path, overwrite: bool = False) -> None:
        """Write one safetensors file, which `Alignment.load` opens.

        Args:
            path: The file.
            overwrite: Replace it if it exists.
        """
        file = Path(path)
        require(
            overwrite or not file.exists(), f"{file} exists. Pass overwrite=True to replace it."
        )
        tensors, sites = {"terms": self.terms}, [dict(vars(site)) for site in self.sites]
        for i, site in enumerate(sites):
            tensors |= {f"basis/{i}": self.bases[i], f"centre/{i}": self.centres[i]}
            if isinstance(site["positions"], Tensor):
                tensors[f"positions/{i}"] = site.pop("positions")
        plain = ("variable", "score", "metric", "validation", "controls")
        about = {"version": VERSION, "sites": sites, **{k: getattr(self, k) for k in plain}}
        about["caveat"] = self.score.caveat
        tensors = {name: tensor.cpu().contiguous().clone() for name, tensor in tensors.items()}
        write_atomic(
            file, safetensors.torch.save(tensors, {FORMAT: json.dumps(about, default=list)})
        )

    @classmethod
    def load(cls, path: str | Path) -> "Alignment":
        """Open what `save` wrote, on the CPU.

        Args:
            path: The file.

        Returns:
            The alignment.
        """
        try:
            tensors, metadata = read_tensors(path)
            about = json.loads(metadata[FORMAT])
            if about["version"] == VERSION:
                numbers = range(len(about["sites"]))
                return cls(
                    about["variable"],
                    tuple(
                        Site(**{"positions": tensors.get(f"positions/{i}"), **about["sites"][i]})
                        for i in numbers
                    ),
                    tuple(tensors[f"basis/{i}"] for i in numbers),
                    tuple(tensors[f"centre/{i}"] for i in numbers),
                    estimate(torch.tensor(about["score"], dtype=torch.float64), about["caveat"]),
                    about["metric"],
                    about["validation"],
                    {name: Estimate(*each) for name, each in about["controls"].items()},
                    tensors["terms"],
                )
        except (OSError, KeyError, TypeError, ValueError, safetensors.SafetensorError) as error:
            raise InputError(
                f"{path} is not a file from `Alignment.save` ({error}). Check the path."
            ) from None
        raise InputError(f"{path} was saved by a newer cfinterp. Upgrade it.")

    def _require_one(self) -> None:
        require(
            len(self.sites) == 1,
            f"This alignment spans {len(self.sites)} sites. Use `.sites` and `.bases`.",
        )
