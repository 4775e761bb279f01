import pytest
import torch

import cfinterp
from cfinterp import InputError, causal, hooks, tasks
from cfinterp.devices import seeded
from cfinterp.hooks import Site
from cfinterp.hooks.alignment.splits import three_parts
from cfinterp.hooks.core import swapping

QUICK = {"steps": 3, "batch_size": 16, "controls": False}


def swapped_outputs(model, base, edits):
    """The oracle: whole passes under `intervene`, for (site, basis, source) in turn."""
    if not edits:
        return hooks.predict(model, base)
    (site, basis, source), *rest = edits
    lent = []
    with hooks.intervene(model, site, lambda x, _: lent.append(x) or x):
        hooks.predict(model, source)

    def swap(x, _):
        gap = (lent[0] - x).reshape(-1, len(basis))
        return x + (gap @ basis @ basis.T).view_as(x)

    with hooks.intervene(model, site, swap):
        return swapped_outputs(model, base, rest)


def explained(model, swaps, outputs):
    moved, wanted = outputs - hooks.predict(model, swaps.base), swaps.answer - swaps.base.targets
    return float(1 - (moved - wanted).square().sum() / wanted.square().sum())


@pytest.fixture
def noise(regression):
    model, task = regression
    return model, causal.swaps(task, "abduct", "noise", 48, n=4, hold=["theta"])


@pytest.mark.parametrize(
    "site",
    [
        Site("resid_post", 0, "y_z"),
        Site("resid_pre", 1),
        Site("attn_out", 1, ["index", "query"]),
        Site("z", 1, "index"),
        Site("z", 2, -1, head=1),
        Site("mlp_post", 0, "index", neurons=[1, 4, 5]),
    ],
    ids=str,
)
def test_a_score_is_that_of_whole_passes(noise, site):
    model, pairs = noise
    found = hooks.align(model, pairs, site, 2, **QUICK)
    torch.testing.assert_close(found.basis.T @ found.basis, torch.eye(2))
    outputs = swapped_outputs(model, pairs.base, [(site, found.basis, pairs.source)])
    assert not torch.equal(outputs, hooks.predict(model, pairs.base))
    score = hooks.swap_score(model, pairs, found).value
    assert score == pytest.approx(explained(model, pairs, outputs), abs=1e-4)
    assert all(weights.grad is None for weights in model.parameters())


def test_several_variables_are_swapped_from_their_own_sources(regression):
    model, task = regression
    sites = {"slope": Site("attn_out", 0, "query"), "noise": Site("resid_post", 1, "index")}
    found = [
        hooks.align(model, causal.swaps(task, "abduct", name, 32, n=4), site, 3, **QUICK)
        for name, site in sites.items()
    ]
    joint = causal.joint_swaps(task, "abduct", sites, 32, n=4, seed=1)
    edits = [(each.site, each.basis, joint.sources[each.variable]) for each in found]
    expected = explained(model, joint, swapped_outputs(model, joint.base, edits))
    assert hooks.swap_score(model, joint, found).value == pytest.approx(expected, abs=1e-4)
    apart = hooks.swap_score(model, joint, found)
    assert hooks.swap_score(model, joint, found, refit=2) != apart
    assert hooks.swap_score(model, joint, found) == apart  # refitting changed copies only
    with pytest.raises(InputError, match="one alignment for each"):
        hooks.swap_score(model, joint, found[0])


def test_a_known_subspace_is_recovered_and_shuffled_answers_are_not(regression):
    model, task = regression
    pairs, site = causal.swaps(task, "abduct", "noise", 512, n=3), Site("resid_post", 1, "query")
    truth = torch.linalg.qr(torch.randn(16, 1, generator=seeded("truth")))[0]
    pairs = pairs._replace(
        base=pairs.base.replace(targets=hooks.predict(model, pairs.base)),
        answer=swapped_outputs(model, pairs.base, [(site, truth, pairs.source)]),
    )
    found = hooks.align(model, pairs, site, 1, steps=80)
    assert found.score.low > 0.95 and (found.basis.T @ truth).abs() > 0.98
    assert max(found.controls[name].value for name in ("shuffled", "random")) < 0.2


def test_fits_that_share_passes_equal_fits_alone(regression, noise, monkeypatch):
    (model, pairs), sites = noise, [Site("resid_post", 1, "index"), Site("attn_out", 0, "query")]
    others = [
        causal.swaps(regression[1], "shift", name, 48, n=4, hold=["theta"], seed=seed)
        for name, seed in (("example", 0), ("slope", 1))
    ]
    together = hooks.align_sweep(model, [pairs, *others], [*sites, sites], [1, 3], **QUICK)
    assert len(together.table) == 18 and together.table["layer"][4] == "1+0"
    monkeypatch.setattr(swapping, "CACHE_BYTES", 0)
    for each, number in ((pairs, 0), (others[0], 9), (others[1], 16)):
        shared = together.found[number]
        alone = hooks.align(model, each, shared.sites, shared.rank, **QUICK)
        torch.testing.assert_close(alone.bases, shared.bases, atol=1e-3, rtol=0)
    own = together.table.query("variable == 'noise'")
    assert together.best("noise").validation >= own["validation"].max() - 0.01


def test_the_scored_pairs_take_no_part_in_the_fit(noise):
    model, pairs = noise
    scored = torch.randperm(48, generator=seeded("alignment split", 0))[36:]
    other = pairs._replace(answer=pairs.answer.index_fill(0, scored, 9.0))
    one = hooks.align(model, pairs, Site("resid_post", 1, "index"), **QUICK)
    with torch.inference_mode():
        two = hooks.align(model, other, one.site, **QUICK)
    assert torch.equal(one.basis, two.basis) and one.validation == two.validation
    assert one.score.value != two.score.value


def test_a_repeated_pair_is_not_both_fitted_and_scored(noise):
    (model, pairs), site = noise, Site("resid_post", 1, "index")

    def repeated(count):
        rows = torch.arange(count).repeat(4)
        return tasks.Pairs("noise", pairs.base[rows], pairs.source[rows], pairs.answer[rows])

    found = hooks.align(model, repeated(48), site, **QUICK)
    assert len(found.terms) == len(found.terms[:, 1].unique()) == 12
    assert hooks.swap_score(model, repeated(48), found).value == pytest.approx(
        hooks.swap_score(model, pairs, found).value, abs=1e-5
    )
    with pytest.raises(InputError, match="There are 12 different ones"):
        hooks.align(model, repeated(12), site, **QUICK)


def test_new_pairings_of_the_same_prompts_are_warned_of(noise, recwarn):
    (model, pairs), site = noise, Site("resid_post", 1, "index")
    hooks.align(model, pairs, site, **QUICK)
    assert not recwarn
    few = pairs._replace(source=pairs.source[torch.arange(48) % 4])
    with pytest.warns(UserWarning, match="100% of the scored pairs"):
        hooks.align(model, few, site, **QUICK)
    fitted, _, scored = three_parts(
        [pairs.base, pairs.source[torch.arange(48) // 2]], torch.arange(48)
    )
    assert len(scored) == 12 and not {*(fitted // 2).tolist()} & {*(scored // 2).tolist()}
    each_in_both_roles = pairs._replace(source=pairs.base[torch.arange(48).roll(1)])
    with pytest.warns(UserWarning, match="of the scored pairs"):
        hooks.align(model, each_in_both_roles, site, **QUICK)


def test_a_score_does_not_depend_on_where_the_answers_are_centred(noise):
    (model, pairs), site = noise, Site("resid_post", 1, "index")
    base = pairs.base.replace(targets=pairs.base.targets + 1e4)
    near, far = (
        hooks.align(model, each, site, **QUICK)
        for each in (pairs, pairs._replace(base=base, answer=pairs.answer + 1e4))
    )
    torch.testing.assert_close(far.terms, near.terms, atol=0.02, rtol=0)


def test_the_centre_is_that_of_bases_and_sources(regression):
    model, task = regression
    site, pairs = Site("resid_pre", 0, "query"), causal.swaps(task, "abduct", "noise", 32, n=4)
    base, source = (
        each.replace(inputs=torch.cat([each.inputs[:, :-1], 0 * each.inputs[:, -1:] + value], 1))
        for each, value in ((pairs.base, -3.0), (pairs.source, 5.0))
    )
    found = hooks.align(model, pairs._replace(base=base, source=source), site, **QUICK)
    seen = [hooks.collect(model, b[:1], "resid_pre", "query", layers=[0]) for b in (base, source)]
    expected = sum(each.flatten() for found in seen for each in found.values()) / 2
    torch.testing.assert_close(found.centres[0], expected)


def test_text_pairs(pretrained):
    lens, letters = pretrained("gpt2"), "abcdefgh"
    clean, corrupt = zip(
        *((f"{a} {b}, {a}", f"{b} {a}, {b}") for a in letters for b in letters), strict=True
    )
    pairs = hooks.text_pairs(lens, clean, corrupt)
    own, other = (hooks.predict(lens, each).argmax(-1) for each in (pairs.base, pairs.source))
    kept = [
        row
        for row in zip(clean, corrupt, own.tolist(), other.tolist(), strict=True)
        if row[2] != row[3]
    ]
    pairs = hooks.text_pairs(lens, *map(list, zip(*kept, strict=True)))
    found = hooks.align(lens, pairs, Site("resid_post", 2, "last"), 32, **QUICK)
    assert found.score.value == 1 > hooks.align(lens, pairs, found.site, 1, **QUICK).score.value


def test_classes_are_scored_on_the_pairs_whose_answer_changes():
    run, site = cfinterp.load("repeat", device="cpu"), Site("resid_pre", 0, "step")
    pairs = causal.swaps(run.task, "induction", "token", 128, n=4)
    found = hooks.align(run.model, pairs, site, 64, steps=1)
    changed = pairs.answer != pairs.base.targets
    outputs = swapped_outputs(run.model, pairs.base, [(site, found.basis, pairs.source)])
    accuracy = (outputs.argmax(-1) == pairs.answer)[changed].float().mean()
    assert not changed.all() and found.metric == "interchange_accuracy"
    assert hooks.swap_score(run.model, pairs, found).value == pytest.approx(float(accuracy))
    assert found.score == found.controls["whole_site"]
    assert found.controls["untrained"].value < 0.2


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_pretrained_model(pretrained, attached_hooks, kind):
    lens, site = pretrained(kind), Site("mlp_post", 2, -1)
    ids = torch.randint(4, 50, (2, 128, 6), generator=seeded("ids"))
    base, source = (tasks.Batch(inputs=each, read_at=torch.full((128,), 5)) for each in ids)
    before, count = hooks.predict(lens, base), attached_hooks(lens)
    base = base.replace(targets=before.argmax(-1))
    width = lens.cfg.d_mlp
    answer = swapped_outputs(lens, base, [(site, torch.eye(width), source)]).argmax(-1)
    found = hooks.align(lens, tasks.Pairs("all", base, source, answer), site, 8, steps=4)
    assert found.controls["whole_site"].value == 1 and found.controls["untrained"].value < 0.3
    assert "read_out" in found.controls
    assert torch.equal(hooks.predict(lens, base), before) and attached_hooks(lens) == count
    assert all(weights.grad is None for weights in lens.parameters())


def test_a_dormant_pathway_collapses_once_only_what_the_mlp_writes_is_swapped(regression):
    model, task = regression
    pairs, site = causal.swaps(task, "abduct", "noise", 512, n=3), Site("mlp_post", 2, "query")
    _, _, rows = torch.linalg.svd(model.fused.blocks[2].mlp_out.weight.detach())
    illusion = (0.28 * rows[0] + 0.96 * rows[-1])[:, None]  # it reads what the model discards
    pairs = pairs._replace(
        base=pairs.base.replace(targets=hooks.predict(model, pairs.base)),
        answer=swapped_outputs(model, pairs.base, [(site, illusion, pairs.source)]),
    )
    found = hooks.align(model, pairs, site, steps=80)
    assert found.score.value > 0.9 and found.controls["read_out"].value < 0.6


def test_saving(noise, tmp_path):
    (model, pairs), file = noise, tmp_path / "noise.safetensors"
    sites = [Site("z", 1, ["index", -1], head=[0, 1]), Site("resid_post", 0, pairs.base.read_at)]
    found = hooks.align(model, pairs, sites, 2, steps=1)
    found.save(file)
    again = hooks.Alignment.load(file)
    assert again.score == found.score and again.score.caveat == found.score.caveat != ""
    assert repr(again) == repr(found) and again.sites[0] == sites[0]
    assert hooks.swap_score(model, pairs, again) == hooks.swap_score(model, pairs, found)
    with pytest.raises(InputError, match="overwrite=True"):
        found.save(file)
    with pytest.raises(InputError, match="spans 2 sites"):
        _ = found.basis
    file.write_bytes(file.read_bytes()[:200])
    with pytest.raises(InputError, match="is not a file from"):
        hooks.Alignment.load(file)


def test_refusals(regression, noise):
    (model, pairs), site = noise, Site("resid_post", 1, "index")
    for change, words in (
        ({"rank": 17}, "16 dimensions"),
        ({"rank": 0}, "from 1"),
        ({"steps": 0}, "at least 1"),
        ({"site": Site("resid_post", 3)}, "No layer 3"),
        ({"site": Site("resid_post", 1, "indx")}, "Did you mean 'index'"),
        ({"pairs": causal.swaps(regression[1], "residual", "means", 48)}, "too few answers"),
        ({"pairs": causal.swaps(regression[1], "abduct", "noise", 8)}, "at least 16 pairs"),
        ({"pairs": pairs._replace(answer=pairs.answer[:, 0])}, "like the base's targets"),
    ):
        with pytest.raises(InputError, match=words):
            hooks.align(**{"model": model, "pairs": pairs, "site": site, **QUICK, **change})


def test_pairs_that_can_isolate_nothing_are_warned_of(regression):
    model, task = regression
    with pytest.warns(UserWarning, match="nothing is isolated"):
        hooks.align(model, task.pairs(48, n=3), Site("resid_post", 1, "index"), **QUICK)
