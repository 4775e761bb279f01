"""`explain` against networks in which what crosses a site is known, and against noise."""

import pytest
import torch

import cfinterp
from cfinterp import InputError, causal, experiments, hooks, plots, tasks
from cfinterp.devices import seeded
from cfinterp.experiments.equations.selection import Candidates, fit
from cfinterp.experiments.equations.terms import candidate_terms, parsed, spelled
from cfinterp.tasks.batch import take

SITE = hooks.Site("resid_post", 0, "index")
TASK = tasks.Regression(n_max=8)


def truth(latents):
    return TASK.quantities.run(latents)


def wired(model, monkeypatch, write, read):
    """A network whose index token holds `write(latents)`, and whose output is `read` of that."""
    from cfinterp.experiments.equations import explain as module
    from cfinterp.experiments.equations.swaps import Outputs

    def run_swaps(adapter, base, sources, where, reading):
        def output(own, lender):
            return read(
                write(truth(lender.latents) | lender.latents), truth(own.latents) | own.latents
            )

        return Outputs(
            output(base, base),
            torch.stack([output(each, each) for each in sources]),
            torch.stack([output(base, each)[None] for each in sources]),
        )

    monkeypatch.setattr(module, "run_swaps", run_swaps)
    found = experiments.explain(model, task=TASK, n=8, sites=SITE, sources="same_theta")
    return dict(zip(found.terms["term"], found.terms["coefficient"], strict=True))


def noise(v):
    return v["y_z"] - v["b"] * v["x_z"]


NETWORKS = {
    "index": (
        lambda v: v["z"],
        lambda z, v: take(v["y"], z) + v["b"] * (v["x_cf"] - take(v["x"], z)),
        {"y_z(source.z)": 1, "b * x_z(source.z)": -1},
    ),
    "example": (
        lambda v: (v["x_z"], v["y_z"]),
        lambda h, v: h[1] + v["b"] * (v["x_cf"] - h[0]),
        {"source.y_z": 1, "b * source.x_z": -1},
    ),
    "noise": (
        noise,
        lambda h, v: h + v["b"] * v["x_cf"],
        {"source.y_z": 1, "source.b * source.x_z": -1},
    ),
    "mixture": (
        lambda v: (v["x_z"], (v["y_z"] + noise(v)) / 2),
        lambda h, v: h[1] + v["b"] * (v["x_cf"] - h[0] / 2),
        {"source.y_z": 1, "source.b * source.x_z": -0.5, "b * source.x_z": -0.5},
    ),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_what_crosses_a_wired_site_is_recovered(random_model, monkeypatch, name):
    write, read, expected = NETWORKS[name]
    assert wired(random_model(TASK), monkeypatch, write, read) == pytest.approx(expected, abs=0.01)


def test_the_swaps_are_those_of_plain_hooks():
    """The equation's size and score, recomputed from `hooks.intervene` on the same pairs."""
    run, site = cfinterp.load("regression"), hooks.Site("resid_post", 2, "index")
    found = experiments.explain(run, n=8, sites=site, sources="same_theta", pairs=512)
    pairs = causal.swaps(run.task, "abduct", "noise", 512, n=8, hold=["theta"])
    lent = hooks.collect(run.model, pairs.source, "resid_post", "index", layers=[2])[
        "resid_post", 2
    ]
    with hooks.intervene(run.model, site, lambda old, batch: lent[batch.rows].view_as(old)):
        swapped = hooks.predict(run.model, pairs.base)
    own, whole = (hooks.predict(run.model, each) for each in (pairs.base, pairs.source))
    change, row = (swapped - own)[:, 0].double(), found.sites.iloc[0]
    assert row["size"] == pytest.approx(
        float(change.square().sum() / (whole - own).square().sum()), rel=1e-3
    )
    terms = candidate_terms({"": run.task.quantities}, pairs.base, pairs.source, 1, False)
    columns = terms.columns[256:, 0, [terms.terms.index(parsed(t)) for t in found.terms["term"]]]
    solved = torch.linalg.lstsq(columns, change[256:, None]).solution[:, 0]
    assert found.terms["coefficient"].tolist() == pytest.approx(solved.tolist(), rel=1e-2)
    share = 1 - (change[256:] - columns @ solved).square().sum() / change[256:].square().sum()
    assert share - 0.02 < row["explained"] < share and row["low"] < row["explained"] < row["high"]


@pytest.fixture(scope="module")
def terms():
    pairs = causal.swaps(TASK, "abduct", "noise", 1024, n=8)
    return candidate_terms({"": TASK.quantities}, pairs.base, pairs.source, 1, False)


def test_a_shuffled_change_gives_no_term(terms):
    candidates = Candidates(terms.columns, [len(term) for term in terms.terms])
    change = terms.columns[..., terms.terms.index(parsed("b * source.x_cf"))]
    assert [spelled(terms.terms[i]) for i in candidates.select(change)] == ["b * source.x_cf"]
    orders = (torch.randperm(len(change), generator=seeded("shuffle", i)) for i in range(100))
    assert sum(bool(candidates.select(change[order])) for order in orders) <= 5


def test_unrelated_quantities_give_no_term(terms):
    change, alarms = terms.columns[:256, :, terms.terms.index(parsed("b * source.x_cf"))], 0
    for trial in range(100):
        junk = torch.randn(3, 256, 1, 200, generator=seeded("junk", trial)).prod(0).double()
        alarms += bool(Candidates(junk, [3] * 200).select(change))
    assert alarms <= 5


def test_the_intervals_of_coefficients_cover():
    covered = 0
    for trial in range(200):
        x, u = torch.randn(2, 200, 1, generator=seeded("cover", trial)).double()
        found = fit(x[..., None], 2 * x + u * x.abs())
        covered += abs(float(found.coefficients) - 2) < float(found.margins)
    assert 180 <= covered <= 198


@pytest.fixture(scope="module")
def regression_found():
    return experiments.explain(cfinterp.load("regression"), n=16, pairs=1024)


def test_the_bundled_regression_is_explained(regression_found):
    best = regression_found.sites.groupby(["position", "layer"])["explained"].max()
    assert (best["query"] > 0.9).all() and (best["index"][[1, 2]] > 0.9).all()
    last = regression_found.sites.query("layer == 3 and position != 'query'")
    assert set(last["status"]) == {"nothing crosses"} and last["explained"].isna().all()
    assert (
        "centred" in regression_found.sentences[-1]
        and "b into x_z" in regression_found.sentences[1]
    )


def test_the_picture_has_the_tables_numbers(regression_found):
    texts = " ".join(each.text for each in plots.equations(regression_found).layout.annotations)
    shown = regression_found.terms.query("shown and trusted")
    assert all(f"{abs(c):.2f} " in texts for c in shown["coefficient"] if abs(c) > 0.1)
    assert "<i>y</i>[<i>z</i>′]" in texts


def test_missing_and_rival_quantities_are_said():
    run, site = cfinterp.load("regression"), hooks.Site("resid_post", 0, "query")
    how = {"n": 8, "sites": site, "sources": "independent", "pairs": 512}
    poor = experiments.explain(run, quantities=causal.Graph(y_z=lambda y, z: take(y, z)), **how)
    assert poor.sites["status"].tolist() == ["not explained"] and not poor.terms["trusted"].any()
    slope = run.task.quantities.nodes["b"]
    twins = causal.Graph(b=slope, q=lambda x_cf: x_cf, twice=lambda x_cf: 2 * x_cf)
    [row] = experiments.explain(run, quantities=twins, **how).terms.itertuples()
    assert {row.term, *row.rivals.split("; ")} >= {"b * source.q", "b * source.twice"}


def test_heads_lists_and_subspaces_can_be_explained():
    run = cfinterp.load("regression")
    pairs = causal.swaps(run.task, "abduct", "noise", 512, n=8, hold=["theta"])
    site = hooks.Site("resid_post", 2, "index")
    subspace = hooks.align(run.model, pairs, site, 2, method="linear", controls=False)
    both = [hooks.Site("resid_post", 2, name) for name in ("index", "query")]
    found = experiments.explain(
        run, n=8, sites=["z", both, subspace], sources="same_theta", pairs=256
    )
    assert found.sites["head"].notna().sum() == 4 * 4 * 4
    together, aligned = found.sites.iloc[-2], found.sites.iloc[-1]
    assert together["size"] == pytest.approx(1, abs=0.05) and "rank 2" in aligned["site"]
    assert "source.y_z" in aligned["equation"]


def test_the_grid_worlds_heading_and_cell_are_explained_apart():
    sites = [hooks.Site("resid_post", 1, name) for name in ("step", "query")]
    found = experiments.explain(
        cfinterp.load("gridworld"), n=8, sites=sites, sources="same_start", pairs=768
    )
    equations = found.sites.set_index(["position", "part"])["equation"]
    assert equations["step", "cell"] == "source.parallel.step_move"
    assert equations["step", "heading"] == "nothing crosses"
    assert equations["query", "heading"] == "source.parallel.final_heading"


@pytest.mark.parametrize("query", ["counterfactual", "interventional"])
def test_a_graphs_nonlinear_parts_are_quantities(own_registry, query):
    shared, normal = causal.Normal(shared=True), causal.Normal()
    world = causal.Graph(
        a=shared, x=normal, u=normal, v=normal,
        m=lambda a, x, u: a * torch.tanh(x) + u,
        y=lambda m, v: 2 * (m > 0).float() + v,
    )  # fmt: skip
    task = tasks.from_graph(
        "bent", world, observed=["x", "m", "y"], intervene="x", outcome="y", query=query
    )
    latents = task.sample(32, n=4).latents
    found = task.quantities.run(latents)
    assert torch.allclose(found["tanh(value)"], latents["value"].tanh())
    asked = "m_cf" if query == "counterfactual" else "m_new"
    assert torch.equal(found["(m_cf>0)"], (latents[asked] > 0).float())
    if query == "counterfactual":
        assert torch.allclose(found["tanh(x_z)"], latents["x_z"].tanh())


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"sources": "same_teta"}, "same_theta"),
        ({"sites": [3]}, "Each entry of `sites`"),
        ({"sites": []}, "is empty"),
        ({"pairs": 4}, "at least 40"),
        ({"quantities": {"b": 1}}, "causal.Graph"),
        ({"quantities": causal.Graph(q=lambda x_fc: x_fc)}, "x_cf"),
        ({"sites": hooks.Site("resid_post", 9, "query")}, "layer"),
    ],
)
def test_bad_requests_are_refused(options, words):
    with pytest.raises(InputError, match=words):
        experiments.explain(cfinterp.load("regression"), **{"n": 4, "pairs": 64} | options)


def test_a_nodes_zero_changes_no_quantity(own_registry):
    def quantities(offset):
        normal = causal.Normal()
        world = causal.Graph(
            b=causal.Normal(shared=True), u=normal, v=normal,
            x=lambda v: v + offset,
            y=lambda b, x, u: b * (x - offset) + u + 2 * offset,
        )  # fmt: skip
        task = tasks.from_graph("shifted", world, observed=["x", "y"], intervene="x", outcome="y")
        return torch.cat(list(task.quantities.run(task.sample(16, n=8).latents).values()), 1)

    assert torch.allclose(quantities(0), quantities(50), atol=0.1)


@pytest.mark.parametrize("seed", range(3))
def test_heavy_tails_do_not_hide_an_equation(seed):
    site, how = hooks.Site("resid_post", 3, "query"), {"sources": "independent", "pairs": 256}
    found = experiments.explain(cfinterp.load("mediator"), n=8, sites=site, seed=seed, **how)
    assert found.sites["explained"].item() > 0.8
