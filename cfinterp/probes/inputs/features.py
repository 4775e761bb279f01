"""Whatever is probed, seen as sites that each give a row of features for every example."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from cfinterp.activations import Activations, ActivationStream
from cfinterp.devices import Device, resolve_device, seeded
from cfinterp.errors import InputError, require

BLOCK_VALUES = {"cpu": 2**21, "other": 2**27}
"""Sites are fitted together up to this many feature values: on a CPU, what stays in cache."""
CHUNK_ROWS = 8192
MAX_DIM = 16_384


class Origin(NamedTuple):
    """Where features come from. Plain arrays have no layer or head."""

    site: str
    layer: int | None = None
    head: int | None = None

    def __str__(self) -> str:
        numbers = ".".join(str(part) for part in self[1:] if part is not None)
        return f"{self.site} {numbers}".strip()


Arrays = dict[Origin, Any]
"""Each site's [rows, dim] tensor or NumPy array. An array may be a memory map."""


class Features:
    """Collected or streamed activations, a dict of [rows, dim] arrays, or one such array."""

    def __init__(self, source: Any, device: Device | None = None) -> None:
        self._stream = source if isinstance(source, ActivationStream) else None
        self._arrays = by_site(next(iter(source)) if self._stream else source)
        first = next(iter(self._arrays.values()))
        self.dims = {site: array.shape[1] for site, array in self._arrays.items()}
        collected = isinstance(source, Activations | ActivationStream)
        self.position: str | None = source.position if collected else None
        self.mask: Bool[Tensor, "batch ..."] = (
            source.mask.cpu() if collected else torch.ones(len(first), dtype=torch.bool)
        )
        own = first.device if isinstance(first, Tensor) else torch.device("cpu")
        self.device = own if device is None else resolve_device(device)
        found = {} if collected else {site: _origin(site, x) for site, x in self._arrays.items()}
        self.origins = {site: origin for site, origin in found.items() if origin is not None}
        """What is subtracted from features that lie too far from zero for float32."""

    @property
    def rows(self) -> int:
        """The number of rows, padding included."""
        return self.mask.numel()

    def whole(self) -> Arrays:
        """Every row at once."""
        require(
            self._stream is None,
            'Only probe="ridge" fits from a stream. For other probes use hooks.collect.',
        )
        return self._arrays

    def chunks(self) -> Iterator[tuple[slice, Arrays]]:
        """The rows a part at a time, each with its place among all rows."""
        start = 0
        for arrays in map(by_site, self._stream) if self._stream else [self._arrays]:
            for offset in range(0, len(next(iter(arrays.values()))), CHUNK_ROWS):
                part = {site: array[offset : offset + CHUNK_ROWS] for site, array in arrays.items()}
                stop = start + len(next(iter(part.values())))
                yield slice(start, stop), part
                start = stop

    def blocks(self, rows: int, most: int | None = None) -> list[tuple[Origin, ...]]:
        """Groups of at most `most` sites of one width, sized for `rows` rows."""
        by_width = defaultdict(list)
        for site, width in self.dims.items():
            by_width[width].append(site)
        room, blocks = BLOCK_VALUES.get(self.device.type, BLOCK_VALUES["other"]), []
        for width, sites in by_width.items():
            size = max(1, min(room // (rows * width), most or len(sites)))
            blocks += [tuple(sites[i : i + size]) for i in range(0, len(sites), size)]
        return blocks

    def gather(
        self, arrays: Arrays, block: tuple[Origin, ...], rows: Int[Tensor, " rows"]
    ) -> Float[Tensor, "site rows dim"]:
        """Some rows of some sites, checked, as one new tensor on the fitting device."""
        parts = [take(arrays[site], rows, self.origins.get(site)) for site in block]
        x = (parts[0][None] if len(parts) == 1 else torch.stack(parts)).to(
            self.device, torch.float32
        )
        if not (finite := x.sum((1, 2)).isfinite()).all():
            raise InputError(
                f"The features of {str(block[int(finite.byte().argmin())])!r} hold NaN or infinity. "
                "Drop or fill those rows."
            )
        return x

    def hashes(self, rows: Int[Tensor, " rows"]) -> Iterator[Int[Tensor, " rows"]]:
        """A number for each row's features, a site at a time from the last. None for a stream."""
        for site, dim in reversed(self.dims.items()) if self._stream is None else ():
            salt = torch.randint(2**62, (dim,), generator=seeded("hash"))
            parts = (self.gather(self._arrays, (site,), part)[0].cpu() for part in rows.split(1024))
            yield torch.cat([(x.add_(0).view(torch.int32) * salt).sum(1) for x in parts])


def take(array: Any, rows: Int[Tensor, " rows"], origin: Tensor | None = None) -> Tensor:
    """Some rows of a tensor or an array, measured from `origin`, as a new tensor."""
    if isinstance(array, Tensor):
        x = array.detach().index_select(0, rows.to(array.device))
    else:
        x = torch.from_numpy(
            array[rows.numpy()].astype("f4" if origin is None else "f8", copy=False)
        )
    return x.float() if origin is None else (x.double() - origin.to(x.device)).float()


def _origin(site: Origin, array: Any) -> Float[Tensor, " dim"] | None:
    """Judged on a sample of rows. Features that no origin would bring into range are refused."""
    sample = array[:: max(1, len(array) // 256)]
    sample = sample.detach().cpu().double().numpy() if isinstance(sample, Tensor) else sample
    if not np.isfinite(sample).all():  # which `gather` refuses
        return None
    low, high = (end.astype(float) for end in (sample.min(0), sample.max(0)))
    require(
        1e-15 < (widest := (high - low).max()) < 1e15 or not widest,
        f"The features of {str(site)!r} vary by {widest:.0e}, which float32 cannot square. Rescale them.",
    )
    far = np.abs(low) > 1e4 * (high - low)
    far[far] = (sample[:, far] != sample[:, far].astype("f4")).any(0) & (high > low)[far]
    return torch.from_numpy(low * far) if far.any() else None


def by_site(source: Any) -> Arrays:
    """Collected activations, a dict of arrays or one array, as [rows, dim] for each site."""
    if isinstance(source, Activations):
        arrays: Arrays = {}
        for (name, layer), tensor in source.items():
            require(name != "pattern", "Attention patterns cannot be probed; collect z instead.")
            rows = tensor.flatten(0, source.mask.ndim - 1)
            heads = enumerate(rows.unbind(1)) if rows.ndim == 3 else [(None, rows)]
            arrays |= {Origin(name, layer, head): part for head, part in heads}
    else:
        named = source if isinstance(source, Mapping) else {"features": source}
        arrays = {
            Origin(*key) if isinstance(key, tuple) else Origin(str(key)): _matrix(key, value)
            for key, value in named.items()
        }
    require(arrays, "There are no features to probe.")
    lengths = {str(site): len(array) for site, array in arrays.items()}
    require(
        len(set(lengths.values())) == 1, f"Every site needs the same rows, but they have {lengths}."
    )
    widest = max(array.shape[1] for array in arrays.values())
    require(
        widest <= MAX_DIM,
        f"Features have {widest:,} dimensions and the limit is {MAX_DIM:,}. Project them first, "
        "or transpose the array if its rows are in columns.",
    )
    return arrays


def _matrix(name: Any, value: Any) -> Any:
    require(not np.ma.is_masked(value), f"The features of {name!r} have masked entries. Fill them.")
    require(
        not (hasattr(value, "toarray") or getattr(value, "is_sparse", False)),
        f"The features of {name!r} are sparse. Give a dense array.",
    )
    if not isinstance(value, Tensor):
        try:
            value = np.asarray(value)
            value = value if value.dtype.kind in "fiub" else value.astype(np.float32)
        except (TypeError, ValueError) as error:
            raise InputError(f"The features of {name!r} must be numbers: {error}") from None
    require(
        value.ndim == 2 and 0 not in value.shape,
        f"The features of {name!r} must have shape [rows, dim], not {list(value.shape)}.",
    )
    return value
