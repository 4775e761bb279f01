"""Figures as PDF, PNG or SVG files, by kaleido and the system's Chrome or Chromium."""

import asyncio
import importlib.util
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal, get_args

import plotly.graph_objects as go

from cfinterp.errors import InputError, require, require_choice
from cfinterp.files import write_atomic

Format = Literal["pdf", "png", "svg"]


def check_pdf_export(kind: Format = "pdf") -> None:
    """Refuse before any work is done if the format is unknown or kaleido is missing."""
    require_choice("figure format", kind, get_args(Format))
    require(
        importlib.util.find_spec("kaleido"),
        f'{kind.upper()} export needs kaleido. In a clone, run: pip install ".[pdf]"',
    )


def write_pdfs(figures: Sequence[go.Figure], out: Path) -> None:
    """Write figure-1.pdf, figure-2.pdf, and so on."""
    write_figures({f"figure-{i}": figure for i, figure in enumerate(figures, 1)}, out, "pdf")


def write_figures(figures: Mapping[str, go.Figure], out: Path, kind: Format) -> list[Path]:
    """Write NAME.KIND for each figure, without menus or sliders. Nothing uses the network."""
    check_pdf_export(kind)
    if not figures:
        return []
    try:
        with ThreadPoolExecutor(1) as thread:  # a notebook's own thread already runs an event loop
            images = thread.submit(asyncio.run, _render(list(figures.values()), kind)).result()
    except Exception as error:  # kaleido and its browser driver share no base class
        raise InputError(
            f"{kind.upper()} export failed ({error}). It needs Chrome or Chromium."
        ) from error
    paths = [out / f"{name}.{kind}" for name in figures]
    for path, image in zip(paths, images, strict=True):
        write_atomic(path, image)
    return paths


async def _render(figures: list[go.Figure], kind: Format) -> list[bytes]:
    import kaleido
    from choreographer.browsers import Chromium

    class Offline(Chromium):
        def get_cli(self) -> list[str]:
            return [*super().get_cli(), "--disable-background-networking", "--disable-quic"]

    images = []
    async with kaleido.Kaleido(mathjax=False, browser_cls=Offline) as browser:
        for figure in figures:
            still = figure.to_dict()
            still["layout"] |= {"updatemenus": [], "sliders": []}
            size = {"width": figure.layout.width or 1000, "height": figure.layout.height or 450}
            options = {"format": kind, "scale": 2 if kind == "png" else 1, **size}
            images.append(await browser.calc_fig(still, opts=options))
    return images
