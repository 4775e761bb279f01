"""Each way in which a wrong hypothesis must fail, beside the true one that must pass."""

from dataclasses import dataclass

import pytest
import torch

import cfinterp
from benchmarks.verdicts import hypotheses
from cfinterp import causal, experiments, hooks, metrics, tasks


@pytest.fixture(scope="module")
def run():
    return cfinterp.load("regression")


@pytest.mark.parametrize(
    ("label", "position", "standing", "words"),
    [
        ("noise alone", "index", "supported", "holds v"),
        ("plus a sine of the query", "index", "behind", "near miss"),
        ("a sine of the index", "index", "no evidence", "does not use"),
        ("x_cf", "query", "no evidence", "only renames"),
        ("ignores the query", "index", "ruled out", "does not give its answers"),
        ("doubles the variable", "index", "ruled out", "more accurate"),
    ],
)
def test_a_lone_hypothesis_gets_its_reason(run, label, position, standing, words):
    graph = next(graph for _, name, graph in hypotheses(run, "regression") if name == label)
    verdict = experiments.compare_algorithms(
        run, {"h": graph}, n=16, quick=True, positions=[position]
    )
    assert (verdict.standing["h"], words in verdict.reasons["h"]) == (standing, True), verdict


def test_a_model_at_chance_supports_nothing(run):
    verdict = experiments.compare_algorithms(run.untrained(), n=4, quick=True, pairs=256)
    assert set(verdict.standing.values()) == {"no evidence"} and not verdict.does_task
    assert all("cannot do the task" in reason for reason in verdict.reasons.values())


def test_an_oracle_does_not_lose_to_an_estimator(own_registry):
    @dataclass(frozen=True)
    class Gaussian(causal.Distribution):
        def quantile(self, level):
            return causal.Normal().quantile(level)

    run = cfinterp.load("mediator")
    world = run.task.graph.intervene(u_m=Gaussian(), u_y=Gaussian())
    roles = {"observed": ["x", "m", "y"], "intervene": "x", "outcome": "y"}
    same = run.with_task(tasks.from_graph("same", world, **roles, values=causal.Normal(0, 2)))
    verdict = experiments.compare_algorithms(same, quick=True, positions=["query"])
    assert verdict.outputs.set_index("algorithm")["oracle"].to_dict() == {
        "abduct": True,
        "ignores_graph": False,
    }
    assert (
        verdict.standing["abduct"] != "ruled out"
        and verdict.standing["ignores_graph"] != "supported"
    ), verdict


def test_the_linear_search_matches_the_trained_one(run):
    pairs = causal.swaps(run.task, "abduct", "noise", 1024, n=8, hold=["theta"])
    sites = [hooks.Site("resid_post", layer, "index") for layer in (1, 2)]
    linear = hooks.align_sweep(run.model, pairs, sites, [1], method="linear")
    trained = hooks.align_sweep(run.model, pairs, sites, [1], steps=60, controls=False)
    assert linear.table["score"].tolist() == pytest.approx(
        trained.table["score"].tolist(), abs=0.04
    )
    assert linear.table[["untrained", "shuffled"]].max().max() < 0.1


def test_a_gradient_estimates_a_small_ablation(run):
    """With a linear metric at the last MLP, only the final normalisation is not linear."""
    batch, how = run.task.sample(32, n=8), {"neurons": [(3, i) for i in range(12)]}
    exact, estimated = (
        torch.tensor(
            hooks.ablation_sweep(run.model, batch, lambda out, _: out[:, 0], exact=e, **how)[
                "effect"
            ].values
        )
        for e in (True, False)
    )
    assert (exact - estimated).norm() < 0.1 * exact.norm()


def test_a_name_for_the_answer_changes_no_standing(run):
    shift = run.task.algorithms["shift"]
    steps = {name: shift.nodes[name] for name in shift.variables}
    named = causal.Graph(**steps, total=shift.nodes["answer"], out=lambda total: total + 0)
    rivals = {"shift": named, "abduct": run.task.algorithms["abduct"]}
    verdict = experiments.compare_algorithms(run, rivals, n=8, quick=True)
    assert verdict.standing == {"shift": "ruled out", "abduct": "supported"}


def test_a_metrics_shuffled_control_finds_nothing():
    run = cfinterp.load("equality")
    pairs, site = causal.swaps(run.task, "graph", "left", 1024), hooks.Site("resid_post", 0, "b")
    found = hooks.align(run.model, pairs, site, 4, metric=metrics.logit_diff, steps=30)
    assert found.score.low > 10 and abs(found.controls["shuffled"].value) < found.score.value / 4


def test_a_users_loss_is_lowered_and_their_score_raised():
    run = cfinterp.load("equality")
    pairs, site = causal.swaps(run.task, "graph", "left", 256), hooks.Site("resid_post", 0, "b")

    def gain(metric):
        found = hooks.align(
            run.model, pairs, site, 4, metric=metric, method="linear", controls="unfitted"
        )
        return found.score.value

    expected = gain(metrics.cross_entropy)
    assert expected > 3
    for sign in (1, -1):
        assert gain(lambda *both, s=sign: s * metrics.error(*both)) == pytest.approx(expected, 1e-3)
    for blind in (metrics.kl, lambda logits, _: logits[..., 0].flatten()):
        with pytest.raises(cfinterp.InputError, match="which way is better"):
            gain(blind)


def test_a_squared_error_is_not_estimated_from_its_gradient(run):
    with pytest.raises(cfinterp.InputError, match="near zero"):
        hooks.ablation_sweep(run.model, run.task.sample(4), exact=False)


def test_a_graphs_task_is_learned_and_judged(own_registry, tmp_path):
    """The prompt's examples give the slope, and z's example gives the rest of the answer."""
    normal = causal.Normal()
    world = causal.Graph(
        b=causal.Normal(1, 0.3, shared=True), x=normal, u=normal, y=lambda b, x, u: b * x + u
    )
    tasks.from_graph("line", world, observed=["x", "y"], intervene="x", outcome="y", n_max=4)
    run = cfinterp.train("line", tmp_path, steps=600, n_layers=3, d_model=32, progress=False)
    assert run.evaluate()["slope"].low > 0.8
    no_z = causal.Graph(
        mean=lambda y: y[:, :4].mean(1, True), answer=lambda mean, value: mean + value
    )
    rivals = {
        "no_z": no_z,
        **{name: run.task.algorithms[name] for name in ("shift", "total_effect")},
    }
    verdict = experiments.compare_algorithms(run, rivals, quick=True, pairs=1536)
    assert verdict.standing["no_z"] == "ruled out" and verdict.winners, verdict
