"""Did this transformer learn the causal structure behind its data, and where?"""

from importlib.metadata import version

from cfinterp.errors import DivergenceError, InputError
from cfinterp.training import Config, Run, load, sweep, train

__version__ = version("cfinterp")
__all__ = ["Config", "DivergenceError", "InputError", "Run", "load", "sweep", "train"]
