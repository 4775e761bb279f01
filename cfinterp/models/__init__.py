"""Transformers that read real-valued tokens and are TransformerLens models underneath."""

from cfinterp.arguments import convert_arguments
from cfinterp.errors import NotASum
from cfinterp.models.adapter import Adapter
from cfinterp.models.config import ModelConfig
from cfinterp.models.model import Model
from cfinterp.models.seam.hugging_face import load_pretrained, loading_warnings
from cfinterp.models.untrained import untrained_copy

__all__ = [
    "Adapter",
    "Model",
    "ModelConfig",
    "NotASum",
    "load_pretrained",
    "loading_warnings",
    "untrained_copy",
]
convert_arguments(globals())
