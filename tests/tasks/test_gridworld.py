import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import cfinterp
from cfinterp import InputError, hooks, tasks
from cfinterp.devices import seeded
from cfinterp.tasks import Batch, GridWorld
from cfinterp.tasks.gridworld.world import ACTIONS, BASELINES, SYMBOLS

ARROWS = "↑→↓←"


def interpret(grid, program, dynamics, side):
    """One world, one step at a time: the written grid, pose and whether the way is blocked."""
    cells = {divmod(i, side): SYMBOLS[s] for i, s in enumerate(grid)}
    [(place, heading)] = [(p, ARROWS.index(c)) for p, c in cells.items() if c in ARROWS]
    markers = {p: int(c) if c.isdigit() else 0 for p, c in cells.items()}

    def front():
        down, across = [(-1, 0), (0, 1), (1, 0), (0, -1)][heading]
        target = (place[0] + down, place[1] + across)
        return target if cells.get(target, "#") != "#" else None

    for action in program:
        effect = dynamics[action] if action < 5 else None
        if effect == "move":
            place = front() or place
        heading = (heading + {"turn_right": 1, "turn_left": -1}.get(effect, 0)) % 4
        markers[place] = min(
            9, max(0, markers[place] + {"put_marker": 1, "pick_marker": -1}.get(effect, 0))
        )
        text = [
            ARROWS[heading] if p == place else "#" if c == "#" else str(markers[p] or ".")
            for p, c in cells.items()
        ]
        yield [SYMBOLS.index(c) for c in text], place, heading, front() is None


@given(
    side=st.integers(2, 6),
    pairs=st.integers(1, 3),
    dynamics=st.tuples(*[st.sampled_from(ACTIONS)] * 5),
    puts=st.sampled_from([1.0, 30.0]),
    seed=st.integers(0, 999),
)
def test_states_equal_a_plain_interpreters(side, pairs, dynamics, puts, seed):
    task = GridWorld(
        "synthesis", side, pairs, 3, 14, action_weights=(2, 1, 1, puts, 1), dynamics=dynamics
    )
    truth = {name: value.tolist() for name, value in task.sample(4, seed).latents.items()}
    for row, program in enumerate(truth["program"]):
        for pair, (start, *later) in enumerate(truth["grids"][row]):
            grids, places, headings, blocked = zip(
                *interpret(start, program, dynamics, side), strict=True
            )
            assert list(grids) == later
            if pair == 0:
                y, x = divmod(next(i for i, s in enumerate(start) if SYMBOLS[s] in ARROWS), side)
                shifts = [(r - y + side - 1) * (2 * side - 1) + c - x + side - 1 for r, c in places]
                assert truth["cell"][row] == [r * side + c for r, c in places]
                assert truth["displacement"][row] == shifts
                assert (truth["heading"][row], truth["facing_rock"][row]) == (
                    list(headings),
                    list(blocked),
                )


@pytest.mark.parametrize("baseline", BASELINES)
def test_relabelling_keeps_the_text_and_changes_the_labels(baseline):
    task, twin = GridWorld(), GridWorld(dynamics=BASELINES[baseline])
    batch, same_text = task.probe_programs(64), twin.probe_programs(64)
    assert torch.equal(batch.inputs, same_text.inputs)
    assert torch.equal(task.relabel(batch, baseline)["heading"], same_text.latents["heading"])
    assert not torch.equal(batch.latents["heading"], same_text.latents["heading"])


def test_probe_programs_hide_the_end_state():
    shown = GridWorld("synthesis", 3).probe_programs(16).inputs
    assert torch.equal(shown[:, :9], shown[:, 9:18])


def test_frequencies():
    truth = GridWorld(action_weights=(5, 3, 3, 2, 2)).sample(4000, n=10).latents
    shares = truth["program"].flatten().bincount() / 40_000
    assert shares.tolist() == pytest.approx([5 / 15, 3 / 15, 3 / 15, 2 / 15, 2 / 15], abs=0.01)
    assert (truth["grids"][:, 0, 0] == 1).float().mean() == pytest.approx(0.1 * 35 / 36, abs=0.003)


def test_only_programs_that_reach_the_end_are_correct():
    task = GridWorld("synthesis", 4, n_pairs=2)
    batch = task.sample(200, n=8)

    def oracle(prompt):
        written = prompt.length - 65
        answer = batch.targets[:, min(written, 8)]
        return torch.nn.functional.one_hot(answer, 6).float()

    assert task.solves(batch, task.write_programs(oracle, batch)).all()
    assert task.solves(batch, batch.latents["program"].roll(1, 0)).float().mean() < 0.1


def test_the_curriculum_never_shows_a_shorter_program():
    task = GridWorld("synthesis", curriculum=True)
    early, late = (task.training_batch(500, seeded(0), progress).latents for progress in (0.0, 0.7))
    assert early["n"].min() == 6 and (early["program"][:, :6] == 4).float().mean() > 0.7
    assert (late["program"][:, :6] == 4).float().mean() == pytest.approx(0.2, abs=0.03)


@pytest.mark.parametrize("options", [{}, {"positions": "rotary"}, {"kind": "lstm"}])
def test_a_packed_program_equals_the_ordinary_prompt(random_model, options):
    task = GridWorld(side=3, programs=3)
    model, packed = random_model(task, **options), task.training_batch(2, seeded(0), 0.0)
    tokens = torch.cat([packed.inputs[:, :9], packed.inputs[:, -10:]], 1)
    alone = Batch(
        inputs=tokens,
        segment_ids=packed.segment_ids[:, :19],
        read_at=torch.arange(14, 19).expand(2, -1),
    )
    assert torch.allclose(model.fused(packed)[:, -1], hooks.predict(model, alone), atol=1e-4)
    _, (row, column), heading, _ = list(
        interpret(tokens[0, :9].tolist(), (tokens[0, 9:] - len(SYMBOLS)).tolist(), ACTIONS, 3)
    )[-1]
    assert packed.targets[0, -1, -1] == 4 * (3 * row + column) + heading


def test_references():
    assert (
        GridWorld().evaluate(lambda b: GridWorld().references(b)["exact"], 64)["accuracy"].value
        == 1
    )
    task = GridWorld("synthesis", n_min=6, n_max=6)
    blind = task.evaluate(lambda b: torch.zeros(*b.read_at.shape, 6), 64)["grid_blind_error"]
    assert blind.value == pytest.approx(6 / 7 * math.log(5), abs=1e-5)


def test_bad_options():
    with pytest.raises(InputError, match="Unknown effect 'jump'"):
        GridWorld(dynamics=("jump", *ACTIONS[1:]))
    with pytest.raises(InputError, match="no pairs"):
        GridWorld("synthesis").pairs(4)


def test_heading_and_cell_are_scored_apart():
    run = cfinterp.load("gridworld")
    figures = run.evaluate(256)
    assert (
        figures["heading_accuracy"].value
        >= figures["accuracy"].value
        <= figures["cell_accuracy"].value
    )
    pairs, how = run.task.pairs(128, n=8), {"positions": ["query"], "layers": [1]}
    heading, cell = (
        hooks.interchange(run.model, pairs, part=part, **how)["score"].item()
        for part in ("heading", "cell")
    )
    assert heading > 0.9 and cell < 0.3


def test_both_algorithms_give_the_true_pose():
    task = tasks.GridWorld()
    batch = task.draw_base(256, torch.Generator().manual_seed(0), 8)
    assert all(
        torch.equal(task.answer_of(each, batch), batch.targets) for each in task.algorithms.values()
    )
