"""Each hook tool gives on the emulated device what it gives on the CPU."""

import copy
import re

import pandas as pd
import pytest
import torch

from cfinterp import hooks
from cfinterp.models import load_pretrained
from cfinterp.tasks import Regression, Repeat


def outputs(context):
    """A tool that is a context manager, as the model's outputs inside it."""

    def run(model, pairs):
        with context(model, pairs), torch.no_grad():
            return model(pairs.base)

    return run


DIRECTION = torch.arange(16.0)
TOOLS = {
    "collect": lambda m, p: hooks.collect(m, p.base, ["resid_post", "z"], "query")["z", 1],
    "stream": lambda m, p: next(iter(hooks.stream(m, p.base, positions=-1)))["resid_post", 0],
    "head_scores": lambda m, p: hooks.head_scores(m, p.base),
    "describe_attention": lambda m, p: hooks.describe_attention(m, p.base).heads,
    "ablate": outputs(lambda m, p: hooks.ablate(m, [(0, 1)], mode="mean", reference=p.source)),
    "resample": outputs(
        lambda m, p: hooks.ablate(m, mlps=[0], mode="resample", reference=p.source)
    ),
    "ablation_sweep": lambda m, p: hooks.ablation_sweep(m, p.base),
    "patch": lambda m, p: hooks.patch(m, p.base, p.source),
    "patch_stream": lambda m, p: hooks.patch(
        m, p.base, p.source, site="resid_post", positions="query"
    ),
    "path_patch": lambda m, p: hooks.path_patch(m, p.base, p.source, receiver=(1, 0), input="v"),
    "intervene": outputs(
        lambda m, p: hooks.intervene(m, hooks.Site("z", 0, "query", [0, 1]), lambda x, _: 2 * x)
    ),
    "predict": lambda m, p: hooks.predict(m, p, grad=True).detach(),
    "neurons": lambda m, p: hooks.ablation_sweep(m, p, neurons=[(0, 1), (1, 2)], positions=-1),
    "receivers": lambda m, p: hooks.path_patch(m, p, receiver=[(1, 0), (1, 1)], positions=-1),
    "interchange": lambda m, p: hooks.interchange(m, p, "z"),
    "find_circuit": lambda m, p: torch.tensor(hooks.find_circuit(m, p)),
    "steer": outputs(lambda m, p: hooks.steer(m, DIRECTION, 0.5, layer=0, positions="query")),
    "erase": outputs(lambda m, p: hooks.erase(m, DIRECTION, layer=0)),
}


def words_and_figures(table):
    parts = re.split(r"(-?\d[\d.]*(?<!\.)(?:e[+-]\d+)?)", "|".join(table.get("caveat", [])))
    return parts[::2], [float(figure) for figure in parts[1::2]]


def assert_same(there, here):
    if isinstance(here, pd.DataFrame):
        # A caveat's figures are rounded to three digits, so the last may differ by one.
        (words, figures), (own_words, own_figures) = map(words_and_figures, (there, here))
        assert words == own_words and figures == pytest.approx(own_figures, rel=0.011, abs=1e-3)
        there, here = (table.drop(columns="caveat", errors="ignore") for table in (there, here))
        pd.testing.assert_frame_equal(there, here, atol=1e-3, rtol=1e-3)
    else:
        assert torch.allclose(there.cpu(), here, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("task", [Regression(n_max=3), Repeat(12, 10, 2, 4)], ids=lambda t: t.name)
@pytest.mark.parametrize("tool", TOOLS)
def test_a_tool_agrees_with_the_cpu(emulated, random_model, task, tool):
    """Regression's prompts are made on the device, and repeat's have to be moved there."""
    model = random_model(task)
    pairs = task.pairs(8)
    moved = pairs
    if task.name == "regression":
        base, source, answer = (part.to(emulated) for part in pairs[1:])
        moved = pairs._replace(base=base, source=source, answer=answer)
    assert_same(TOOLS[tool](copy.deepcopy(model).to(emulated), moved), TOOLS[tool](model, pairs))


def test_a_pretrained_model_agrees_with_the_cpu(emulated, hugging_face_folder, tokens):
    results = []
    for device in (emulated, "cpu"):
        lens = load_pretrained(str(hugging_face_folder("gpt2")), device)
        results.append([hooks.head_scores(lens, tokens), hooks.patch(lens, tokens, tokens.flip(0))])
    for there, here in zip(*results, strict=True):
        assert_same(there, here)
