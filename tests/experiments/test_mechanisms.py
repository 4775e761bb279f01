import contextlib

import pandas as pd
import pytest
import torch

import cfinterp
from cfinterp import experiments, hooks
from cfinterp.experiments import mechanisms

SMALL = {"prompts": 48, "n": 8}
TINY = {"steps": 1, "checkpoints": 1, "n_layers": 1, "d_model": 8, "batch_size": 2, "n_max": 8}


@pytest.fixture(scope="module")
def run():
    return cfinterp.load("regression")


def test_heads_are_matched_by_role_and_an_untrained_model_has_none(run):
    turned = cfinterp.load("regression")  # the same function, with each layer's heads reversed
    heads = run.config.model.n_heads
    with torch.no_grad():
        for name, weights in turned.model.fused.named_parameters():
            if "qkv" in name:
                weights.copy_(weights.unflatten(0, (3, heads, -1)).flip(1).flatten(0, 2))
            elif name.endswith("attn_out.weight"):
                weights.copy_(weights.unflatten(1, (heads, -1)).flip(1).flatten(1))
    runs = {"own": run, "turned": turned, "untrained": run.untrained()}
    found = experiments.compare_runs(runs, variables=False, **SMALL)
    assert found.layout["fetch_y"].tolist() == ["1.0 at index", "1.3 at index", ""]
    steps = (("bind", "y_z"), ("fetch_y", "index"), ("carry", "query"))
    assert found.mechanisms == {"own": steps, "turned": steps, "untrained": ()}
    fetch = found.table.set_index(["run", "part"]).loc["own", "fetch_y"]
    assert abs(fetch["ablated_slope"]) < 0.1 and min(fetch["slope"], fetch["control_slope"]) > 0.8


def test_the_noise_is_found_after_the_fetch(run):
    table = experiments.compare_runs([run], **SMALL).table.set_index("part")
    assert table.loc["noise", "found"] and table.loc["noise", "algorithm"] == "abduct"
    assert table.loc["noise", "layer"] > table.loc["fetch_y", "layer"]


def test_no_noise_is_found_in_an_untrained_model(run):
    table = experiments.compare_runs([run.untrained()], **SMALL).table.set_index("part")
    assert not table.loc["noise", "found"]


@pytest.mark.parametrize(("held", "share"), [("v", 1), ("qk", 0)])
def test_the_route_of_x_where_only_one_is_open(run, held, share):
    base = run.task.sample(16, 0, 4)
    fixed = {k: t for name in held for k, t in hooks.collect(run.model, base, name).items()}
    with contextlib.ExitStack() as stack:
        for key, value in fixed.items():
            stack.enter_context(hooks.intervene(run.model, hooks.Site(*key), lambda *_, v=value: v))
        (row,) = mechanisms._route(run, 16, 4, 0)
    assert row["score"] == pytest.approx(share, abs=0.01) and row["found"] == share


def test_a_relay_needs_a_later_head_that_fetches_from_the_query(run):
    steps = experiments.trace_abduction(run, **SMALL)
    assert mechanisms._relays(run, steps, 48, 8, 0).empty
    later = pd.DataFrame([{"role": "fetch_y", "position": "query", "layer": 4, "low": 1.0}])
    first = mechanisms._relays(run, pd.concat([steps, later]), 48, 8, 0).iloc[0]
    assert (first["layer"], first["head"]) == (3, 3) and first["low"] > 0.5


def test_a_model_without_attention_has_no_roles(tmp_path):
    bare = cfinterp.train("regression-quick", tmp_path / "a", kind="gru", progress=False, **TINY)
    assert experiments.compare_runs([bare], variables=False).mechanisms == {"a": ()}


def test_bad_runs_are_refused(run):
    for runs, cause in (([], "list"), (run, "list"), ([run, run], "share a name")):
        with pytest.raises(cfinterp.InputError, match=cause):
            experiments.compare_runs(runs)
    with pytest.raises(cfinterp.InputError, match="run of repeat"):
        experiments.compare_runs([run, cfinterp.load("repeat")])
