import pandas as pd
import pytest

from cfinterp import InputError, capabilities
from cfinterp.capabilities.lineage import infer_bases

CLEAN = "model,Base,IFEval,BBH\na,Llama,10.5,20.25\nb,llama,30.0,4.5\nc,qwen,1.5,\nd,qwen,7.0,8.0\n"
SPELLINGS = {
    "clean": CLEAN,
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "percent signs": CLEAN.replace(".5", ".5%").replace(".0", ".0 %"),
    "title and empty rows": "Scores, March\n,,,\n".replace(", ", " ")
    + CLEAN.replace("\n", "\n,,,\n\n"),
    "upper case": CLEAN.upper(),
    "tabs, a byte-order mark and CRLF": "\ufeff" + CLEAN.replace(",", "\t").replace("\n", "\r\n"),
    "no-break spaces": CLEAN.replace("Llama", "Llama\u00a03").replace("llama", "llama 3"),
    "missing as text": CLEAN.replace("1.5,", "1.5,N/A"),
}


@pytest.mark.parametrize("spelling", [*SPELLINGS, "parquet"])
def test_spellings_read_like_the_clean_file(tmp_path, spelling):
    (file := tmp_path / "t.csv").write_bytes(SPELLINGS.get(spelling, CLEAN).encode())
    if spelling == "parquet":
        pd.read_csv(file).to_parquet(file := tmp_path / "t.parquet")
    table = capabilities.read_table(file)
    assert (table.rows, table.incomplete, table.benchmarks) == (4, 1, ["IFEval", "BBH"])
    assert table.scores[table.benchmarks].to_numpy().tolist() == [[10.5, 20.25], [30, 4.5], [7, 8]]
    llama = table.base("LLAMA 3" if "spaces" in spelling else "LLAMA")
    assert (table.scores["base"] == llama).tolist() == [True, True, False]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("30.0", "thirty"), "line 3: 'thirty' is not a number"),
        (CLEAN.replace("30.0", "30,0"), "line 3: 5 cells under 4 headings"),
        (CLEAN.replace("BBH", "IFEval"), "two columns called IFEval"),
        (CLEAN.replace("model,Base", "x,y"), "--group"),
        (CLEAN.replace("10.5", "10%").replace("30.0", "0.3"), "percentages and fractions"),
    ],
)
def test_bad_tables(tmp_path, text, message):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        capabilities.read_table(tmp_path / "t.csv")


def test_bases_from_names_and_lineage():
    rows = [
        ("meta/Meta-Llama-3.1-8B", "", 8.0, "llama-3.1-8b"),
        ("lab/helper", "meta/Meta-Llama-3.1-8B", 8.0, "llama-3.1-8b"),
        ("lab/helper-llama3-8b-v2", "lab/helper (Merge)", 8.0, "llama-3.1-8b"),
        ("lab/Qwen2.5-Coder-7B", "lab/Qwen2.5-Coder-7B", 7.6, "qwen2.5-coder-7b"),
        ("lab/Llama-3-1-8B", "", 8.0, "llama-3.1-8b"),
        ("lab/mistral-7b-v0.2", "", float("nan"), "mistral-7b"),
        ("lab/doubled-llama-3-8b", "", 14.0, None),
        ("lab/llama-7b", "", 7.0, None),
        ("lab/dolphin-7b", "", 7.0, None),
    ]
    names, parents, sizes, expected = zip(*rows, strict=True)
    assert infer_bases(names, parents, sizes) == list(expected)


def test_similar_names_and_metadata(tmp_path):
    (tmp_path / "t.csv").write_text("base,Year,HumanEval,HumanEval+\na,2024,1,2\n")
    assert capabilities.read_table(tmp_path / "t.csv").benchmarks == ["HumanEval", "HumanEval+"]
    assert capabilities.read_table(tmp_path / "t.csv", None, ["humaneval+"]).benchmarks == [
        "HumanEval+"
    ]


def test_metadata_is_no_benchmark_and_drops_no_model():
    scores = [
        "MMLU",
        "bbh_date_understanding",
        "mmlu_pro_avg",
        "Paraphrase",
        "bbh_normalized_score",
    ]
    others = [
        "FLOPs (1E21)",
        "TrainingFLOPs",
        "n_params",
        "CO₂ (kg)",
        "model_average_score",
        "bbh_value",
    ]
    table = pd.DataFrame(
        {"base": ["a", "b"]}
        | {name: [20.5, 30.0] for name in scores}
        | {name: [8.0, None] for name in others}
        | {"Width": [4096, 512]}
    )
    with pytest.warns(UserWarning, match="Width is beyond 100"):
        found = capabilities.read_table(table)
    assert (found.benchmarks, found.incomplete) == (scores, 0)
    assert set(found.skipped) == {*others, "Width"}
    assert capabilities.read_table(table, benchmarks=["width"]).benchmarks == ["Width"]


def test_published_tables_give_their_benchmarks_alone(test_data):
    scaling = test_data / "obs_scaling/base_llm_benchmark_eval.csv"
    assert (
        capabilities.read_table(scaling, "Model Family").benchmarks
        == list(pd.read_csv(scaling))[5:]
    )
    names = capabilities.read_table(test_data / "leaderboard/huggingface_v2.csv").benchmarks
    assert [name.endswith("_normalized_score") for name in names] == [True] * 6


@pytest.mark.parametrize("title", ["Leaderboard,exported today,,,,", "2024,,,,,"])
def test_a_title_above_a_sparse_table(tmp_path, title):
    rows = [title, "base,a,b,c,d,e", "x,1,2,3,4,5", *["y,1,2,3,,"] * 4]
    (file := tmp_path / "t.csv").write_text("\n".join(rows))
    table = capabilities.read_table(file)
    assert (table.benchmarks, table.rows, table.incomplete) == (list("abcde"), 5, 4)


def test_benchmarks_whose_names_hold_a_word_of_metadata():
    scores, others = ["SEED-Bench", "Multi-step Arithmetic"], ["random_seed", "Training steps"]
    table = pd.DataFrame({"base": ["a", "b"]} | {name: [20.5, 30.0] for name in scores + others})
    found = capabilities.read_table(table)
    assert (found.benchmarks, list(found.skipped)) == (scores, others)
