import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cfinterp.tasks import Repeat
from cfinterp.tasks.repeat import RepeatedTokens


@given(st.integers(0, 10**6))
def test_targets_continue_the_only_earlier_occurrence(seed):
    batch = Repeat().sample(8, seed)
    for row, tokens in enumerate(batch.inputs.tolist()):
        n = int(batch.latents["n"][row])
        assert len(set(tokens)) == len(tokens) - n
        assert batch.weights[row].sum() == n - 1
        for at, target in zip(batch.read_at[row, : n - 1], batch.targets[row], strict=False):
            first = tokens.index(tokens[at])
            assert first < at and tokens[first + 1] == tokens[at + 1] == target


def test_no_fixed_offset_solves_it():
    batch = Repeat().sample(2000, n=8)
    assert batch.latents["offset"].bincount().max() < 200
    assert len(batch.positions["first_copy"][:, 0].unique()) > 20


def test_references():
    task = Repeat()
    figures = task.evaluate(lambda batch: task.references(batch)["copy"], 64)
    assert figures["accuracy"].value == 1 and figures["error"].value == 0
    assert abs(figures["uniform_error"].value - torch.tensor(64.0).log()) < 1e-5


def test_repeated_tokens_avoid_the_start_token():
    tokens = RepeatedTokens(vocab=12, length=11, n_max=5, start_token=7).sample(200).inputs
    assert (tokens[:, 0] == 7).all() and torch.equal(tokens[:, 1:6], tokens[:, 6:])
    assert set(tokens[:, 1:].flatten().tolist()) == set(range(12)) - {7}


def test_ids_that_a_model_rules_out_are_named_as_the_cause_of_its_error():
    task = RepeatedTokens(vocab=64, length=63, n_max=31)
    never_seen = torch.zeros(64).index_fill(0, torch.tensor([5, 9]), -800.0)

    def error(bias):
        return task.evaluate(lambda batch: bias.expand(*batch.targets.shape, -1), 64)["error"]

    hit = torch.isin(task.sample(64, 0, 31).targets, torch.tensor([5, 9]))
    found = error(never_seen)
    assert found.value == pytest.approx(math.log(62) + 800 * hit.float().mean().item(), rel=1e-4)
    assert found.caveat.startswith(f"{hit.sum()} of 1,920 tokens")
    assert f"{math.log(62):.3g} without them" in found.caveat
    assert not error(torch.zeros(64)).caveat
