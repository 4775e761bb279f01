from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge

import cfinterp
from cfinterp import InputError, causal, tasks
from cfinterp.causal import Bernoulli, Categorical, Graph, Normal
from cfinterp.devices import seeded
from cfinterp.tasks import registry
from cfinterp.tasks.batch import take
from cfinterp.training.config import Config
from cfinterp.training.workers import Job

SHARED = Normal(shared=True)
QUERIES = ["counterfactual", "interventional", "observational"]
CLINIC = Graph(  # a hidden confounder, discrete roots, a non-linear mechanism and two outcomes
    b=Normal(2, 1, shared=True),
    frailty=Normal(),
    ward=Categorical([1, 1, 2]),
    smoker=Bernoulli(0.25),
    age=Normal(50, 10),
    u=Normal(),
    dose=lambda frailty, u: 5 + frailty + u,
    level=lambda dose: (dose - 5).tanh(),
    pulse=lambda b, dose, frailty, smoker: 70 + b * dose + 3 * frailty + 4 * smoker,
    cost=lambda level, ward, age: 1000 * level + 100 * ward + age,
)
pytestmark = pytest.mark.usefixtures("own_registry")


def clinic(graph=CLINIC, **options):
    observed = ["age", "ward", "smoker", "dose", "pulse", "cost"]
    roles = {"observed": observed, "intervene": "dose", "outcome": ["pulse", "cost"], "n_max": 5}
    return tasks.from_graph("clinic", graph, **roles | options)


def line(observed=("x", "y"), **nodes):
    plain = {"b": SHARED, "x": Normal(), "u": Normal(), "y": lambda b, x, u: b * x + u}
    graph = Graph(**plain | nodes)
    return tasks.from_graph("line", graph, observed=observed, intervene="x", outcome="y")


def ridge(x, y):
    return Ridge(1.0, fit_intercept=False).fit(np.stack(x, 1), y).coef_


@pytest.mark.parametrize("tokens", ["example", "variable"])
def test_the_counterfactual_follows_from_what_the_prompt_shows(tokens):
    task = clinic(tokens=tokens)
    batch = task.sample(64)
    at = batch.positions
    if tokens == "example":
        dose, pulse, cost = take(batch.inputs, at["example_z"])[:, 3:].T
    else:
        dose, pulse, cost = (take(batch.inputs, at[f"{v}_z"])[:, 0] for v in task.observed[3:])
    value = take(batch.inputs, at["query"]).sum(1)
    expected = [
        pulse + batch.latents["b"][:, 0] * (value - dose),
        cost + 1000 * ((value - 5).tanh() - (dose - 5).tanh()),
    ]
    assert torch.allclose(batch.targets, torch.stack(expected, 1), atol=1e-2)
    index = take(batch.token_ids, at["index"]) - task.spec.counting_from
    assert torch.equal(index, batch.latents["index"]) and (index < batch.latents["n"]).all()
    assert batch.latents["n"].unique().tolist() == [1, 2, 3, 4, 5]
    assert torch.equal(batch.read_at, at["query"]) and "bayes" not in task.references(batch)


@pytest.mark.parametrize(("query", "bias"), [("interventional", 0), ("observational", 1.5)])
def test_doing_and_seeing_differ_by_the_confounder(query, bias):
    """E[frailty | dose] is (dose - 5) / 2, and it adds 3 times that to the pulse."""
    task = clinic(query=query)
    batch = task.sample(8000, n=1)
    value = batch.latents["value"][:, 0]
    mean = 70 + batch.latents["b"][:, 0] * value + 4 * 0.25
    assert torch.allclose(task.references(batch[:50])["interventional"][:, 0], mean[:50], atol=1e-3)
    slope, intercept = np.polyfit(value - 5, batch.targets[:, 0] - mean, 1)
    assert (slope, intercept) == pytest.approx((bias, 0), abs=0.12)
    assert "index" not in batch.positions and batch.length == 2


@pytest.mark.parametrize("tokens", ["example", "variable"])
@pytest.mark.parametrize("query", QUERIES)
def test_a_packed_query_is_an_ordinary_prompt(query, tokens, random_model):
    """With y = b x + c and no noise, any example gives b away."""
    graph = Graph(b=SHARED, c=Normal(9, 2), x=lambda c: 2 * c, y=lambda b, x, c: b * x + c)
    task = tasks.from_graph(
        "exact",
        graph,
        observed=["c", "x", "y"],
        intervene="x",
        outcome="y",
        n_max=4,
        query=query,
        tokens=tokens,
    )
    model, packed = random_model(task), task.training_batch(1, seeded("packed"), 1.0)
    assert packed.length == task.training_length
    examples = packed.inputs[:, : packed.packing[0]].reshape(1, 4, 3)
    (c, x, y), outputs = examples[0].T, model.fused(packed)
    for number, at in enumerate(packed.read_at[0]):
        value, indexed = packed.inputs[0, at].sum(), query == "counterfactual"
        n = (packed.position_ids[0, at] - int(indexed)) // task.spec.stride
        z = packed.token_ids[:, at - 1] - task.spec.counting_from if indexed else None
        seen = dict(zip(task.observed, examples[:, :n].unbind(2), strict=True))
        alone = model.fused(task.prompt(examples=seen, z=z, value=[value]))[0]
        assert torch.allclose(outputs[0, number], alone, atol=1e-3)
        rest = packed.targets[0, number, 0] - (y[0] - c[0]) / x[0] * value
        if query == "interventional":
            assert 0 < rest < 18 and not torch.isclose(rest, value / 2, atol=1e-3)
        else:
            assert torch.isclose(rest, c[z[0]] if indexed else value / 2, atol=1e-3)


@pytest.mark.parametrize("name", ["confounder", "mediator"])
def test_bayes_is_a_ridge_regression_for_each_equation(name):
    task = tasks.make(name)
    batch = task.sample(12)
    expected = []
    for examples, n, z, value in zip(
        *(batch.latents[k] for k in ("examples", "n", "z", "value")), strict=True
    ):
        first, second, y = examples[:n].double().numpy().T
        if name == "confounder":
            x, slope = second, ridge([first, second], y)[1]
        else:
            x, slope = first, ridge([first], second)[0] * ridge([second], y)[0]
        expected.append(y[z] + slope * (value.item() - x[z]))
    assert np.allclose(task.references(batch)["bayes"][:, 0], expected, atol=1e-4)
    for rival, algorithm in task.algorithms.items():
        answer = algorithm.run(batch.latents)["answer"][:, 0]
        assert np.allclose(answer, expected, atol=1e-4) == (rival != "ignores_graph")


@pytest.mark.parametrize("query", QUERIES[:2])
def test_bayes_is_the_conditional_mean_whatever_the_priors_and_units(query):
    """Only the conditional mean leaves a residual that no function of the prompt explains."""
    graph = Graph(
        k=Normal(10, 3, shared=True),
        a=Normal(1, 0.5, shared=True),
        b=Normal(-2, 2, shared=True),
        w=Bernoulli(0.25),
        x=Normal(5, 2),
        u_m=Normal(1, 3),
        u_y=Normal(0, 4),
        part=lambda a, x: a * (x - 5),
        m=lambda k, part, u_m: k + part + u_m,
        y=lambda b, m, x, w, u_y: b * m + (b + 1) * x + 20 * w - 2 * u_y,
    )
    task = tasks.from_graph(
        "own", graph, observed=["w", "x", "m", "y"], intervene="x", outcome="y", query=query
    )
    batch = task.sample(8000, n=2)
    found = {name: each[:, 0] for name, each in task.references(batch).items()}
    shown = [*batch.latents["examples"].flatten(1).T, batch.latents["value"][:, 0], found["bayes"]]
    shown = torch.stack([*shown, found["ignores_graph"], torch.ones(8000)])

    def largest_t(prediction):
        products = (batch.targets[:, 0] - prediction) * shown
        return (products.mean(1) / products.std(1)).abs().max() * 8000**0.5

    assert largest_t(found["bayes"]) < 3.5 < largest_t(found["ignores_graph"])


@pytest.mark.parametrize(
    "nodes",
    [
        {"y": lambda b, x, u: b * x.tanh() + u},
        {"y": lambda b, x, u: b * x + x * u},
        {"y": lambda b, x, u: b * b * x + u},
        {"y": lambda b, x, u: b * x + b * u},
        {"b": causal.Uniform(shared=True)},
        {"u": causal.Uniform()},
        {"v": Normal(), "x": lambda u, v: u + v},
        {"v": Normal(), "x": lambda b, v: b + v},
    ],
)
def test_no_bayes_is_claimed_where_ridge_regression_is_not_exact(nodes):
    task = line(**nodes)
    batch = task.sample(8)
    assert "bayes" not in task.references(batch) and "bayes" in line().references(line().sample(2))
    assert torch.allclose(task.algorithms["abduct"].run(batch.latents)["answer"], batch.targets)


@pytest.mark.parametrize(("mean", "std"), [(9e4, 1.0), (2e11, 5e10), (0.0, 1e-6)])
def test_bayes_is_exact_in_any_units(mean, std):
    task = line(a=SHARED, x=Normal(mean, std), y=lambda a, b, x, u: a + b * (x - mean) / std + u)
    batch = task.sample(8, n=16)
    for row, found in enumerate(task.references(batch)["bayes"][:, 0]):
        x, y, value = (batch.latents[name][row].double().numpy() for name in ("x", "y", "value"))
        slope, z = ridge([x * 0 + 1, (x - mean) / std], y)[1], batch.latents["z"][row]
        assert found.item() == pytest.approx(y[z] + slope * (value[0] - x[z]) / std, abs=1e-4)


def test_a_binary_parent_may_be_a_condition():
    task = line(("s", "x", "y"), s=Bernoulli(0.7), y=lambda b, s, x, u: b * x + 2 * (s == 1) + u)
    assert "bayes" in task.references(task.sample(2))


@pytest.mark.parametrize("query", QUERIES[:2])
def test_no_swap_depends_on_where_the_intervened_nodes_zero_is(query):
    def answers(zero):
        graph = Graph(b=SHARED, x=Normal(zero, 1), u=Normal(), y=lambda b, x, u: b * (x - zero) + u)
        task = tasks.from_graph(
            "moved", graph, observed=["x", "y"], intervene="x", outcome="y", query=query
        )
        return {
            (name, variable): causal.swaps(task, name, variable, 16, n=4).answer
            for name, algorithm in task.algorithms.items()
            for variable in algorithm.variables
        }

    torch.testing.assert_close(answers(5.0), answers(0.0), atol=1e-3, rtol=0)


def test_the_figures_tell_abduction_from_its_absence():
    task = tasks.Confounder()
    best, blind = (
        task.evaluate(lambda batch, name=name: task.references(batch)[name], 512)
        for name in ("bayes", "interventional")
    )
    assert best["share"].value == 1 and 0.88 < best["slope"].value < 0.98
    assert blind["share"].value == blind["slope"].value == 0
    assert best["interventional_error"].low < 2 < best["interventional_error"].high


def test_the_model_sees_and_starts_at_unit_scale():
    task = clinic()
    assert task.spec.input_units[0][0] == (50, 10) and task.spec.output_units[1][1] > 500
    model = cfinterp.models.Model(cfinterp.models.ModelConfig(), task.spec)
    batch = task.sample(64, n=5)
    assert model.fused.read_in(batch).std() < 1
    assert 0.5 < task.loss(model.fused(batch), batch, 0.0) < 2


def test_discrete_nodes_are_probed_as_classes():
    batch = clinic().sample(64)
    targets = clinic().probe_targets(batch)["query"]
    assert {name for name, v in targets.items() if not v.is_floating_point()} == {
        "ward_z",
        "smoker_z",
    }
    assert torch.equal(targets["ward_z"], batch.latents["ward_z"][:, 0].long())


def test_training_starts_with_louder_noise_only_where_example_z_decides_little():
    def loudness(task):
        first, last = (task.training_batch(256, seeded("loud"), at) for at in (0.0, 0.35))
        x, y = (torch.stack([first.inputs[:, :4, i], last.inputs[:, :4, i]]) for i in (0, 1))
        early, late = (y - 2 * x).std((1, 2))
        return early / late

    assert loudness(line(b=2.0)) == pytest.approx(1, rel=0.1)
    assert loudness(line(b=2.0, u=Normal(0, 0.01))) == pytest.approx(10, rel=0.1)


def test_pairs_for_every_node():
    task = tasks.Confounder(n_max=4)
    for name in {*task.variables, *task.graph.nodes}:
        _, base, source, answer = task.pairs(16, name)
        changed = (base.latents[name] != source.latents[name]).reshape(16, -1).sum(1)
        assert (changed == 1).all()
        moved = not torch.allclose(answer, base.targets)
        assert moved == (name in (*task.variables, "y"))


def test_swapping_the_mediator_keeps_the_bases_last_equation():
    task = tasks.Mediator(n_max=6)
    _, base, source, answer = causal.swaps(task, "abduct", "m_cf", 4, hold="a")
    assert torch.equal(base.latents["a"], source.latents["a"])
    for row in range(4):
        (x, m, _), z = source.latents["examples"][row].numpy().T, source.latents["z"][row]
        m_cf = m[z] + ridge([x], m)[0] * (source.latents["value"][row].item() - x[z])
        (_, m, y), z = base.latents["examples"][row].numpy().T, base.latents["z"][row]
        assert answer[row].item() == pytest.approx(
            y[z] + ridge([m], y)[0] * (m_cf - m[z]), abs=1e-3
        )


def test_nodes_may_be_called_z_or_effect():
    task = line(
        ["z", "x", "y"], z=Normal(), effect=SHARED, y=lambda effect, x, z, u: effect * x + z + u
    )
    batch = task.sample(8, n=3)
    assert batch.latents["z"].shape == (8, 3) and "bayes" in task.references(batch)


def test_the_fingerprint_follows_what_the_equations_do():
    first = line().fingerprint()
    assert line(y=lambda u, x, b: u + x * b).fingerprint() == first
    changes = [
        {"y": lambda b, x, u: b * x + 1.1 * u},
        {"b": Normal(0, 2, shared=True)},
        {"b": Normal()},
    ]
    assert all(line(**change).fingerprint() != first for change in changes)
    up, down = (line(y=lambda x, u, k=k: 30_000 + k * x + u) for k in (2, -2))
    assert up.fingerprint() != down.fingerprint()


def test_an_equation_that_changes_after_the_declaration_is_refused():
    slope = 2
    task = line(y=lambda x, u: slope * x + u)
    first = task.fingerprint()
    slope = 3
    for call in (task.fingerprint, lambda: task.sample(2)):
        with pytest.raises(InputError, match="'y' has changed since from_graph"):
            call()
    assert line(y=lambda x, u: slope * x + u).fingerprint() != first


def test_pairs_leave_a_hidden_confounder_alone():
    task = line(h=Normal(), v=Normal(), x=lambda h, v: h + v, y=lambda b, x, h, u: b * x + h + u)
    _, base, source, answer = task.pairs(8, "x")
    assert (base.latents["x_z"] != source.latents["x_z"]).all()
    assert torch.equal(answer, base.targets)
    _, base, source, _ = task.pairs(8, "y")
    assert torch.equal(base.latents["x"], source.latents["x"])


@pytest.mark.parametrize(("query", "slope"), [("interventional", 1), ("observational", 2.5)])
def test_pairs_for_the_value_move_the_answer_by_the_querys_own_slope(query, slope):
    """E[c | x] is x / 2, so seeing x adds 3 / 2 to its effect of 1."""
    line(["c", "x", "y"], c=Normal(), x=lambda c, u: c + u, y=lambda x, c: x + 3 * c)
    task = tasks.make("line", query=query)
    _, base, source, answer = task.pairs(4000, "value", n=1)
    moved = source.latents["value"] - base.latents["value"]
    assert (moved * (answer - base.targets)).sum() / moved.square().sum() == pytest.approx(
        slope, abs=0.1
    )
    with pytest.raises(InputError, match="prompt does not show"):
        task.pairs(4, "y")


def test_an_outcome_that_the_intervention_does_not_reach():
    task = line(v=Normal(), y=lambda b, u: b + u, x=lambda y, v: y + v)
    batch = task.sample(8)
    assert task.variables == ("index", "u", "b")
    assert torch.equal(task.references(batch)["bayes"], batch.latents["y_z"])
    assert torch.equal(task.pairs(8, "value").answer, task.sample(8, n=16).latents["y_z"])


def test_louder_noise_does_not_leave_an_equations_domain():
    task = line(u=Normal(50, 5), y=lambda b, x, u: b * x + u.log())
    assert task.training_batch(64, seeded("loud"), 0.0).targets.isfinite().all()


def test_a_sweeps_workers_get_the_latest_declaration(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_PLUGINS", [])
    file = tmp_path / "trial.py"
    file.write_bytes((Path(__file__).parents[2] / "examples" / "trial.py").read_bytes())
    tasks.load_plugin(file)
    first = tasks.make("trial")
    assert registry.source_files([first]) == [file.resolve()]
    hidden = tasks.from_graph(
        "trial", first.graph, observed=["dose", "bp"], intervene="dose", outcome="bp"
    )
    job = Job.of(Config(task=hidden))
    tasks.register(type(first))  # all that a worker knows once it has run the file
    assert job.unpack().task.observed == ("dose", "bp")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: clinic(intervene="dos"), "Did you mean 'dose'"),
        (lambda: clinic(intervene="level"), "add it to `observed`"),
        (lambda: clinic(outcome="dose"), "both intervened on and an outcome"),
        (lambda: clinic(query="causal"), "counterfactual, interventional"),
        (lambda: clinic(nmax=3), "Did you mean 'n_max'"),
        (lambda: clinic(values=(0, 1)), "must be a distribution"),
        (lambda: line(y=lambda x: x - x.mean(1, True)), "'y' is not a function of its parents"),
        (lambda: line(y=lambda x: x.cumsum(1)), "'y' is not a function of its parents"),
        (lambda: line(y=lambda x: 1e4 + x - x.mean()), "'y' is not a function of its parents"),
        (
            lambda: line(y=lambda x: 1e4 + x + np.random.default_rng().normal()),
            "'y' is not a function of its parents",
        ),
        (lambda: line(y=lambda x: x if x > 0 else -x), "torch.where"),
        (lambda: line(x=Normal(1.7e9, 10)), "'x' varies too little"),
        (lambda: line(b=2.0).pairs(2, "b"), "'b' is a constant"),
        (lambda: line(y=lambda x: x.log()), "'y' gave NaN"),
        (lambda: line(y=lambda b: b), "'y' is the same in every example"),
        (lambda: line(value=Normal()), "needs the name 'value'"),
        (lambda: line(x_cf=Normal()), "needs the name 'x_cf'"),
        (lambda: line().prompt(examples={"x": [[1]]}, z=[0], value=[1]), "lacks 'y'"),
        (lambda: line().prompt(examples={"x": [[1]], "y": [[1, 2]]}, z=[0], value=[1]), "n=1"),
        (
            lambda: line().prompt(examples={"x": [[1]], "y": [[1]]}, z=[1], value=[1]),
            "out of range",
        ),
        (lambda: line().prompt(examples={"x": [[1]], "y": [[1]]}, value=[1]), "needs z"),
        (
            lambda: tasks.from_graph(
                "mediator", CLINIC, observed=["age", "u"], intervene="age", outcome="u"
            ),
            "taken",
        ),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(InputError, match=message):
        call()
