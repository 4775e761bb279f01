"""Transformers that read real-valued tokens and are TransformerLens models underneath."""

from cfinterp.models.config import ModelConfig
from cfinterp.models.lens import load_pretrained
from cfinterp.models.model import Model

__all__ = ["Model", "ModelConfig", "load_pretrained"]
