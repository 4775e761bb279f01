"""What commit 6a207b5 released keeps working. Both fixtures were recorded from that commit.

The probes' `team` method is left out, since its argument and its result were both private.
"""

import inspect
import json
import pkgutil
from pathlib import Path

import pytest

import cfinterp
from cfinterp import hooks, probes

FIXTURES = Path(__file__).parent / "fixtures"


def arguments(function):
    """[name, kind, default] of each argument; a default that is not a plain value is only noted."""
    plain = (bool, int, float, str, type(None))
    return [
        [
            p.name,
            p.kind.name,
            "required"
            if p.default is p.empty
            else repr(p.default)
            if isinstance(p.default, plain)
            else "given",
        ]
        for p in inspect.signature(function).parameters.values()
    ]


def breaks(released, present):
    """The ways in which a call that suited the released arguments would now fail or change."""
    now = {name: (place, kind, default) for place, (name, kind, default) in enumerate(present)}
    for place, (name, kind, default) in enumerate(released):
        if kind.startswith("VAR"):
            continue
        if name not in now:
            yield f"{name} is gone"
        elif kind != "KEYWORD_ONLY" and now[name][:2] != (place, kind):
            yield f"{name} has moved"
        elif default not in ("required", now[name][2]):
            yield f"{name} has another default"
    known = {name for name, _, default in released if default == "required"}
    for name, kind, default in present:
        if default == "required" and name not in known and not kind.startswith("VAR"):
            yield f"{name} is now required"


def test_every_released_name_argument_and_study_option_stands():
    faults = []
    for path, released in json.loads((FIXTURES / "released-names.json").read_text()).items():
        value = pkgutil.resolve_name(path)
        faults += [
            f"{path}: {fault}" for fault in breaks(released, arguments(value) if released else [])
        ]
    assert not faults


def test_a_break_is_noticed():
    released = arguments(lambda a, b=1, *, c=2, d=3: None)
    assert not list(breaks(released, arguments(lambda a=0, b=1, e=0, *, d=3, c=2: None)))
    assert len(list(breaks(released, arguments(lambda a, e, b=1, *, c=5: None)))) == 4


def results():
    found = {}
    for name, n in (("regression", 6), ("repeat", 5), ("gridworld", None), ("sde", None)):
        run = cfinterp.load(name, device="cpu")
        model, (_, base, source, _) = run.model, (pairs := run.task.pairs(12, n=n))
        tables = {
            "evaluate": [figure.value for figure in run.evaluate(32, n=n).values()],
            "scores": hooks.head_scores(model, base, "previous_token")["score"],
            "ablate": hooks.ablation_sweep(model, base, mode="mean", reference=source)["effect"],
            "patch": hooks.patch(model, base, source)["value"],
            "noise": hooks.patch(
                model,
                base,
                source,
                site="mlp_out" if name != "repeat" else "attn_out",
                positions=[-3, -1],
                direction="noise",
            )["value"],
            "path": hooks.path_patch(model, base, source, receiver=(1, 1), input="k")["value"],
            "interchange": hooks.interchange(model, pairs, "z")["score"],
        }
        found |= {f"{name} {what}": list(map(float, values)) for what, values in tables.items()}
    run = cfinterp.load("regression", device="cpu")
    batch = run.task.sample(200, n=6)
    acts = hooks.collect(run.model, batch, "resid_post", "query")
    found["probes"] = probes.fit(acts, {"u_z": batch.latents["u_z"]})["score"].tolist()
    return found


def test_released_results_stand():
    found = results()
    for name, expected in json.loads((FIXTURES / "released-results.json").read_text()).items():
        scale = max(map(abs, expected))
        assert found[name][: len(expected)] == pytest.approx(expected, abs=1e-3 * scale + 1e-6), (
            name
        )
