"""A small picture of one prompt: its tokens, their roles, and where the answer is read."""

from collections.abc import Sequence
from typing import Any

import plotly.graph_objects as go
from plotly.colors import hex_to_rgb

from cfinterp.errors import require
from cfinterp.plots.style import COLOURS, GREYS, plain, styled
from cfinterp.tasks import Batch, Task

MAX_BOXES = 15


def prompt_diagram(
    task: Task,
    batch: Batch | None = None,
    *,
    labels: Sequence[str] | None = None,
    answer: str = "answer",
) -> go.Figure:
    """Draw a prompt as a row of tokens coloured by role, with an arc for the task's first relation.

    A long prompt is cut down to the tokens around its ends, the arc and the answer.

    Args:
        task: The task, which gives each token its role.
        batch: Its first prompt is drawn. By default, a small prompt of the task.
        labels: A text for each token, in place of the batch's own.
        answer: What the model must output, such as "y_cf". It is written where the output is read.

    Returns:
        A low figure, for `Report.introduce`.

    Example:
        >>> from cfinterp import plots, tasks
        >>> figure = plots.prompt_diagram(tasks.Regression(), answer="y_cf")
    """
    require(isinstance(task, Task), f"Expected a task, like run.task, not a {type(task).__name__}.")
    if batch is None:
        batch = task.sample(1, 0, min(task.sizes, key=lambda n: abs(n - 4)))
    prompt = batch[0].to("cpu")
    real = prompt.real_tokens[0].nonzero()[:, 0].tolist()
    texts = prompt.labels[0] if labels is None else labels
    require(len(texts) > real[-1], f"Give a label for each of the prompt's {len(real)} tokens.")
    names, roles = task.roles(prompt)
    reads = prompt.read_at[prompt.read_weights > 0].tolist() or real[-1:]
    read, arc = reads[0], _first_relation(prompt)
    anchors = [real[0], real[-1], read, *arc[1:]]
    if not arc and not prompt.inputs.is_floating_point():  # an earlier copy of the token read
        anchors.append(prompt.inputs[0].tolist().index(prompt.inputs[0, read].item()))
    kept = sorted(sorted(real, key=lambda i: min(abs(i - a) for a in anchors))[:MAX_BOXES])

    figure, place, x = go.Figure(), {}, 0.0
    for before, token in zip([kept[0] - 1, *kept], kept, strict=False):
        if token > before + 1:
            figure.add_annotation(x=x - 0.25, y=0, text="…", showarrow=False)
            x += 0.5
        place[token], x = x, x + 1
    for role in dict.fromkeys(roles[0, kept].tolist()):
        own = [token for token in kept if roles[0, token] == role]
        colour = hex_to_rgb((GREYS[1], *COLOURS)[role % (len(COLOURS) + 1)])
        figure.add_bar(
            x=[place[token] for token in own],
            y=[1] * len(own),
            base=-0.5,
            width=0.92,
            name=plain(names[role]),
            text=[plain(texts[token]) for token in own],
            textposition="inside",
            insidetextanchor="middle",
            textangle=0,
            textfont={"color": GREYS[0], "size": 13},
            marker={"color": f"rgba{(*colour, 0.22)}", "line": {"color": f"rgb{colour}"}},
        )
    if arc:
        _draw_arc(figure, arc[0], place[arc[1]], place[arc[2]])
    more = " (first of several)" if len(reads) > 1 else ""
    figure.add_annotation(x=place[read], y=-1.15, ax=0, ay=-18, text="", arrowhead=2)
    figure.add_annotation(
        x=place[read] + 0.4 * bool(more),
        y=-1.45,
        xanchor="right" if more else "center",
        text=f"<b>{plain(answer)}</b>{more}",
        showarrow=False,
    )
    figure.update_xaxes(visible=False, range=[-0.6, x - 0.2])
    figure.update_yaxes(visible=False, range=[-1.8, 1.9 if arc else 0.7])
    return styled(figure, None, 165 if arc else 125).update_layout(
        barmode="overlay",
        showlegend=True,
        legend={"orientation": "h", "y": 0, "yanchor": "top", "font": {"size": 11}},
        margin={"l": 0, "r": 0, "t": 0, "b": 30},
    )


def _first_relation(prompt: Batch) -> tuple[Any, ...]:
    """The name, query and key of the first relation that the prompt has; empty if it has none."""
    for kind, query, key in prompt.relations:
        start, end = (int(prompt.position(name)[0, 0]) for name in (query, key))
        if min(start, end) >= 0 and start != end:
            return kind, start, end
    return ()


def _draw_arc(figure: go.Figure, kind: str, start: float, end: float) -> None:
    figure.add_shape(
        type="path",
        path=f"M {start} 0.55 C {start} 1.45, {end} 1.45, {end} 0.7",
        line={"color": GREYS[0], "width": 1.2},
        fillcolor="rgba(0,0,0,0)",
        opacity=1,
    )
    tip = {"symbol": "triangle-down", "size": 9, "color": GREYS[0]}
    figure.add_scatter(x=[end], y=[0.68], mode="markers", marker=tip, showlegend=False)
    text = f"what the model must look up ({plain(kind.replace('_', ' '))})"
    figure.add_annotation(x=(start + end) / 2, y=1.55, text=text, showarrow=False)
