import pytest

import cfinterp

TINY = {"steps": 4, "checkpoints": 2, "n_layers": 2, "d_model": 16, "n_max": 4, "progress": False}


def test_the_default_report_finds_an_abduction_head(study, open_report):
    result = study("induction_heads", "--prompts", 64)
    assert "The model abducts:" in result.words and "so the model uses it" in result.words
    assert result["head_scores"].query("kind == 'abduction'")["score"].max() >= 0.8
    assert {"layer", "head", "effect", "low", "high"} <= set(result["ablations"])
    figure = open_report(result.folder).locator(".plotly-graph-div").last
    before = figure.locator(".hm image").get_attribute("href")
    header = figure.locator(".updatemenu-header", has_text="head")
    other = "head 1" if "0" in header.text_content() else "head 0"
    header.click()
    figure.locator(".updatemenu-dropdown-button", has_text=other).click()
    figure.page.wait_for_timeout(500)
    assert figure.locator(".hm image").get_attribute("href") != before


def test_an_untrained_model_is_not_said_to_abduct(study, tmp_path):
    run = cfinterp.train("regression-quick", tmp_path / "run", **TINY)
    assert (
        "no evidence that the model abducts" in study("induction_heads", "--model", run.path).words
    )
    assert "not the task" in study("circuit", "--model", run.path, "--prompts", 32).words
    assert "no clear rise" in study("emergence", "--run", run.path).words


def test_repeat_has_the_textbook_circuit(study, open_report):
    assert "so they feed it" in study("induction_heads", "--model", "repeat", "--prompts", 64).words
    result = study("circuit", "--model", "repeat", "--prompts", 64)
    assert set(result["circuit"]["role"]) == {"previous_token", "induction"}
    assert "(previous_token) feeds the keys of head 1." in result.words
    assert "induction" in open_report(result.folder).locator("#figure-1").text_content()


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
    assert "3 layers of 4 heads" in open_report(result.folder).inner_text(".subtitle")


@pytest.mark.parametrize("model", ["gridworld", "gridworld-synthesis", "sde"])
def test_the_general_studies_work_on_every_task(study, model):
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
    assert "stored" in open_report(result.folder).inner_text(".findings")


def test_trajectories(study, open_report):
    result = study("sde", "--prompts", 256)
    errors = (
        result["errors"].query("n == 20 and mode == 'teacher_forced'").set_index("predictor")["mse"]
    )
    assert errors["model"] < min(errors["repeat_last"] / 5, errors["factual_increment"])
    aligned = result["roles"].set_index("kind").loc["aligned"]
    assert aligned["score"] >= 0.7 and aligned["effect"] > aligned["baseline"]
    assert "did not have to find the alignment" in open_report(result.folder).inner_text(".warning")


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
