"""Reading and changing a model's activations. Everything here takes any TransformerLens model."""

from cfinterp.hooks.ablation import ablate, ablation_sweep
from cfinterp.hooks.circuits import find_circuit
from cfinterp.hooks.collection import collect, stream
from cfinterp.hooks.descriptions import describe_attention
from cfinterp.hooks.interchanges import interchange
from cfinterp.hooks.patching import patch
from cfinterp.hooks.paths import path_patch
from cfinterp.hooks.scores import head_scores
from cfinterp.hooks.steering import erase, steer

__all__ = [
    "ablate",
    "ablation_sweep",
    "collect",
    "describe_attention",
    "erase",
    "find_circuit",
    "head_scores",
    "interchange",
    "patch",
    "path_patch",
    "steer",
    "stream",
]
