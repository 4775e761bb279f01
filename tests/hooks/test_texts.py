import json
import shutil

import pandas as pd
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from cfinterp import InputError, hooks, metrics, tasks
from cfinterp.hooks.texts.files import read_columns
from cfinterp.models import load_pretrained

CLEAN, CORRUPT = ["a b c, b d", "ef g b"], ["a x c, b d", "ef y b"]
ANSWERS, WRONG = [" k", " l"], [" m", " n"]


@pytest.fixture(scope="module")
def lens(pretrained):
    return pretrained("gpt2")


def test_each_prompt_is_read_at_its_own_end_by_every_tool(lens):
    pairs = hooks.text_pairs(lens, CLEAN, CORRUPT, ANSWERS, WRONG)
    ids = lens.tokenizer.convert_tokens_to_ids
    expected = [
        (logits := lens(text)[0, -1])[ids(right[1])] - logits[ids(wrong[1])]
        for text, right, wrong in zip(CLEAN, ANSWERS, WRONG, strict=True)
    ]
    found = metrics.logit_diff(hooks.predict(lens, pairs), pairs.base)
    torch.testing.assert_close(found, torch.stack(expected))
    for tool in (hooks.patch, hooks.path_patch, hooks.ablation_sweep, hooks.attribute):
        assert set(tool(lens, pairs)["metric"]) == {"logit_diff"}
    assert hooks.resample_heads(lens, pairs, [[(0, 0)]])["metric"][0] == "logit_diff"
    assert len(hooks.interchange(lens, pairs, positions=["last"])) == 3
    assert len(hooks.head_roles(lens, pairs)) == 12 and pairs.base.labels[1][:2] == ["<s>", "e"]
    bare = hooks.text_pairs(lens, CLEAN, CORRUPT)
    assert set(hooks.attribute(lens, bare, metrics.kl)["metric"]) == {"kl"}


def test_positions_by_word_and_by_index(lens):
    places = {"b": "b", "first": ("b", 0), "own": ["c", "ef"], "end": -2, "each": [1, ("g", 0)]}
    pairs = hooks.text_pairs(lens, CLEAN, CORRUPT, positions=places)
    assert {name: at.tolist() for name, at in pairs.base.positions.items()} == {
        "last": [6, 4], "b": [5, 4], "first": [2, 4], "own": [3, 2], "end": [5, 3], "each": [1, 3]
    }  # fmt: skip


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"corrupt": CORRUPT[:1]}, "there are 2 and 1"),
        ({"corrupt": CLEAN}, "same as its clean"),
        ({"clean": ["a b c, b d", None]}, "Pair 1 needs two texts"),
        ({"answers": [" k", " lo"]}, r"Pair 1: the answer ' lo' .* \['l', '##o'\]"),
        ({"answers": [" k", " 7"]}, "one known token"),
        ({"answers": [5, 999]}, "token id below"),
        ({"answers": [" k"]}, "each of the 2 pairs"),
        ({"wrong": [" m", " l"]}, "Pair 1: the right and wrong"),
        ({"answers": None}, "need right ones"),
        ({"positions": {"p": "f"}}, "Pair 0: .* occurs 0 times"),
        ({"positions": {"p": 5}}, "Pair 1 has no position 5"),
    ],
)
def test_a_bad_row_is_named(lens, change, words):
    given = {"clean": CLEAN, "corrupt": CORRUPT, "answers": ANSWERS, "wrong": WRONG}
    with pytest.raises(InputError, match=words):
        hooks.text_pairs(lens, **given | change)


def test_an_answer_that_merges_with_the_text_does_not_become_another_word(
    hugging_face_folder, tmp_path
):
    folder = shutil.copytree(hugging_face_folder("gpt2"), tmp_path / "model")
    vocabulary = {w: i for i, w in enumerate(["<s>", "</s>", "▁", "a", "b", "▁a", "▁b", "▁ab"])}
    pieces = Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("▁", "b"), ("▁a", "b")]))
    pieces.pre_tokenizer, pieces.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    PreTrainedTokenizerFast(
        tokenizer_object=pieces, bos_token="<s>", eos_token="</s>", pad_token="</s>"
    ).save_pretrained(folder)
    lens = load_pretrained(str(folder), "cpu")
    assert hooks.text_pairs(lens, "b a", "a a", " b").base.targets.tolist() == [6]
    with pytest.raises(InputError, match="merges with the text's last token"):
        hooks.text_pairs(lens, "b a", "a a", "b")  # alone, "b" is read as " b"


TABLE = pd.DataFrame({"clean": CLEAN, "corrupt": CORRUPT, "answer": ANSWERS, "wrong": WRONG})


@pytest.mark.parametrize(
    "text",
    [
        TABLE.to_csv(),
        "\ufeff" + TABLE.to_csv(index=False, sep=";", lineterminator="\r\n"),
        "My prompts\n\n" + TABLE.iloc[:, ::-1].to_csv(index=False, sep="\t") + "\t\t\t\n",
        TABLE.rename(columns={"corrupt": "Corrupted "}).assign(note="x;y|z").to_csv(quoting=1),
    ],
)
def test_a_table_as_people_save_it(lens, tmp_path, text):
    (tmp_path / "pairs.csv").write_bytes(text.encode())
    found = hooks.read_pairs(lens, tmp_path / "pairs.csv")
    expected = hooks.text_pairs(lens, CLEAN, CORRUPT, ANSWERS, WRONG)
    for name in ("inputs", "targets", "wrong_targets"):
        assert getattr(found.base, name).equal(getattr(expected.base, name))
    assert found.source.inputs.equal(expected.source.inputs)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a,b\nc,d\n", "needs a header"),
        ("clean,corrupt\n", "no pairs"),
        ("clean,corrupt,corrupted\na,b,c\n", "twice"),
        ("clean,corrupt\na, b,c, d\n", "line 2 has 4 cells"),
        ("clean,corrupt,answer\na,b\n", "line 2 has no answer"),
        ("clean,corrupt\na,b\ncorrupt,clean\nc,d\n", "line 3 is a second header"),
        ("clean, corrupt, answer\na, b, c\n", "spaces after its separators"),
    ],
)
def test_a_bad_table_is_refused(lens, tmp_path, text, words):
    (tmp_path / "pairs.csv").write_text(text)
    with pytest.raises(InputError, match=words):
        hooks.read_pairs(lens, tmp_path / "pairs.csv")


def test_a_leading_space_is_kept_and_a_missing_one_is_pointed_out(gpt2, tmp_path):
    table = tasks.indirect_objects(96)
    table.to_csv(tmp_path / "pairs.csv")
    pairs = hooks.read_pairs(gpt2, tmp_path / "pairs.csv")
    assert [gpt2.tokenizer.decode(i) for i in pairs.base.targets] == table["answer"].tolist()
    assert len(pairs.base.read_at.unique()) > 2 and table["answer"].nunique() > 20
    few = pairs.base[:6]
    assert (metrics.logit_diff(hooks.predict(gpt2, few), few) > 0).all()
    with pytest.warns(UserWarning, match="write ' Tom'"):
        hooks.text_pairs(gpt2, "Ann went to", "Sam went to", "Tom")
    with pytest.warns(UserWarning, match="write ' 5'"):  # a spreadsheet drops a number's space
        hooks.text_pairs(gpt2, "2 + 3 is", "2 + 4 is", "5")
    for answer in ("Tom", " Tom"):
        with pytest.warns(UserWarning, match="ends in a space.*' Tom'"):
            hooks.text_pairs(gpt2, "Ann went to ", "Sam went to ", answer)
    (tmp_path / "lines.csv").write_text('clean,corrupt\n" Ann:\n ","Sam:\n"\n')
    with pytest.warns(UserWarning, match="space"):
        kept = hooks.read_pairs(gpt2, tmp_path / "lines.csv").base.labels[0][1:]
    assert kept == [" Ann", ":", "\n", " "]
    year = hooks.text_pairs(gpt2, "From 1352 to 13", "From 1301 to 13", "60")
    assert gpt2.tokenizer.decode(year.base.targets) == "60"


@pytest.mark.parametrize(
    "pairs",
    [
        {"clean": CLEAN, "corrupt": CORRUPT},
        {"pairs": TABLE[["clean", "corrupt"]].to_dict("records")},
    ],
)
def test_an_answer_beside_the_pairs_holds_for_each(tmp_path, pairs):
    (tmp_path / "pairs.json").write_text(json.dumps(pairs | {"answer": " k", "name": "mine"}))
    found = read_columns(tmp_path / "pairs.json")[1]
    assert found == {"clean": CLEAN, "corrupt": CORRUPT, "answer": [" k", " k"]}


def test_joined_files_with_byte_order_marks_have_no_row_of_headers(tmp_path):
    (tmp_path / "pairs.csv").write_text(2 * ("\ufeff" + TABLE.to_csv(index=False)), "utf-8")
    assert read_columns(tmp_path / "pairs.csv")[1]["clean"] == 2 * CLEAN


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('clean\tcorrupt\n"Go, Ann."\tHe said "go" to\n', "are dropped"),
        ('id,clean,corrupt\n1, "a b", "a c"\n', "follows a space"),
        ("clean,corrupt,correctanswer\na b,a c, d\n", "ignoring 'correctanswer'"),
    ],
)
def test_a_table_that_can_be_read_in_two_ways_is_pointed_out(tmp_path, text, words):
    (tmp_path / "pairs.txt").write_text(text)
    with pytest.warns(UserWarning, match=words):
        read_columns(tmp_path / "pairs.txt")


@pytest.mark.parametrize(
    ("text", "word", "before"),
    [
        ("We can but they can't", "can", "We can"),
        ("Add 5 to 3.5", "5", "Add 5"),
        ("Then Marie met Anne-Marie", "Marie", "Then Marie"),
        ("Then Ann lost Ann's", "Ann", "Then Ann lost Ann"),
        ("We met Anne-Marie", "Marie", "We met Anne-Marie"),
    ],
)
def test_a_whole_word_is_preferred_to_a_part_of_a_compound(gpt2, text, word, before):
    pairs = hooks.text_pairs(gpt2, f"{text} now", f"{text} here", positions={"word": word})
    tokens = pairs.base.inputs[0, 1 : pairs.base.positions["word"][0] + 1]
    assert gpt2.tokenizer.decode(tokens) == before
