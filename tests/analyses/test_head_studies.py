from types import SimpleNamespace

import pandas as pd
import pytest

import cfinterp
from analyses import induction_heads, sde
from analyses._reports import head_sets
from analyses._reports.subject import Subject
from cfinterp import causal, hooks, metrics, plots, tasks

TINY = {"steps": 4, "checkpoints": 2, "n_layers": 2, "d_model": 16, "n_max": 4, "progress": False}


def test_the_default_report_finds_an_abduction_head(study, open_report):
    result = study("induction_heads", "--prompts", 64)
    assert "The model abducts:" in result.words and "so the model uses it" in result.words
    assert result["head_scores"].query("kind == 'abduction'")["score"].max() >= 0.8
    for step in (
        "Head 0.0 binds",
        "Head 1.0 fetches the example",
        "Head 3.3 carries",
        "is 0.0, which binds",
    ):
        assert step in result.words
    assert {"layer", "head", "effect", "low", "high"} <= set(result["ablations"])
    page = open_report(result.folder)
    assert (
        "head 0 of layer 1" in page.inner_text("body") and page.locator("input[type=range]").count()
    )


def test_the_index_slope_tells_the_lookup_from_control_heads(monkeypatch):
    monkeypatch.setattr("analyses._reports.head_sets.STRONG", 0.095)  # so that a second head counts
    run = cfinterp.load("regression", device="cpu")
    together = induction_heads.analyse(run, prompts=64, n=12, device="cpu").results[
        "ablated_together"
    ]
    others = run.task.sample(64, 1, 12)
    with hooks.ablate(
        run.model, together["heads"], mode="mean", reference=others, by_position=True
    ):
        assert together["slope"].value == pytest.approx(
            run.evaluate(64, n=12)["slope"].value, abs=1e-4
        )
    assert (1, 0) in together["heads"] and abs(together["slope"].value) < 0.1
    assert min(together["control_slopes"]) > 0.8


def test_an_untrained_model_is_not_said_to_abduct(study, tmp_path):
    run = cfinterp.train("regression-quick", tmp_path / "run", **TINY)
    words = study("induction_heads", "--model", run.path).words
    assert "no evidence that the model abducts" in words and "fetches" not in words
    assert "not the task" in study("circuit", "--model", run.path, "--prompts", 32).words
    assert "no clear rise" in study("emergence", "--run", run.path).words


def test_repeat_has_the_textbook_circuit(study, open_report):
    result = study("induction_heads", "--model", "repeat", "--prompts", 64)
    together = result.figures["ablated_together"]
    assert "so they feed it" in result.words and together["control_heads"] == [
        [[0, 1], [0, 3], [1, 2]]
    ]
    assert together["error"]["value"] > 5 and together["random_sets"] < 0.01
    result = study("circuit", "--model", "repeat", "--prompts", 64)
    assert set(result["circuit"]["role"]) == {"previous_token", "induction"}
    assert "(previous_token) feeds the keys of head 1." in result.words
    assert "induction" in open_report(result.folder).locator("#figure-1").text_content()


@pytest.mark.parametrize(
    ("low", "high", "verdict"),
    [
        (0.1, 0.3, "they feed it"),
        (0.3, 0.5, "it rests on them at least in part"),
        (0.5, 0.9, "it does not rest on them alone"),
        (0.3, 0.9, "it is unclear whether it rests on them"),
    ],
)
def test_the_verdict_on_feeders_follows_the_interval(monkeypatch, low, high, verdict):
    rows = [(0, 0, "previous_token", 0.9), (1, 0, "induction", 0.8)]
    scores = pd.DataFrame(rows, columns=["layer", "head", "kind", "score"])
    after = scores.assign(score=(low + high) / 2, low=low, high=high)
    monkeypatch.setattr(hooks, "head_scores", lambda *_: after)
    run, report = cfinterp.load("repeat"), SimpleNamespace(results={}, findings=[])
    subject, batch = Subject("repeat", run.model, run.task, run), run.task.sample(2)
    ablator = head_sets.Ablator(subject, batch, "zero", batch, False, 0)
    head_sets.report_feeders(report, ablator, scores, scores.iloc[1])
    assert report.findings[0].endswith(f"so {verdict}.")


def test_a_costly_head_whose_estimate_has_the_wrong_sign_is_still_ablated(monkeypatch):
    run, sweep = cfinterp.load("repeat"), hooks.ablation_sweep
    batch, reference = run.task.sample(32), run.task.sample(32, 1)
    exact = sweep(run.model, batch, mode="mean", reference=reference, by_position=True)

    def misleading(*arguments, exact, **options):
        table = sweep(*arguments, **options)
        return table if exact else table.assign(effect=-table["effect"])

    monkeypatch.setattr(hooks, "ablation_sweep", misleading)
    monkeypatch.setattr(head_sets, "HIGHEST", 0)
    costliest = exact["effect"].idxmax()
    scores = exact[["layer", "head"]].assign(kind="induction", score=0.1)
    scores.loc[costliest, "score"] = 0.0
    subject = Subject("repeat", run.model, run.task, run)
    ablator = head_sets.Ablator(subject, batch, "mean", reference, True, 0)
    found = ablator.effects(scores, "induction", [])[0].loc[costliest]
    assert found["exact"] and found["effect"] == pytest.approx(exact["effect"].max(), rel=1e-3)
    monkeypatch.setattr(head_sets, "LOWEST", 0)
    assert not ablator.effects(scores, "induction", [])[0].loc[costliest, "exact"]


def test_a_few_heads_carry_the_index(study):
    figures = study("circuit", "--prompts", 96, "--n", 12).figures
    assert len(figures["core"]) <= 3 and figures["core_carries"]["value"] >= 0.9
    assert (
        figures["slope"]["core_resampled"]["value"] < 0.1
        and min(figures["slope"]["random_sets"]) > 0.8
    )
    assert figures["kept"]["value"] > 0.8 > figures["random_kept"]


@pytest.mark.parametrize("name", ["induction_heads", "attention_patterns", "circuit"])
def test_a_pretrained_model(study, hugging_face_folder, open_report, name):
    result = study(name, "--model", hugging_face_folder("llama"))
    if name == "attention_patterns":
        sink, roles = (
            result["sink"],
            result["roles"].query("key_role == 'first' and query_role != 'first'"),
        )
        by_role = roles.groupby(["layer", "head"])["attention"]
        assert (
            sink["attention"]
            .between(by_role.min().values - 1e-6, by_role.max().values + 1e-6)
            .all()
        )
        assert "highest induction scores" in result.words and "to first" not in result.words
    assert "3 layers of 4 heads" in open_report(result.folder).inner_text(".subtitle")


def test_a_template_whose_prompts_differ_in_length(pretrained, own_registry):
    world = causal.Graph(long=causal.Categorical([40, 1]), end=causal.Categorical([1, 1]))
    words = {"long": ["a", "abc"], "end": ["b", "c"]}
    task = tasks.from_template("uneven", world, "{long} {end}", answer="end", words=words)
    model = pretrained("gpt2")
    lengths = [task.for_model(model).sample(32, seed).length for seed in range(12)]
    seed = next(seed for seed in range(11) if lengths[seed] > lengths[seed + 1])
    table = induction_heads.analyse(model, task=task, seed=seed).tables["ablations"]
    assert len(table) == 12 and table["effect"].notna().all()
    with pytest.raises(cfinterp.InputError, match="Use --ablation mean"):
        induction_heads.analyse(model, task=task, seed=seed, ablation="resample")


@pytest.mark.parametrize("model", ["gridworld", "gridworld-synthesis", "sde"])
def test_the_general_studies_work_on_every_task(study, model, monkeypatch):
    monkeypatch.setattr(Subject, "size", lambda _, ours, pretrained: min(ours, 128))
    assert len(study("attention_patterns", "--model", model, "--n", 10)["heads"]) >= 24
    assert (
        study("induction_heads", "--model", model, "--prompts", 16, "--n", 10)["ablations"][
            "effect"
        ].max()
        > 0
    )
    table = study(
        "latent_probes", "--model", model, "--prompts", 150, "--probe", "ridge", "--n", 10
    )["probes"]
    assert set(table["model"]) == {"trained", "untrained"} and table["score"].notna().all()


def test_stored_curves_show_the_slope_rising(study, open_report):
    result = study("emergence", "--run", "regression")
    onsets = {row["measure"]: row for row in result.figures["onsets"]}
    assert all(
        onsets[name]["halfway_by_step"]
        for name in ("index slope", "abduction score", "probe for u_z_minus_theta")
    )
    assert "The abduction head 1.0 comes before the probe. No other pair" in result.words
    assert "stored" in open_report(result.folder).inner_text("body")


def test_trajectories(study, open_report):
    result = study("sde", "--prompts", 256)
    errors = (
        result["errors"].query("n == 20 and mode == 'teacher_forced'").set_index("predictor")["mse"]
    )
    assert errors["model"] < min(errors["repeat_last"] / 5, errors["factual_increment"])
    aligned = result["roles"].set_index("kind").loc["aligned"]
    assert aligned["score"] >= 0.7 and aligned["effect"] > aligned["baseline"]
    assert result["roles"].set_index("kind").loc["decaying", "chance"] < 0.02
    costliest = result["ablations"].nlargest(1, "effect").iloc[0]
    assert f"head {costliest['layer']:.0f}.{costliest['head']:.0f} costs most" in result.words
    assert "on fresh prompts" not in result.words
    warnings = open_report(result.folder).locator(".warning").all_inner_texts()
    assert any("did not have to find the alignment" in warning for warning in warnings)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["induction_heads", "--model", "regresion"], "Did you mean 'regression'"),
        (["induction_heads", "--n", "99"], "choose n from 1 to 50"),
        (["induction_heads", "--device", "cuda:99"], "Choices: auto"),
        (["circuit", "--variable", "gamma"], "index, u_z, beta, x_cf"),
        (["sde", "--model", "repeat"], "for runs of the sde task"),
        (["latent_causal_probing", "--twin", "gridworld", "--scale", "smoke"], "is no twin"),
        (["ablations", "--seeds", "3"], "add --scale"),
        (["capabilities", "missing.csv"], "is not a file"),
    ],
)
def test_bad_input_gets_a_message_and_writes_nothing(study, tmp_path, capsys, arguments, words):
    with pytest.raises(SystemExit) as stopped:
        study(*arguments)
    assert (
        stopped.value.code == 2
        and words in capsys.readouterr().err
        and not list(tmp_path.iterdir())
    )


@pytest.mark.parametrize(
    ("rival", "lead", "words"),
    [(1.0, 5.0, "changes by +5 "), (4.5, 5.0, "on fresh prompts"), (4.5, -5.0, None)],
)
def test_a_head_that_may_lead_by_luck_is_measured_again(rival, lead, words):
    run = cfinterp.load("repeat")
    subject, batch = Subject("repeat", run.model, run.task, run), run.task.sample(32)
    ablator, fresh = (
        head_sets.Ablator(subject, batch, "zero", batch, False, 0),
        run.task.sample(32, 2),
    )
    true = hooks.ablation_sweep(run.model, fresh, heads=[(0, 0)]).iloc[0]

    def again(head):
        found = ablator.again(head, fresh)
        assert found["effect"] == pytest.approx(true["effect"], abs=1e-5)
        return pd.Series({**found, "low": lead})

    ranked = pd.DataFrame({"layer": [1, 0], "head": 0, "score": [0.9, 0.1], "effect": [rival, 5.0]})
    ranked = ranked.assign(low=ranked["effect"] - 1, high=ranked["effect"] + 1, chance=0.1)
    ranked, report = ranked.assign(kind="induction", exact=True, prompts=32), plots.Report("Heads")
    induction_heads._ablations(report, ranked, {}, set(), 32, again)
    named = [text for text in report.findings if "costliest" in text]
    assert named == [] if words is None else words in named[0]


def test_the_trajectory_study_measures_a_narrow_leader_on_fresh_prompts():
    run, report = cfinterp.load("sde"), plots.Report("Heads")
    sde._heads(report, run, 16, 0)
    chosen = report.tables["ablations"].nlargest(1, "effect").iloc[0]
    head, fresh = (int(chosen["layer"]), int(chosen["head"])), run.task.sample(16, 2)
    with hooks.ablate(run.model, [head], mode="mean", reference=run.task.sample(16, 1)):
        without = metrics.error(hooks.predict(run.model, fresh), fresh)
    rise = (without - metrics.error(hooks.predict(run.model, fresh), fresh)).mean().item()
    assert report.results["costliest_head"]["effect"] == pytest.approx(rise, rel=1e-3)
    assert chosen["effect"] != pytest.approx(rise, rel=0.05)
    assert any("on fresh prompts" in finding for finding in report.findings)
