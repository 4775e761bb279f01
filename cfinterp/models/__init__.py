"""Transformers that read real-valued tokens and are TransformerLens models underneath."""

from cfinterp.models.adapter import Adapter
from cfinterp.models.config import ModelConfig
from cfinterp.models.hugging_face import load_pretrained, loading_warnings
from cfinterp.models.model import Model
from cfinterp.models.wiring import NotASum

__all__ = ["Adapter", "Model", "ModelConfig", "NotASum", "load_pretrained", "loading_warnings"]
