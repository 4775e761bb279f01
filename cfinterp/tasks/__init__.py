"""Causal models that generate prompts, with their latents and reference predictors."""

from cfinterp.arguments import convert_arguments
from cfinterp.tasks.base import Task
from cfinterp.tasks.batch import Batch, Relation
from cfinterp.tasks.graphs import Confounder, GraphTask, Mediator, from_graph
from cfinterp.tasks.gridworld import GridWorld
from cfinterp.tasks.pairs import JointSwaps, Pairs
from cfinterp.tasks.registry import load_plugin, make, register
from cfinterp.tasks.regression import Regression, register_mechanism
from cfinterp.tasks.repeat import Repeat, RepeatedTokens
from cfinterp.tasks.sde import LotkaVolterra, register_drift
from cfinterp.tasks.sentences import indirect_objects
from cfinterp.tasks.spec import Spec
from cfinterp.tasks.templates import built_in  # noqa: F401
from cfinterp.tasks.templates.causalgym import read_templates
from cfinterp.tasks.templates.declare import from_template
from cfinterp.tasks.templates.task import TemplateTask

__all__ = [
    "Batch",
    "Confounder",
    "GraphTask",
    "GridWorld",
    "JointSwaps",
    "LotkaVolterra",
    "Mediator",
    "Pairs",
    "Regression",
    "Relation",
    "Repeat",
    "RepeatedTokens",
    "Spec",
    "Task",
    "TemplateTask",
    "from_graph",
    "from_template",
    "indirect_objects",
    "load_plugin",
    "make",
    "read_templates",
    "register",
    "register_drift",
    "register_mechanism",
]
convert_arguments(globals())
