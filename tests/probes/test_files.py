import json

import numpy as np
import pytest
import safetensors.numpy

from cfinterp import InputError
from cfinterp.probes import data_files
from cfinterp.probes.config import read_plan
from cfinterp.probes.data_files import read_labels, read_representation

X = np.array([[0.5, -1.25, 3.0], [1.5, 2.0, -0.125], [4.0, 0.0, 1e-3]], np.float32)
CLEAN = "0.5\t-1.25\t3\t7\n1.5\t2\t-0.125\t2\n4\t0\t1e-3\t7\n"
SPELLINGS = {
    "clean": CLEAN,
    "byte-order mark, CRLF and blank lines": "\ufeff\r\n" + CLEAN.replace("\n", "\r\n\r\n"),
    "header": "a\tb\tc\tlabel\n" + CLEAN,
    "numbered header": "0\t1\t2\t3\n" + CLEAN,
    "title and header": "My vectors\n\na,b,c,y\n" + CLEAN.replace("\t", ","),
    "semicolons and decimal commas": CLEAN.replace("\t", ";").replace(".", ","),
    "spaces": CLEAN.replace("\t", "  "),
    "text labels": CLEAN.replace("\t7", "\tproper noun").replace("\t2\n", "\tadverb\n"),
    "a quotation mark as a label": CLEAN.replace("\t7", '\t"').replace("\t2\n", "\tNN\n"),
    "header from one": "1\t2\t3\tlabel\n" + CLEAN,
    "float labels": CLEAN.replace("\n", ".0\n"),
    "pandas index": ",0,1,2,label\n0,0.5,-1.25,3,7\n1,1.5,2,-0.125,2\n2,4,0,1e-3,7\n",
    "label first": "label,a,b,c\n7,0.5,-1.25,3\n2,1.5,2,-0.125\n7,4,0,1e-3\n",
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings_read_like_the_clean_file(tmp_path, spelling):
    (file := tmp_path / "x.tsv").write_bytes(SPELLINGS[spelling].encode())
    features, labels = read_representation(file)
    assert np.array_equal(features, X) and labels.tolist() == [0, 1, 0]


def test_arrays_and_label_files(tmp_path):
    np.save(tmp_path / "joined.npy", np.column_stack([X, [7, 2, 7]]))
    np.save(tmp_path / "bare.npy", X)
    safetensors.numpy.save_file(
        {"vectors": X, "labels": np.array([7, 2, 7])}, tmp_path / "x.safetensors"
    )
    (tmp_path / "labels.txt").write_text("tag\nproper noun\nverb\nproper noun\n")
    (tmp_path / "x.tsv").write_text(SPELLINGS["header"])
    for names in (
        ["x.tsv", "labels.txt"],
        ["joined.npy"],
        ["x.safetensors"],
        ["bare.npy", "labels.txt"],
    ):
        features, labels = read_representation(*(tmp_path / name for name in names))
        assert np.array_equal(features, X) and labels.tolist() == [0, 1, 0]
    with pytest.raises(InputError, match=r"labels\.txt has 4 labels and x has 9 rows"):
        read_labels(tmp_path / "labels.txt", 9, "x")
    np.save(tmp_path / "pickled.npy", np.array([{}], dtype=object))
    with pytest.raises(InputError, match="not a plain array"):
        read_representation(tmp_path / "pickled.npy")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("-0.125", "nan"), "line 2.*missing"),
        (CLEAN.replace("-0.125", "1e99"), "line 2.*out of range"),
        (CLEAN.replace("-0.125", "abc"), "line 2.*'abc' is not a number"),
        (CLEAN.replace("-0.125\t", ""), "line 2: 3 columns"),
        (CLEAN.replace("-0.125", "1,250"), "one decimal mark"),
        (CLEAN.replace("\t2\n", "\t0.3\n"), "line 2: the label"),
        (CLEAN.replace("\t2\n", "\t7\n"), "fewer than two classes"),
        ("\n\n", "no rows"),
        (CLEAN.replace("\t2\n", "\tNA\n"), "line 2: the label"),
        ("target\tb\tc\tlabel\n" + CLEAN, "several columns"),
        ("1,234\t5\t0\n987\t6\t1\n", "decimals or thousands"),
        ("".join(f"{i}\t0.5\t{i // 5}\n" for i in range(10)), "counts the rows"),
        (CLEAN * 100, "the limit is"),
    ],
)
def test_bad_files(tmp_path, monkeypatch, text, message):
    monkeypatch.setattr(data_files, "MAX_TEXT_BYTES", 1000)
    (tmp_path / "x.tsv").write_text(text)
    with pytest.raises(InputError, match=rf"x\.tsv.*{message}"):
        read_representation(tmp_path / "x.tsv")


@pytest.fixture
def config(tmp_path):
    (tmp_path / "x.tsv").write_text(CLEAN)
    task = {
        "task_name": "t",
        "representations": [{"representation_name": "r", "file_location": "x.tsv"}],
    }
    (tmp_path / "config.json").write_text(json.dumps({"tasks": [task]}))
    return tmp_path / "config.json"


def test_the_default_grid_is_probe_ablys(config):
    settings = read_plan(config).settings
    linear, mlps = settings[:50], settings[50:]
    assert [linear[i].penalty for i in (0, 1, 49)] == [0, 2**-10, 8]
    assert (len(mlps), mlps[0].hidden, mlps[-1].hidden) == (50, (4,), (31,))
    assert {(p.batch_size, p.epochs, p.lr) for p in settings} == {(32, 25, 0.001)}
    assert settings == read_plan(config).settings != read_plan(config, seed=1).settings


def test_parameter_files_are_used_and_import_nothing(config, tmp_path):
    params = [
        {"name": "hidden_size", "type": "categorical", "options": [9]},
        {"name": "n_layers", "type": "int_range", "options": [3, 4]},
    ]
    (file := tmp_path / "mlp.json").write_text(
        json.dumps({"probe_ably.models.mlp.MLPModel": {"params": params}})
    )
    assert read_plan(config, [file]).settings[-1].hidden == (9, 9)
    params[0] |= {"type": "function", "function_location": "os.system", "options": [1, 2]}
    file.write_text(json.dumps({"model_class": "mlp", "params": params}))
    with pytest.raises(
        InputError, match=r"mlp\.json, params\[0\]\.function_location.*No code is imported"
    ):
        read_plan(config, [file])


def test_a_column_called_y_beside_a_label_file(tmp_path):
    (labels := tmp_path / "labels.txt").write_text("7\n2\n7\n")
    (file := tmp_path / "x.csv").write_text("x,y,z\n0.5,-1.25,3\n1.5,2,-0.125\n4,0,1e-3\n")
    assert np.array_equal(read_representation(file, labels)[0], X)
    file.write_text(SPELLINGS["title and header"])
    with pytest.warns(UserWarning, match="'y' is taken for labels"):
        assert np.array_equal(read_representation(file, labels)[0], X)
