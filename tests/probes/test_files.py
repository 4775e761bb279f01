import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import safetensors.torch
import torch

from cfinterp import InputError, probes
from cfinterp.probes.probe_ably import data_files
from cfinterp.probes.probe_ably.config import read_plan
from cfinterp.probes.probe_ably.data_files import read_labels, read_representation
from cfinterp.probes.probe_ably.running import run_plan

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
    "Penn Treebank tags": CLEAN.replace("\t7", "\t''").replace("\t2\n", "\t$\n").replace("\t", ","),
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
    with pytest.raises(InputError, match=r"labels\.txt has 3 labels and x has 9 rows"):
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
    assert read_plan(config, [file]).settings[-1].hidden == (9, 4, 2)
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


@pytest.mark.parametrize("encoding", ["utf-16", "utf-8-sig", "cp1252"])
def test_encodings_are_read_or_refused(tmp_path, encoding):
    (file := tmp_path / "x.tsv").write_bytes(CLEAN.replace("7\n", "é\r").encode(encoding))
    if encoding == "cp1252":
        with pytest.raises(InputError, match="Save it as UTF-8"):
            read_representation(file)
    else:
        assert np.array_equal(read_representation(file)[0], X)


@pytest.mark.parametrize(
    ("labels", "classes", "warning"),
    [
        (["7", "7.0", "7.000000000000000000e+00", "1.2e+01", "12"], [0, 0, 0, 1, 1], None),
        (["True", "TRUE", "false"], [0, 0, 1], None),
        (["caf\u00e9 noir", "cafe\u0301\u00a0noir", "tea"], [0, 0, 1], None),
        (["9007199254740992", "9007199254740993"], [0, 1], None),
        (["1e3", "1000", "5%", "5"], [0, 1, 2, 3], None),
        (["infinity", "inf", "3.14", "none", ",", "-"], [0, 1, 2, 3, 4, 5], None),
        (["1", "2", "3", "4", "+", "-"], [0, 1, 2, 3, 4, 5], None),
        (["4", "-100", "9"], [0, -100, 1], None),
        (["007", "7"], [0, 1], "'007' and '7'"),
        (["Noun", "noun", "verb"], [0, 1, 2], "'Noun' and 'noun'"),
        (["eng", "nan"], [0, 1], "If that marks a missing label"),
    ],
)
def test_labels_are_read_as_meant(tmp_path, recwarn, labels, classes, warning):
    (file := tmp_path / "labels.txt").write_text("\n".join(labels), "utf-8")
    assert read_labels(file, len(labels), file).tolist() == classes
    assert [warning in str(each.message) for each in recwarn] == [True] * bool(warning)


def test_a_header_cannot_stand_in_for_a_missing_label(tmp_path):
    (file := tmp_path / "labels.txt").write_text("label\na\nb\n")
    with pytest.raises(InputError, match="has 2 labels"):
        read_labels(file, 3, file)
    pd.Series(["a", "b", "a"]).to_csv(file, index=False)
    assert read_labels(file, 3, file).tolist() == [0, 1, 0]


@pytest.mark.parametrize("index", [False, True])
@pytest.mark.parametrize("dim", [1, 2, 3])
def test_pandas_numbered_header_is_no_row(tmp_path, dim, index):
    file, labels, x = tmp_path / "x.csv", pd.Series([7, 2, 7]), pd.DataFrame(X[:, :dim])
    for table in (pd.concat([x, labels], axis=1, ignore_index=k) for k in (False, True)):
        table.to_csv(file, index=index)
        assert np.array_equal(read_representation(file)[0], x)
    labels.to_csv(apart := tmp_path / "labels.txt", index=False, header=False)
    x.to_csv(file, index=index)
    assert np.array_equal(read_representation(file, apart)[0], x)


def test_a_first_row_that_may_be_a_header_is_named(tmp_path):
    (file := tmp_path / "x.csv").write_text("0,1,2\n5,3,1\n2,2,2\n")
    with pytest.warns(UserWarning, match="0 1 2, is read as data"):
        assert len(read_representation(file)[0]) == 3


@pytest.mark.parametrize(("layers", "hidden"), [(0, ()), (1, (9,)), (2, (9, 4))])
def test_n_layers_counts_hidden_layers(config, layers, hidden):
    values = {"hidden_size": 9, "n_layers": layers, "dropout": 0.25}
    params = [{"name": k, "type": "categorical", "options": [v]} for k, v in values.items()]
    (file := config.with_name("p.json")).write_text(json.dumps({"mlp": {"params": params}}))
    with pytest.warns(UserWarning, match="no params vary"):
        probe = read_plan(config, [file]).settings[-1]
    assert (probe.hidden, probe.dropout, probe.input_dropout) == (hidden, 0.25, 0.25)


@pytest.mark.parametrize(("epochs", "undertrained"), [(2, True), (60, False)])
def test_undertrained_probes_are_named(config, epochs, undertrained):
    x = np.random.default_rng(0).normal(size=(500, 4))
    np.savetxt(config.with_name("x.tsv"), np.column_stack([x, x.argmax(1)]), delimiter="\t")
    plan = replace(read_plan(config), settings=[probes.MLP((16,), epochs=epochs, batch_size=32)])
    _, notes = run_plan(plan, 0, "cpu", print)
    assert ["mlp probes are undertrained" in note for note in notes] == [True] * undertrained


def test_a_label_file_with_a_separator_after_each_label(tmp_path):
    (file := tmp_path / "labels.csv").write_text("label,\nnoun,\nverb,\nnoun,\n")
    assert read_labels(file, 3, file).tolist() == [0, 1, 0]


def test_a_config_runs_from_python(config):
    x = np.random.default_rng(0).normal(size=(60, 2))
    np.savetxt(config.with_name("x.tsv"), np.column_stack([x, x[:, 0] > 0]), delimiter="\t")
    model = {"probing_model_name": "mlp", "batch_size": 32, "epochs": 2, "number_of_models": 2}
    setup = {"intra_metric": "accuracy", "inter_metric": "selectivity", "probing_models": [model]}
    config.write_text(json.dumps(json.loads(config.read_text()) | {"probing_setup": setup}))
    with pytest.warns(UserWarning, match="t, r: Only 12 groups"):
        table = probes.fit_config(str(config))
    assert table["metric"].tolist() == ["accuracy", "selectivity"] * 2 + ["hypervolume"]
    assert {*table["model"], *table["target"], *table["dim"]} == {"r", "t", 2}


@pytest.mark.parametrize("text", ["tag\nnoun\nverb\n", "pos\n3\n5\n"])
def test_no_header_shifts_the_labels(tmp_path, text):
    (file := tmp_path / "labels.txt").write_text(text)
    assert read_labels(file, 2, file).tolist() == [0, 1]
    with pytest.raises(InputError, match="has 2 labels"):
        read_labels(file, 3, file)


def test_labels_left_among_the_features_are_named(tmp_path):
    (labels := tmp_path / "labels.txt").write_text("7\n2\n7\n")
    (file := tmp_path / "x.tsv").write_text(CLEAN)
    with pytest.warns(UserWarning, match="only the last column holds whole numbers"):
        read_representation(file, labels)


def test_double_precision_survives_a_safetensors_file(tmp_path):
    x = torch.tensor([[0.5], [1.5], [2.5]], dtype=torch.float64) + 1e9
    tensors = {"x": x, "labels": torch.tensor([7, 2, 7], dtype=torch.bfloat16)}
    safetensors.torch.save_file(tensors, file := tmp_path / "x.safetensors")
    features, labels = read_representation(file)
    assert np.array_equal(features, x.numpy()) and labels.tolist() == [0, 1, 0]
