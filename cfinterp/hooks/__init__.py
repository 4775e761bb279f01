"""Reading and changing a model's activations. Everything here takes any TransformerLens model."""

from cfinterp.arguments import convert_arguments
from cfinterp.hooks.alignment.align import Alignments, align, align_sweep
from cfinterp.hooks.alignment.joint import swap_score
from cfinterp.hooks.alignment.result import Alignment
from cfinterp.hooks.attention.decay import attention_decay
from cfinterp.hooks.attention.descriptions import describe_attention
from cfinterp.hooks.attention.roles import head_roles
from cfinterp.hooks.attention.scores import head_scores
from cfinterp.hooks.core.collection import collect, stream
from cfinterp.hooks.core.interventions import intervene, predict
from cfinterp.hooks.core.sites import Site
from cfinterp.hooks.edges.attribution import attribute
from cfinterp.hooks.edges.faithful import Faithfulness, faithfulness, find_edges
from cfinterp.hooks.patching.ablation import ablate, ablation_sweep
from cfinterp.hooks.patching.circuits import circuit_paths, find_circuit, find_core, resample_heads
from cfinterp.hooks.patching.interchanges import interchange
from cfinterp.hooks.patching.patch import patch
from cfinterp.hooks.patching.paths import path_patch
from cfinterp.hooks.steering.encodings import Encoding, encoding
from cfinterp.hooks.steering.steer import erase, steer
from cfinterp.hooks.texts.pairs import read_pairs, text_pairs
from cfinterp.hooks.texts.words import word_vectors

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
convert_arguments(globals())
