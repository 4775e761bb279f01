"""Did this transformer learn the causal structure behind its data, and where?"""

from collections.abc import Collection
from importlib.metadata import version
from typing import Any

from cfinterp import causal
from cfinterp.errors import DivergenceError, InputError
from cfinterp.training import Config, Run, load, sweep, train

__version__ = version("cfinterp")
__all__ = ["Config", "DivergenceError", "InputError", "Run", "load", "sweep", "train"]


def _draw_graph(parents: Any, observed: Collection[str]) -> Any:
    from cfinterp.plots import causal_graph  # plotly is imported only when something is drawn

    return causal_graph(parents, observed=observed)


causal.Graph._drawing = _draw_graph
