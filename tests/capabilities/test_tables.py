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
    assert (table.scores["base"] == table.base("LLAMA")).tolist() == [True, True, False]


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
