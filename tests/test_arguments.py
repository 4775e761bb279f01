"""NumPy and pandas values mean what the plain values mean, in every public function."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import pytest
import torch
from jaxtyping import Int

import cfinterp
from cfinterp import InputError, arguments, hooks, stats
from cfinterp.hooks.core.sites import index_pairs


def forms(values):
    """The same values, in each container that a user may hold them in."""
    array = np.array(values)
    frozen = array.copy()
    frozen.flags.writeable = False
    yield from (array, frozen, array[::-1].copy()[::-1], list(array), array.astype(object))
    if array.ndim == 1:
        backwards = pd.Series(values, index=range(len(values))[::-1])
        yield from (backwards, backwards.convert_dtypes(), backwards.astype("category"))
        yield from (pd.Index(values), pd.Series(values, index=["row"] * len(values)))


@pytest.mark.parametrize("values", [[3, 1, 2], [0.5, 1.5], ["b", "a"], [[0, 1], [2, 3]]])
def test_every_container_gives_the_plain_values_in_order(values):
    for form in forms(values):
        assert repr(arguments.plain(form)) == repr(values)
        if not isinstance(values[0], str):
            assert arguments.tensor("x", form).tolist() == values


def test_the_hint_chooses_the_container():
    array = np.array([[0, 1], [2, 3]], dtype=">u2")
    assert arguments.plain(array, Iterable[tuple[int, int]] | None) == [(0, 1), (2, 3)]
    assert arguments.plain(array, Int[torch.Tensor, "a b"] | None).dtype == torch.int64
    assert arguments.plain({"a": array}, Mapping[str, Any])["a"] is array
    assert arguments.plain(pd.Series({"a": 1}), Mapping[str, int]) == {"a": 1}
    assert repr(list(arguments.plain(zip(*array, strict=True)))) == "[(0, 2), (1, 3)]"
    assert [repr(arguments.plain(np.float64(2), hint)) for hint in (int, float)] == ["2", "2.0"]
    unchanged = {"a": [1, (2, "b")]}
    assert arguments.plain(unchanged) is unchanged


@pytest.mark.parametrize(
    "value", [["a"], pd.Series([1, None], dtype=object), np.ma.masked_equal([1, 2], 2), [[1], []]]
)
def test_what_is_no_array_of_numbers_is_refused_by_name(value):
    with pytest.raises(InputError, match=r"^dose "):
        arguments.tensor("dose", value)


def test_a_count_is_whole_and_within_its_limits():
    for value in (3, np.uint8(3), np.array(3), np.float64(3), torch.tensor(3)):
        assert repr(arguments.count("steps", value, 3, 3)) == "3"
    for value, cause in [(2.5, "whole"), ("3", "whole"), (0, "least 1"), (10**9, "most 1,000,")]:
        with pytest.raises(InputError, match=f"steps must be .*{cause}"):
            arguments.count("steps", value, most=1000)


def test_intervals_and_steering_take_arrays():
    values = [0.5, 2.0, 1.0, 4.0]
    run = cfinterp.load("repeat")
    batch, direction = run.task.sample(4), torch.ones(run.config.model.d_model)

    def results(given):
        with hooks.steer(run.model, direction, given, site="resid_post", layer=0):
            steered = run.predict(batch)
        return stats.mean_interval(given), stats.bootstrap(torch.neg, given), steered

    expected = results(torch.tensor(values, dtype=torch.float64))
    for form in (np.array(values), pd.Series(values, index=[9, 8, 7, 6])):
        torch.testing.assert_close(results(form), expected)


def test_a_whole_number_from_a_row_of_a_table_is_a_count():
    row = pd.Series({"steps": 7, "lr": 0.5})
    config = cfinterp.training.resolve_config("repeat").override(lr=row["lr"], steps=row["steps"])
    assert (config.steps, config.lr) == (7, 0.5)


def test_an_endless_list_is_refused_at_once():
    with pytest.raises(InputError, match="neurons may have at most"):
        hooks.Site("mlp_post", 0, neurons=range(10**12))


def test_a_table_of_heads_is_read_by_its_columns_names():
    heads = pd.DataFrame({"head": [0], "score": [0.5], "layer": [1]})
    assert index_pairs(heads, "head") == [(1, 0)]
