"""How every report opens: the task in a few sentences, its causal graph, and one prompt."""

import html
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import plotly.graph_objects as go

from analyses._reports.glossary import COLUMNS, TERMS
from cfinterp import plots, tasks

CROSS_ENTROPY = "The cross-entropy: minus the log of the probability of the right answer, in nats."
UNIFORM = "A reference that gives every answer the same probability."


class _Account(NamedTuple):
    text: str
    terms: Mapping[str, str]
    answer: str = "answer"
    parents: Mapping[str, Sequence[str]] | None = None
    observed: Sequence[str] = ()


def new_report(title: str, subtitle: str, task: tasks.Task | None = None) -> plots.Report:
    """A report that knows the shared terms, and that opens with its task if it has one."""
    report = plots.Report(title, subtitle)
    report.define(TERMS, columns=COLUMNS)
    if task is not None:
        introduce_task(report, task)
    return report


def introduce_task(
    report: plots.Report,
    task: tasks.Task,
    prompt: tasks.Batch | None = None,
    labels: Sequence[str] | None = None,
) -> None:
    """Say what the task asks, draw it, and define its own terms."""
    account = _account(task)
    pictures = [plots.prompt_diagram(task, prompt, labels=labels, answer=account.answer)]
    text = account.text
    if account.parents:
        pictures.insert(0, plots.causal_graph(account.parents, observed=account.observed))
        text += " In the graph, the variables that the prompt shows are shaded."
    report.introduce(text, *pictures)
    report.define(account.terms)


def token_row(tokens: Sequence[str], tags: Sequence[str]) -> go.Figure:
    """A small picture of a text's first ten tokens, each above its tag."""
    pairs = zip(tokens[:10], tags, strict=False)
    text = [
        f"<b>{html.escape(token, False)}</b><br>{html.escape(tag, False)}" for token, tag in pairs
    ]
    figure = go.Figure(go.Scatter(y=[0] * len(text), text=text, mode="text", hoverinfo="skip"))
    figure.update_xaxes(visible=False, range=[-0.6, 9.6]).update_yaxes(visible=False)
    return figure.update_layout(template="none", height=60, margin=dict.fromkeys("lrtb", 0))


def _account(task: tasks.Task) -> _Account:
    if isinstance(task, tasks.Regression):
        return _regression(task)
    if isinstance(task, tasks.LotkaVolterra):
        return TRAJECTORIES
    if isinstance(task, tasks.GridWorld):
        return _grid_world(task)
    if isinstance(task, tasks.Repeat):
        return REPEAT
    if isinstance(task, tasks.GraphTask):
        return _graph(task)
    if isinstance(task, tasks.TemplateTask):
        text, answer = task.template.text, task.template.answer
        return _Account(
            f"A prompt of the task {task.name} is the text “{text}”, in which each slot shows a "
            f"word that is drawn from a causal graph. The model must predict {answer}. A token is "
            "named after its slot, and the last one is called query.",
            {},
            answer,
        )
    output = "real values" if task.spec.d_input else "classes"
    return _Account(
        f"The model was trained on the task {task.name}, in which it reads a prompt such as the "
        f"one below and predicts {output}. The size of a prompt is called n.",
        {},
    )


def _regression(task: tasks.Regression) -> _Account:
    linear = task.mechanism == "linear"
    rule = "y = βx + u" if linear else f"y is a function of βx and u ({task.mechanism})"
    channels = f" Each token holds {task.dim} such problems side by side." if task.dim > 1 else ""
    return _Account(
        f"A prompt shows n examples (x, y), where {rule}. "
        "The slope β is shared by the prompt, each example has its own noise u, and all are drawn "
        "around a value θ. The last two tokens are the index, which names an example z, and the "
        "query, a new input x_cf. The model must answer a counterfactual question: what would "
        "example z's y have been, had its x been x_cf? That takes abduction, which means working "
        f"out the hidden noise u_z from the example (x_z, y_z).{channels}",
        {
            "error": "The mean squared difference between the prediction and the true y_cf.",
            "Bayes": "The best possible predictor, given the prompt.",
            "index-blind": "The best predictor that ignores z, and so cannot abduct.",
            "u_z_minus_theta": "The part of example z's noise that is its own, u_z − θ. Knowing θ "
            "does not help to predict it, so only this variable shows abduction.",
            "beta_minus_theta": "The part of the slope that θ does not predict, β − θ.",
        },
        "y_cf",
        {"β": ["θ"], "u": ["θ"], "x": ["θ"], "y_cf": ["x_cf", "β", "u"], "y": ["β", "u", "x"]},
        ["x", "y", "x_cf"],
    )


def _graph(task: tasks.GraphTask) -> _Account:
    x, y, first = task.intervene, " and ".join(task.outcomes), task.outcomes[0]
    asked = {
        "counterfactual": "The last two tokens are the index, which names an example z, and the "
        f"query, a new value of {x}. The model must say what example z's {y} would have been under "
        "that value. That takes abduction, which means working out the example's hidden noise. A "
        "name that ends in _z is that example's value, and one in _cf is its counterfactual value.",
        "interventional": f"The last token is the query, a value of {x}. The model must predict {y} "
        f"for a new example whose {x} is set to that value by intervention.",
        "observational": f"The last token is the query, a value of {x}. The model must predict {y} "
        f"for a new example whose {x} is seen to have that value.",
    }
    looked_at = f"{first}_z" if task.tokens == "variable" else "example z"
    return _Account(
        f"A prompt shows n examples of {', '.join(task.observed)}, drawn from the causal graph below, "
        f"with one token for each {task.tokens}. {asked[task.query]}",
        {
            "Bayes": "The best possible predictor, given the prompt.",
            "interventional predictor": f"The mean of {y} when {x} is set, under the true parameters "
            "and fresh noise. To beat it on a counterfactual, a model must use example z.",
            "ignores graph": f"A predictor that takes its slope from regressing {y} on {x} alone.",
            "factual predictor": f"A predictor that repeats example z's observed {y}.",
            "abduction share": "How much of the gap between the interventional and the Bayes error "
            "the model closes. 1 is optimal, and 0 or less is no evidence of abduction.",
            "index slope": "When only z changes, the slope of the change in the prediction on the "
            "change in the true counterfactual. 0 means that the model ignores z. Even the Bayes "
            "predictor stays a little below 1.",
            "abduction score": f"The attention from the index token, or the query, to {looked_at}.",
        },
        y,
        task.graph.parents,
        task.observed,
    )


def _grid_world(task: tasks.GridWorld) -> _Account:
    forward = task.order == "forward"
    asked = (
        "A prompt shows the starting grid and then the program, and the model must give the "
        "robot's final pose, which is its cell and heading."
        if forward
        else "A prompt shows the grid before and after, and the model must write a program that "
        "turns one into the other."
    )
    return _Account(
        f"A robot on a {task.side} × {task.side} grid of rocks and markers runs a program of n "
        f"actions, from {task.n_min} to {task.n_max} in training. It can move, turn, and put down "
        f"or pick up a marker. {asked} The states in between are never shown.",
        {
            "error": CROSS_ENTROPY,
            "exact predictor": "A reference that runs the program, and so is always right.",
            "uniform predictor": UNIFORM,
            "grid-blind": "The best predictor that ignores the grids.",
            "displacement": "The robot's cell relative to where it started.",
            "facing_rock": "Whether a rock or the border blocks the robot's next move.",
        },
        "final pose" if forward else "action",
        {"states": ["start", "program"], "end": ["states"]},
        ["start", "program" if forward else "end"],
    )


TRAJECTORIES = _Account(
    "A prompt shows a noisy trajectory of prey x and predators y at N moments, then a delimiter, "
    "then a new starting point. The model must continue with the counterfactual trajectory, which "
    "is the path that the same system would have taken from the new start under the same random "
    "noise. To do so it has to copy the noise from the factual path, and to learn the drift, which "
    "is how the populations would change without noise.",
    {
        "factual increment": "A reference predictor that adds the factual path's step to the last "
        "value. It copies the noise and knows nothing of the drift.",
        "repeat last": "A reference predictor that repeats the last value, and so ignores the noise.",
        "drift_gap": "The counterfactual step minus the factual one.",
        "coefficients": "The four rates of the Lotka-Volterra equations, drawn given θ (theta).",
        "sigma": "The size of the noise.",
    },
    "next value",
    {"factual": ["start", "rates", "noise"], "counterfactual": ["rates", "noise", "new start"]},
    ["start", "factual", "new start"],
)

REPEAT = _Account(
    "A prompt holds random tokens, among which a span of n tokens occurs twice. Within the second "
    "copy the model must predict each next token. It can do so only by finding the current token "
    "in the first copy and repeating what followed it there, which is called induction.",
    {
        "offset": "The distance between the two copies.",
        "error": CROSS_ENTROPY,
        "copy predictor": "A reference that continues the first copy, and so is always right.",
        "uniform predictor": UNIFORM,
    },
    "next token",
)
