"""Reading and changing a model's activations. Everything here takes any TransformerLens model."""

from cfinterp.hooks.ablation import ablate, ablation_sweep
from cfinterp.hooks.alignment.align import Alignments, align, align_sweep
from cfinterp.hooks.alignment.joint import swap_score
from cfinterp.hooks.alignment.result import Alignment
from cfinterp.hooks.attribution import attribute
from cfinterp.hooks.circuits import circuit_paths, find_circuit, find_core, resample_heads
from cfinterp.hooks.collection import collect, stream
from cfinterp.hooks.decay import attention_decay
from cfinterp.hooks.descriptions import describe_attention
from cfinterp.hooks.encodings import Encoding, encoding
from cfinterp.hooks.faithful import Faithfulness, faithfulness, find_edges
from cfinterp.hooks.interchanges import interchange
from cfinterp.hooks.interventions import intervene, predict
from cfinterp.hooks.patching import patch
from cfinterp.hooks.paths import path_patch
from cfinterp.hooks.roles import head_roles
from cfinterp.hooks.scores import head_scores
from cfinterp.hooks.sites import Site
from cfinterp.hooks.steering import erase, steer
from cfinterp.hooks.texts import read_pairs, text_pairs
from cfinterp.hooks.words import word_vectors

__all__ = [
    "Alignment",
    "Alignments",
    "Encoding",
    "Faithfulness",
    "Site",
    "ablate",
    "ablation_sweep",
    "align",
    "align_sweep",
    "attention_decay",
    "attribute",
    "circuit_paths",
    "collect",
    "describe_attention",
    "encoding",
    "erase",
    "faithfulness",
    "find_circuit",
    "find_core",
    "find_edges",
    "head_roles",
    "head_scores",
    "interchange",
    "intervene",
    "patch",
    "path_patch",
    "predict",
    "read_pairs",
    "resample_heads",
    "steer",
    "stream",
    "swap_score",
    "text_pairs",
    "word_vectors",
]
