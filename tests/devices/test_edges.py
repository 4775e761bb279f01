"""Edge scores and circuits on the emulated device equal those on the CPU."""

import copy

import pytest

from cfinterp import hooks
from cfinterp.models import load_pretrained
from cfinterp.tasks import Regression


def measured(model, pairs):
    edges = hooks.attribute(model, pairs)
    circuit = hooks.find_edges(model, pairs, edges, keep=0.5)
    curve = hooks.faithfulness(model, pairs, edges, random=0).curve
    scores = edges.sort_values(["source", "target", "input"])["score"]
    return [*scores, len(circuit), *curve["faithfulness"]]


def test_our_model(emulated, random_model):
    task = Regression(n_max=3)
    model, pairs = random_model(task), task.pairs(6, "u_z")
    there = measured(copy.deepcopy(model).to(emulated), pairs)
    assert there == pytest.approx(measured(model, pairs), abs=1e-3, rel=1e-3)


@pytest.mark.filterwarnings("ignore:The metric does not clearly")
def test_texts_on_grouped_query_attention(emulated, hugging_face_folder):
    results = []
    for device in (emulated, "cpu"):
        lens = load_pretrained(str(hugging_face_folder("llama")), device)
        pairs = hooks.text_pairs(lens, ["a b c", "d e"], ["a x c", "y e"], "k", "l", {"p": 1})
        edges = hooks.attribute(lens, pairs, steps=2).sort_values(["source", "target", "input"])
        kept = hooks.faithfulness(lens, pairs, ["a0.0", "a0.1", "m0", "a1.3", "m2"], random=0)
        results.append([*edges["score"], kept.value.value])
    assert results[0] == pytest.approx(results[1], abs=1e-3, rel=1e-3)
