"""`from_template`: a whole task from a graph of classes and a text with slots."""

from collections.abc import Mapping
from typing import Any

from cfinterp.causal import Graph
from cfinterp.errors import require
from cfinterp.tasks.graphs.declare import check_declaration, declared_kind
from cfinterp.tasks.registry import register
from cfinterp.tasks.templates.task import TemplateTask
from cfinterp.tasks.templates.template import Template, Words


def from_template(
    name: str,
    graph: Graph,
    text: str,
    *,
    answer: str,
    words: Mapping[str, Words] | None = None,
    algorithms: Mapping[str, Graph] | None = None,
) -> TemplateTask:
    """Make a task on tokens or texts, and register it so that `cfinterp.train(name)` trains it.

    A model that is trained from scratch gets a small vocabulary of the task's own. A pretrained
    model reads the same prompts through its tokenizer: pass `task=` to an experiment, or draw from
    `task.for_model(model)`. Every node is a latent. Every slot names a position, its last token,
    and `query` is the last token of the prompt.

    Args:
        name: What the task is called in `cfinterp.train`, on the command line and in run folders.
        graph: The world. Its nodes are classes 0, 1, 2, ...
        text: The prompt, with a `{slot}` for each word that varies. If a slot occurs again, the
            position is called `slot_2`. Write `{{` for a brace.
        answer: The node to predict.
        words: The words of slots and of the answer; by default a node's number. A list is indexed
            by the node of that name. A function gets the classes of the nodes that it names. An
            answer's word keeps its leading space, as in `" is"`.
        algorithms: Rival algorithms, whose inputs are the world's nodes and whose last node is the
            answer's class. By default there is one, `graph`, which takes the graph's own steps.

    Returns:
        The task.

    Example:
        >>> from cfinterp import causal, tasks
        >>> digit = causal.Categorical([1] * 10)
        >>> world = causal.Graph(a=digit, b=digit, larger=lambda a, b: a > b)
        >>> task = tasks.from_template("larger", world, "{a} > {b} ?", answer="larger")
        >>> list(task.sample(4).positions), task.spec.d_output
        (['a', 'b', 'query'], 2)
    """
    check_declaration(name, graph, algorithms)
    require(isinstance(text, str), 'text must be a string with slots, such as "{a} {b} =".')
    require(
        isinstance(words, Mapping | None),
        "words must be a dict, with a list or a function for each slot.",
    )
    template = Template(graph, text, answer, words or {})
    return register(template_kind(name, template, own_algorithms=dict(algorithms or {})))()


def template_kind(name: str, template: Template, **more: Any) -> type[TemplateTask]:
    """The class of a template's task."""
    order = dict.fromkeys((*template.steps.variables, template.answer, *template.graph.nodes))
    varying = tuple(
        n for n in order if n in template.survey and template.survey[n].unique().numel() > 1
    )
    facts = {"template": template, "variables": varying, "holdable": tuple(template.graph.nodes)}
    return declared_kind("FromTemplate", TemplateTask, name, facts | more)
