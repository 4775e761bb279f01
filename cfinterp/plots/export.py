"""Figures as PDF files, by kaleido and the system's Chrome or Chromium."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path

import plotly.graph_objects as go

from cfinterp.errors import InputError, require
from cfinterp.files import write_atomic


def check_pdf_export() -> None:
    """Refuse before any work is done if kaleido is missing."""
    require(
        importlib.util.find_spec("kaleido"),
        'PDF export needs kaleido. In a clone, run: pip install ".[pdf]"',
    )


def write_pdfs(figures: Sequence[go.Figure], out: Path) -> None:
    """Write figure-1.pdf, figure-2.pdf, ... Nothing is fetched from the network."""
    import kaleido

    for number, figure in enumerate(figures, start=1):
        size = {"format": "pdf", "width": 1000, "height": figure.layout.height}
        try:
            content = kaleido.calc_fig_sync(figure, opts=size, kopts={"mathjax": False})
        except Exception as error:  # kaleido and its browser driver share no base class
            raise InputError(
                f"PDF export failed ({error}). It needs Chrome or Chromium."
            ) from error
        write_atomic(out / f"figure-{number}.pdf", content)
