"""What commits 6a207b5 and cad7655 released keeps working. They recorded every fixture here."""

import ast
import importlib
import json
import shutil
from pathlib import Path

import pytest
import surface
import torch

import cfinterp
from cfinterp import causal, hooks, probes

FIXTURES = Path(__file__).parent / "fixtures"
RELEASED = json.loads((FIXTURES / "released-names.json").read_text())


def arguments(signature):
    """{name: (kind, place, default)}. The default is None if the argument is required."""
    given = ast.parse(f"def f{signature}: ...").body[0].args
    ordered = [*given.posonlyargs, *given.args]
    defaults = [None] * (len(ordered) - len(given.defaults)) + given.defaults
    found = {
        each.arg: ("either" if each in given.args else "position", place, default)
        for place, (each, default) in enumerate(zip(ordered, defaults, strict=True))
    }
    for each, default in zip(given.kwonlyargs, given.kw_defaults, strict=True):
        found[each.arg] = ("keyword", None, default)
    for stars, each in (("*", given.vararg), ("**", given.kwarg)):
        if each is not None:
            found[stars] = (stars, len(ordered) if stars == "*" else None, ast.Constant(...))
    return {name: (*rest, value and ast.unparse(value)) for name, (*rest, value) in found.items()}


def breaks(released, present):
    """The ways in which a use that suited the released signature would now fail or change."""
    if present is None:
        yield "it is gone"
    elif bool(released) != bool(present):
        yield "it was a function and is data, or the reverse"
    elif released:
        then, now = arguments(released), arguments(present)
        for name, (kind, place, default) in then.items():
            if name not in now:
                yield f"{name} is gone"
            elif now[name][0] not in (kind, "either") or place not in (None, now[name][1]):
                yield f"{name} has moved"
            elif default not in (None, now[name][2]):
                yield f"{name} has another default"
        for name, (_, _, default) in now.items():
            if default is None and name not in then:
                yield f"{name} is new and required"


@pytest.mark.parametrize(
    ("present", "count"),
    [
        ("(a, b=1, *, c=2, **more)", 0),
        ("(a=0, b=1, c=2, *, d=3, **others)", 0),
        ("(a, e, b=1, *, c=5)", 4),
        ("(a, b, *, c=2, **more)", 1),
        ("(a, /, *, b=1, c=2, **more)", 2),
        ("", 1),
        (None, 1),
    ],
)
def test_a_break_is_noticed(present, count):
    assert len(list(breaks("(a, b=1, *, c=2, **options)", present))) == count


def test_every_released_name_member_and_argument_stands():
    present, faults = surface.names(), []
    for path in filter(lambda key: ":" in key, RELEASED):
        for promise in RELEASED[path]:
            member, bracket, rest = promise.partition("(")
            found = breaks(bracket + rest, present.get(path, {}).get(member))
            faults += [f"{path}{member}: {fault}" for fault in found]
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("command", [key for key in RELEASED if ":" not in key])
def test_every_released_flag_stands_and_no_other_is_required(command):
    released, present = set(RELEASED[command]), set(surface.flags(command))
    assert "--out" in released
    assert not {flag for flag in released - present if not flag.endswith("!")}
    assert not {flag for flag in present - released if flag.endswith("!")}


def test_the_module_that_the_released_docs_name_imports():
    lens = importlib.import_module("cfinterp.models.lens")
    assert lens.load_pretrained is cfinterp.models.load_pretrained


def test_a_probe_that_overrides_team_is_trained_by_it():
    seen = []

    class Watched(probes.MLP):
        @classmethod
        def team(cls, settings, problem):
            seen.append(super().team(settings, problem))
            return seen[-1]

    x = torch.randn(200, 4, generator=torch.Generator().manual_seed(0))
    own, plain = (
        probes.fit(x, {"sign": x[:, 0] > 0}, probe=kind((8,), epochs=3))["score"].tolist()
        for kind in (Watched, probes.MLP)
    )
    assert own == plain and seen[0].params["weight0"].shape[2:] == (8, 4)


def alignment_at_work(found):
    """All that a stored alignment holds, and what it does to the run that it was found in."""
    run = cfinterp.load("regression", device="cpu")
    pairs = causal.swaps(run.task, "abduct", "noise", 64, n=6, hold=["theta"], seed=1)
    with hooks.erase(run.model, found):
        erased = hooks.predict(run.model, pairs.base)
    return {
        "row": found.row(),
        "words": [found.score.caveat, *map(str, found.sites)],
        **{f"control {name}": list(each) for name, each in found.controls.items()},
        "tensors": [x.square().sum().item() for x in (*found.bases, *found.centres, found.terms)],
        "erased": erased[:4].flatten().tolist(),
        "swapped": hooks.swap_score(run.model, pairs, found).value,
    }


def test_a_stored_alignment_opens_whole_and_acts_the_same():
    found = alignment_at_work(hooks.Alignment.load(FIXTURES / "alignment-1.safetensors"))
    for name, expected in json.loads((FIXTURES / "alignment-1-expected.json").read_text()).items():
        own = {key: found[name][key] for key in expected} if name == "row" else found[name]
        if name == "words":
            assert own == expected
            continue
        if name == "row":
            labels = [key for key, value in expected.items() if not isinstance(value, float)]
            assert [own.pop(key) for key in labels] == [expected.pop(key) for key in labels]
        assert own == pytest.approx(expected, rel=1e-3, abs=1e-4, nan_ok=True), name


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


def test_a_stored_run_of_a_graph_opens_and_resumes(tmp_path, recwarn):
    folder = shutil.copytree(FIXTURES / "graph-run-1", tmp_path / "run")
    run = cfinterp.load(folder, device="cpu")
    expected = json.loads((FIXTURES / "graph-run-1-expected.json").read_text())
    assert run.predict(run.task.sample(4, n=3)).flatten().tolist() == pytest.approx(
        expected, abs=1e-4
    )
    assert not recwarn
    assert cfinterp.train(run.config, folder, resume=True, steps=3, progress=False).step == 3
