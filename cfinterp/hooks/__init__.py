"""Reading and changing a model's activations. Everything here takes any TransformerLens model."""

from cfinterp.hooks.ablation import ablate, ablation_sweep
from cfinterp.hooks.collection import collect, stream
from cfinterp.hooks.descriptions import describe_attention
from cfinterp.hooks.scores import head_scores

__all__ = ["ablate", "ablation_sweep", "collect", "describe_attention", "head_scores", "stream"]
