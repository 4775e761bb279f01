from dataclasses import replace

import pytest
import torch

import cfinterp
from cfinterp import InputError, causal, experiments, hooks, tasks
from cfinterp.experiments.algorithms.outputs import Outputs
from cfinterp.experiments.algorithms.rivals import own_variables, swap_tests
from cfinterp.experiments.algorithms.survey import Design, Survey, Variable, best_of
from cfinterp.hooks import Site
from cfinterp.hooks.alignment.fitting import Recipe
from cfinterp.stats import Estimate

pytestmark = pytest.mark.usefixtures("own_registry")
INDEX = {"n": 16, "quick": True, "positions": "index"}


@pytest.fixture(scope="module")
def run():
    return cfinterp.load("regression", device="cpu")


def test_the_bundled_run_fetches_the_example_and_turns_it_into_the_noise(run):
    verdict = experiments.compare_algorithms(run, **INDEX, pairs=1024)
    score = verdict.alignments.set_index(["variable", "layer"])["score"].sort_index()
    assert score["example", 1].item() > 0.75 and score["example", 2].item() < 0.4
    assert score["noise", 2].item() > 0.85
    assert verdict.standing == {
        "shift": "ruled out",
        "abduct": "supported",
        "residual": "supported",
    }
    means = verdict.variables.set_index("variable").loc["means"]
    assert not means["found"] and means[["score", "layer"]].isna().all()


def test_what_was_planted_is_found_where_it_was_planted():
    planted = cfinterp.load("regression-planted", device="cpu")
    verdict = experiments.compare_algorithms(planted, **INDEX)
    found = verdict.subspaces["shift", "example"]
    score = verdict.alignments.query("variable == 'example' and layer == 2")["score"].item()
    assert verdict.winners == ["shift"] and score > 0.9  # before planting it is under 0.4
    there = replace(found, sites=(Site("resid_post", 2, "index"),))
    fresh = causal.swaps(planted.task, "shift", "example", 256, n=16, hold="theta", seed=1)
    scores = [
        hooks.swap_score(planted.model, fresh, replace(there, bases=(channels,))).value
        for channels in torch.eye(64)[:, :8].chunk(2, 1)
    ]
    assert scores[0] > 0.9 and scores[1] < 0.3


def test_nothing_is_found_in_an_untrained_model(run):
    verdict = experiments.compare_algorithms(run.untrained(), n=4, quick=True, pairs=384, steps=15)
    assert set(verdict.standing.values()) == {"no evidence"}
    assert not verdict.alignments["found"].any() and verdict.comparisons.empty


def test_an_algorithm_with_other_answers_is_ruled_out_by_the_outputs(run):
    blind = causal.Graph(
        mean=lambda y: y.mean(1), answer=lambda mean, x, x_cf: mean * x_cf / x.mean(1).clamp_min(1)
    )
    rivals = {"blind": blind, "abduct": run.task.algorithms["abduct"]}
    options = INDEX | {"n": 8, "pairs": 128, "steps": 1}
    trained, untrained = (
        experiments.compare_algorithms(each, rivals, **options) for each in (run, run.untrained())
    )
    assert trained.standing["blind"] == "ruled out"
    assert trained.comparisons.loc[0, ["algorithm", "test"]].tolist() == ["abduct", "outputs"]
    assert untrained.standing["abduct"] == "no evidence"


def result(score, layer=2, position="index", **controls):
    terms, sites = torch.tensor([[score, 1.0]] * 32), (Site("resid_post", layer, position),)
    controls = {name: Estimate(*[value] * 3) for name, value in controls.items()}
    figures = Estimate(*[score] * 3), "", score, controls, terms
    return hooks.Alignment("", sites, (torch.eye(2),), (), *figures)


def survey(scores):
    """Made-up results: {(algorithm, variable): {(layer, position): score}}, and 0.1 elsewhere."""
    sites = [(layer, position) for layer in (1, 2) for position in ("index", "query")]
    found = {
        Variable(*key): [result(own.get(site, 0.1), *site) for site in sites]
        for key, own in scores.items()
    }
    wanted = {v: torch.full((32, 1), 1.0 + i) for i, v in enumerate(found)}
    return Survey(found, {v: v for v in found}, wanted)


def outcomes(run, *surveys, **own):
    rivals = {name: run.task.algorithms[name] for name in ("abduct", "shift")} | own
    design = Design(run.model, run.task, None, rivals, 2, 128, Recipe(1, 1, 1.0, 0), False)
    tests = swap_tests(
        design, dict(enumerate(map(survey, surveys))), list(rivals), set(), ["index", "query"]
    )
    return {(row["rival"], row["outcome"]) for row in tests if row["outcome"] != "undecided"}


NOISE, EXAMPLE = ("abduct", "noise"), ("shift", "example")


def test_a_variable_that_another_source_finds_is_not_ruled_out(run):
    clear = {NOISE: {(2, "index"): 0.9}, EXAMPLE: {}}
    assert outcomes(run, clear, clear) == {("shift", "ruled out")}
    assert outcomes(run, clear | {EXAMPLE: {(2, "index"): 0.9}}, clear) == {("shift", "behind")}


def test_a_variable_that_is_found_at_another_token_never_loses(run):
    noise, beside = {NOISE: {(2, "index"): 0.95}}, {(2, "query"): 0.99}
    assert outcomes(run, noise | {EXAMPLE: {(2, "index"): 0.6}}) == {("shift", "behind")}
    assert outcomes(run, noise | {EXAMPLE: {(2, "index"): 0.6} | beside}) == set()
    surveys = noise | {EXAMPLE: {}}, noise | {EXAMPLE: beside}
    assert outcomes(run, *surveys) == outcomes(run, *surveys[::-1]) == set()


def test_no_outcome_counts_for_more_because_of_its_unit(random_model, run):
    def scores(unit):
        world = causal.Graph(
            b=causal.Normal(shared=True),
            **dict.fromkeys("cuv", causal.Normal()),
            x=lambda c, v: c + v,
            y=lambda b, x, u: b * x + u,
            w=lambda c, x: unit * (x - 3 * c),
        )
        roles = {"observed": ["c", "x", "y", "w"], "intervene": "x", "outcome": ["y", "w"]}
        task = tasks.from_graph(f"two-{unit:.0f}", world, **roles, n_max=3)
        model, pairs = random_model(task), causal.swaps(task, "shift", "example", 128)
        found = hooks.align(model, pairs, Site("resid_post", 0, "query"), steps=3, controls=False)
        rivals = {name: task.algorithms[name] for name in ("shift", "ignores_graph")}
        design = Design(model, task, None, rivals, 3, 128, Recipe(1, 1, 1.0, 0), False)
        (by_outputs,) = Outputs(design, pairs.base).tests()
        return found.score.value, by_outputs["score"], by_outputs["lead"]

    assert scores(1000.0) == pytest.approx(scores(1.0), rel=0.01)


@pytest.mark.parametrize(
    ("noise", "example", "expected"),
    [
        ((2, "index"), (1, "index"), {("shift", "ruled out")}),
        ((2, "query"), (1, "index"), {("shift", "ruled out")}),
        ((2, "index"), (2, "query"), set()),
        ((2, "index"), (1, "query"), set()),
    ],
)
def test_only_a_variable_upstream_of_its_rival_is_a_step_on_the_way(run, noise, example, expected):
    assert outcomes(run, {NOISE: {noise: 0.9}, EXAMPLE: {example: 0.9}}) == expected


def test_a_later_variable_replaces_only_what_it_is_computed_from(run):
    shift = run.task.algorithms["shift"]
    wider = causal.Graph(
        slope=shift.nodes["slope"],
        example=shift.nodes["example"],
        moved=lambda slope, x_cf: slope * x_cf,
        answer=lambda slope, example, moved: moved + shift.nodes["answer"](slope, example, 0),
    )
    scores = {NOISE: {(1, "index"): 0.9}, EXAMPLE: {}, ("shift", "moved"): {(2, "query"): 0.9}}
    assert outcomes(run, scores, shift=wider) == set()


def test_a_name_for_an_input_changes_no_standing(run):
    shift = run.task.algorithms["shift"]
    renamed = causal.Graph(
        slope=shift.nodes["slope"],
        example=shift.nodes["example"],
        value=lambda x_cf: x_cf,
        answer=lambda slope, example, value: shift.nodes["answer"](slope, example, value),
    )
    rivals = {"shift": renamed, "abduct": run.task.algorithms["abduct"]}
    verdict = experiments.compare_algorithms(run, rivals, n=16, quick=True, pairs=512)
    assert verdict.variables.set_index("variable")["found"]["value"]
    assert verdict.standing == {"shift": "ruled out", "abduct": "supported"}


def test_what_the_real_rivals_share_supports_none_of_them(run):
    slopes = {(name, "slope"): {(2, "query"): 0.9} for name in ("abduct", "shift")}
    first = survey(slopes | {NOISE: {}, EXAMPLE: {}})
    first.same_as[Variable("shift", "slope")] = Variable("abduct", "slope")
    assert own_variables(first, "abduct", ["shift"]) == [Variable(*NOISE)]
    assert Variable("abduct", "slope") in own_variables(first, "abduct", ["shift", "residual"])


def test_a_result_that_clears_its_controls_goes_before_a_higher_one():
    clear, doubtful = result(0.8, layer=1, untrained=0.0), result(0.95, untrained=0.9)
    assert best_of([doubtful, clear]) is clear and best_of([doubtful, result(0.3)]) is doubtful


def test_planting_on_a_graph_is_in_the_units_of_its_own_loss(random_model):
    def loss(unit):
        world = causal.Graph(
            b=causal.Normal(shared=True),
            x=causal.Normal(),
            u=causal.Normal(),
            y=lambda b, x, u: unit * (b * x + u),
        )
        task = tasks.from_graph(
            f"unit-{unit:.0f}", world, observed=["x", "y"], intervene="x", outcome="y", n_max=4
        )
        site = Site("resid_post", 0, "query")
        planting = experiments.planting_loss(task, "shift", "example", site, n=4)
        return planting(random_model(task), task.sample(1), 0).item()

    assert loss(1000.0) == pytest.approx(loss(1.0), rel=0.05)


def test_the_planting_loss_is_the_error_after_the_swap_and_reaches_the_source(
    regression, monkeypatch
):
    (model, task), site, drawn = regression, Site("resid_post", 1, "index"), []
    swaps, batch = causal.swaps, task.sample(1)
    monkeypatch.setattr(causal, "swaps", lambda *a, **k: drawn.append(swaps(*a, **k)) or drawn[-1])
    loss = experiments.planting_loss(task, "abduct", "noise", site, 3, pairs=8, weight=2.0)
    value, pairs, lent = loss(model, batch, 5), drawn[-1], []
    with hooks.intervene(model, site, lambda x, _: lent.append(x) or x):
        hooks.predict(model, pairs.source, grad=True)
    with hooks.intervene(model, site, lambda x, _: torch.cat([lent[0][:, :3], x[:, 3:]], 1)):
        expected = 2 * (hooks.predict(model, pairs.base, grad=True) - pairs.answer).square().mean()
    weights = model.fused.blocks[0].qkv.weight
    torch.testing.assert_close(value, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(each, weights) for each in (value, expected)), atol=1e-3, rtol=1e-3
    )
    assert loss(model, batch, 5) == value != loss(model, batch, 6)
    with pytest.raises(InputError, match="Did you mean 'noise'"):
        experiments.planting_loss(task, "abduct", "nois", site)


@pytest.mark.parametrize(
    "shape", [{"kind": "attn_only", "n_layers": 1}, {"kind": "mlp_only"}, {"kind": "gru"}], ids=str
)
def test_every_kind_of_model(random_model, run, shape):
    task = tasks.Regression(n_max=3)
    model = random_model(task, **shape)
    tiny = replace(run, task=task, model=model, config=cfinterp.Config(task, model.config))
    verdict = experiments.compare_algorithms(
        tiny, sources="same_theta", ranks=[2], pairs=128, steps=1
    )
    assert not verdict.winners and verdict.spread["score"].notna().all() and len(verdict.spread)


def test_refusals(run):
    for options, words in (
        ({"sources": ["same"]}, "Unknown source"),
        ({"positions": ["indx"]}, "Did you mean 'index'"),
        ({"pairs": 10**9}, "pairs must be from"),
        ({"ranks": [65], "pairs": 128}, "64 dimensions"),
        ({"algorithms": {"bare": causal.Graph(answer=lambda x_cf: x_cf)}}, "no algorithm with"),
        ({"algorithms": ["abduct"]}, "a dict of graphs"),
    ):
        with pytest.raises(InputError, match=words):
            experiments.compare_algorithms(run, n=2, quick=True, **options)


def test_a_planting_where_base_and_source_agree_is_refused():
    run = cfinterp.load("repeat")
    loss = experiments.planting_loss(run.task, "induction", "token", hooks.Site("resid_post", 0, 0))
    with pytest.raises(InputError, match="same in the base and the source"):
        loss(run.model, run.task.sample(1), 0)
