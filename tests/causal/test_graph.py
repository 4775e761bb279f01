import numpy as np
import pytest
import scipy.stats
import torch

from cfinterp import InputError, causal
from cfinterp.causal import Graph, Normal

WORLD = Graph(
    y=lambda b, c, x, u_y: b * x + 3 * c + u_y,  # before its parents: any order will do
    b=Normal(2, 1, shared=True),
    c=Normal(),
    u_x=Normal(),
    u_y=Normal(),
    x=lambda c, u_x: c + u_x,
)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (Normal(50, 10), scipy.stats.norm(50, 10)),
        (causal.Uniform(-1, 3), scipy.stats.uniform(-1, 4)),
        (causal.Exponential(2), scipy.stats.expon(scale=0.5)),
        (causal.Bernoulli(0.2), scipy.stats.bernoulli(0.2)),
        (causal.Categorical([1, 0, 3]), scipy.stats.rv_discrete(values=([0, 2], [0.25, 0.75]))),
    ],
)
def test_distributions_match_scipy(ours, theirs):
    levels = torch.linspace(0.001, 0.999, 102, dtype=torch.float64)
    assert np.allclose(ours.quantile(levels), theirs.ppf(levels))
    drawn = Graph(v=ours).sample(200, n=200)["v"]
    assert drawn.mean() == pytest.approx(theirs.mean(), abs=0.02 * theirs.std())
    assert drawn.std() == pytest.approx(theirs.std(), rel=0.03)


def test_seeing_doing_and_imagining_differ():
    def slope(sample):
        return np.polyfit(sample["x"].flatten(), sample["y"].flatten(), 1)[0]

    seen = WORLD.sample(8000, n=5, seed=1)
    assert seen["b"].shape == (8000, 1) and seen["y"].shape == (8000, 5)
    assert slope(seen) == pytest.approx(2 + 3 / 2, abs=0.06)
    assert slope(WORLD.intervene(x=Normal()).sample(8000, n=5)) == pytest.approx(2, abs=0.06)
    imagined = WORLD.counterfactual(seen, x=1.5)["y"]
    assert torch.allclose(imagined, seen["y"] + seen["b"] * (1.5 - seen["x"]), atol=1e-5)
    assert torch.equal(WORLD.intervene(x=1.5).sample(8000, n=5, seed=1)["y"], imagined)


def test_a_value_for_each_prompt_is_not_read_as_one_for_each_example():
    seen, value = WORLD.sample(3, n=3), torch.tensor([1.0, 2.0, 3.0])
    expected = seen["y"] + seen["b"] * (value[:, None] - seen["x"])
    assert torch.allclose(WORLD.counterfactual(seen, x=value)["y"], expected, atol=1e-5)


def test_equations_may_have_defaults_give_booleans_and_work_in_place():
    def doubled(x):
        x *= 2
        return x

    sample = Graph(x=Normal(), y=doubled, t=lambda x, cut=0.5: x > cut).sample(5, n=4)
    assert torch.equal(sample["y"], 2 * sample["x"])
    assert torch.equal(sample["t"], (sample["x"] > 0.5).float())


def test_an_equation_can_stack_a_shared_parent_with_the_others():
    stacked = WORLD.intervene(y=lambda b, x: torch.stack([b, x], -1).sum(-1)).sample(5, n=4)
    assert torch.equal(stacked["y"], stacked["b"] + stacked["x"])


def test_structure():
    assert WORLD.ancestors("y", stop_at=["x"]) == {"b", "c", "x", "u_y"}
    algorithm = Graph(half=lambda x: x / 2, unused=lambda x: x, answer=lambda half, k: half + k)
    assert (algorithm.inputs, algorithm.variables) == (("x", "k"), ("half",))
    drawn = {note.text.strip() for note in algorithm.draw().layout.annotations if note.text}
    assert drawn >= {"x", "k", "half", "answer"}


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ({"p": lambda q, x: q, "q": lambda p: p}, "cycle: (p → q → p|q → p → q)"),
        ({"dose": Normal(), "y": lambda dos: dos}, "parent 'dos'. Did you mean 'dose'.*node 'y'"),
        ({"y": lambda x: x.sum(1)}, r"'y' has shape \[4\]"),
        ({"y": lambda x: x[:, :2]}, r"'y' has shape \[4, 2\]"),
        ({"y": lambda x: x.log(), "w": lambda y: y}, "'y' gave NaN"),
        ({"y": lambda x: x.numpy()}, "'y' gave a ndarray"),
        ({"y": lambda x: 1 if x > 0 else 0}, "'y' failed.*ambiguous"),
        ({"y": Normal}, "'y' must be a distribution"),
        ({"y": torch.tanh}, "'y' must be a distribution"),
    ],
)
def test_a_fault_is_refused_by_its_nodes_name(nodes, message):
    with pytest.raises(InputError, match=message):
        Graph(x=Normal(), **nodes).sample(4, n=3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: WORLD.intervene(X=1.0), "Unknown node 'X'"),
        (lambda: WORLD.counterfactual({"x": torch.ones(2, 2)}, x=1.0), "roots"),
        (lambda: WORLD.counterfactual(WORLD.sample(2, n=3), x=torch.ones(2, 4)), "'x' has shape"),
        (lambda: WORLD.sample(10**9, n=10**3), "at most"),
        (lambda: Graph(y=lambda x: x).sample(2), "Unknown parent 'x'"),
        (lambda: Normal(0, -1), "std must be at least 0"),
        (lambda: causal.Bernoulli(2), "probability"),
    ],
)
def test_bad_calls(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_setting_an_algorithms_input_keeps_its_answer():
    fixed = Graph(total=lambda a, b: a + b).intervene(b=2.0)
    assert fixed.run({"a": torch.ones(3, 1)})[fixed.answer].tolist() == [[3.0]] * 3


def test_a_number_in_an_algorithm_does_not_mix_the_prompts():
    given = {"x": torch.arange(3.0), "pair": torch.ones(3, 2)}
    graph = Graph(gain=2, a=lambda x: x + 1, answer=lambda gain, a, pair: gain * a + pair[:, 1])
    assert graph.run(given)["answer"].tolist() == [3, 5, 7] and graph.variables == ("a",)
    assert graph.run(given, {"a": 0.5, "pair": 0})["answer"].tolist() == [1, 1, 1]
    assert graph.intervene(a=1.0).run(given)["answer"].tolist() == [3, 3, 3]
    with pytest.raises(InputError, match=r"'answer' made .* each prompt with every other"):
        graph.run(given, {"a": torch.ones(3, 1)})
    square = Graph(answer=lambda x: x[:, None] * torch.ones(3))  # as wide as the batch, by chance
    assert square.run(given)["answer"].shape == (3, 3)


def test_a_counterfactual_refuses_facts_that_the_graph_did_not_produce():
    world = Graph(c=Normal(), u=Normal(), x=lambda c: 2 * c, y=lambda x, u: x + u)
    trial = world.intervene(x=1.0)
    seen = trial.sample(4, n=3)
    assert (trial.counterfactual(seen, u=0.0)["y"] == 1).all()
    with pytest.raises(InputError, match="The factual 'x' is not what this graph computes"):
        world.counterfactual(seen, u=0.0)
