"""Counterfactual regression: what would y_z have been, had x_z been x_cf?"""

from cfinterp.tasks.regression.mechanisms import register_mechanism
from cfinterp.tasks.regression.task import Regression

__all__ = ["Regression", "register_mechanism"]
