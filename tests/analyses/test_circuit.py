import pandas as pd
import pytest

from analyses import circuit
from cfinterp import hooks, metrics, models, plots

ROWS = pd.DataFrame(
    [(f"a {c} d" + " e" * (i % 3), f"a {w} d" + " e" * (i % 3), f" {c}", f" {w}")
     for i, (c, w) in enumerate(zip("fghijklmno", "pqrstuvwxy", strict=True))],
    columns=["clean", "corrupted", "answer", "wrong"],
)  # fmt: skip


@pytest.mark.parametrize(
    ("columns", "metric"), [(4, "logit_diff"), (3, "cross_entropy"), (2, "kl")]
)
def test_the_users_prompts(study, hugging_face_folder, tmp_path, columns, metric):
    mirrored = ROWS.iloc[:, [1, 0, 3, 2]].set_axis(ROWS.columns, axis=1)
    pd.concat([ROWS, mirrored, ROWS[:3]]).iloc[:, :columns].to_csv(
        tmp_path / "p.csv", sep=";", index=False
    )
    model = hugging_face_folder("llama" if columns == 4 else "gpt2")
    result = study("circuit", "--model", model, "--pairs", tmp_path / "p.csv")
    search, test = ({row % 10 for row in rows} for rows in result.figures["rows"].values())
    assert len(search) == len(test) == 5 and not search & test
    assert list(result["edge_scores"]) == ["source", "target", "input", "score", "low", "high"]
    assert result.figures["edge_circuit"]["metric"] == metric and "circuit" not in result.figures
    edges = result["edge_circuit"]
    assert set(edges["source"]) ^ set(edges["target"]) == {"embed", "output"}


def test_answers_that_the_model_does_not_give_are_pointed_out(pretrained, tmp_path):
    lens, said = pretrained("gpt2"), {}
    rows = ROWS[:4].assign(answer=" k", wrong=" l")
    for table in (rows, rows.assign(answer=" l", wrong=" k")):
        table.to_csv(tmp_path / "p.csv")
        report = circuit.analyse(lens, pairs=tmp_path / "p.csv", keep=0.1)
        found = report.results["edge_circuit"]
        said[found["full"].value < found["empty"].value] = repr(report)
    assert "explains a mistake" in said[True] and "explains a mistake" not in said[False]


def test_a_model_without_edges_still_gets_its_heads(study, hugging_face_folder, tmp_path, capsys):
    import torch
    import transformers

    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 61}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        config = transformers.Olmo2Config(**shape, num_attention_heads=2, eos_token_id=1)
        transformers.Olmo2ForCausalLM(config).save_pretrained(tmp_path / "m")
    transformers.AutoTokenizer.from_pretrained(hugging_face_folder("llama")).save_pretrained(
        tmp_path / "m"
    )
    ROWS.iloc[:, :2].to_csv(tmp_path / "p.csv")
    arguments = ("circuit", "--model", tmp_path / "m", "--pairs", tmp_path / "p.csv")
    with pytest.raises(SystemExit):
        study(*arguments)
    assert "add --head-search on" in capsys.readouterr().err
    result = study(*arguments, "--head-search", "on")
    assert "There is no edge circuit" in result.words and len(result["sets"]) == 10
    lens = models.load_pretrained(str(tmp_path / "m"))
    pairs = hooks.text_pairs(lens, *ROWS.iloc[result.figures["rows"]["test"], :2].T.to_numpy())
    for row in result["sets"][:1].itertuples():
        heads = [(0, head) for head in (0, 1) if f"0.{head}" in str(row.heads)]
        expected = hooks.resample_heads(lens, pairs, [heads], metrics.kl)["lost"][0]
        assert row.lost == pytest.approx(expected, abs=1e-4)


def test_the_whole_circuit_of_regression_has_its_first_mlp_and_head(study, open_report):
    result = study("circuit", "--prompts", 64, "--n", 8, "--head-search", "off")
    found = result.figures["edge_circuit"]
    assert {"m0", "a0.0", "a1.0"} <= set(found["nodes"]) and found["metric"] == "mse"
    assert found["faithfulness"]["value"] > 0.8 > found["random"]["value"]
    assert (
        found["edges"] < found["of"] / 2 and "of the effect of changing index alone" in result.words
    )
    assert "times the model's" in result.words
    assert "abduction" in open_report(result.folder).locator("#figure-1").text_content()


def test_no_node_of_the_graph_floats_or_overlaps():
    edges = pd.DataFrame(
        [("a1.0", "m1", "", 9.0), ("a1.1", "m1", "", -8.0), ("embed", "a0.3", "v", 0.1), ("a0.3", "a1.0", "k", 0.3),
         ("m0", "a1.0", "q", 0.2), ("embed", "a1.1", "q", 0.1), ("m1", "output", "", 0.1), ("embed", "m0", "", 0.1)],
        columns=["source", "target", "input", "score"],
    )  # fmt: skip
    figure = plots.circuit_graph(edges, {"a1.0": "<b>long role name"}, strongest=2)
    boxes = dict(
        zip(
            (a.text.split("</b>")[0][3:] for a in figure.layout.annotations if "<b>" in a.text),
            figure.layout.shapes,
            strict=True,
        )
    )
    assert list(boxes) == ["embed", "a0.3", *list(boxes)[2:4], "m1", "output"]
    assert boxes["a1.0"].x1 < boxes["a1.1"].x0 or boxes["a1.1"].x1 < boxes["a1.0"].x0
    assert sum("→" in (trace.text or "") for trace in figure.data) == 6
    assert any("&lt;b&gt;long" in label.text for label in figure.layout.annotations)
