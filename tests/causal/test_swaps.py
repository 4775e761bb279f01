import pytest
import torch

from cfinterp import InputError, causal, tasks
from cfinterp.tasks.batch import take

TASK = tasks.Regression(dim=2, n_max=6)


def parts(batch):
    """The slope, read off the Bayes prediction, and example z."""
    x_z, y_z = (take(batch.latents[name], batch.latents["z"]) for name in "xy")
    further = TASK.vary(batch, x_cf=x_z + 10)
    return (TASK.references(further)["bayes"] - y_z) / 10, x_z, y_z


@pytest.mark.parametrize("mechanism", ["linear", "multiplicative"])
def test_every_rival_gives_the_bayes_prediction(mechanism):
    task = tasks.Regression(dim=2, n_max=6, mechanism=mechanism)
    batch = task.sample(64)
    for algorithm in task.algorithms.values():
        answer = algorithm.run(batch.latents)["answer"]
        assert torch.allclose(answer, task.references(batch)["bayes"], atol=1e-3)


def test_rivals_share_their_prompts_and_differ_in_their_answers():
    named = {"shift": "example", "abduct": "noise", "residual": "centred_noise"}
    shift, abduct, residual = (causal.swaps(TASK, *each, 32, seed=2) for each in named.items())
    base, source = shift.base, shift.source
    assert torch.equal(abduct.base.inputs, base.inputs)
    assert torch.equal(residual.source.inputs, source.inputs)
    (b, _, _), (other_b, x_z, y_z), x_cf = parts(base), parts(source), base.latents["x_cf"]
    offset, other_offset = (
        each.latents["y"].mean(1) - slope * each.latents["x"].mean(1)
        for each, slope in ((base, b), (source, other_b))
    )
    noise = y_z - other_b * x_z
    assert torch.allclose(shift.answer, y_z + b * (x_cf - x_z), atol=1e-3)
    assert torch.allclose(abduct.answer, b * x_cf + noise, atol=1e-3)
    assert torch.allclose(residual.answer, b * x_cf + offset + noise - other_offset, atol=1e-3)
    assert torch.allclose(base.targets, TASK.references(base)["bayes"], atol=1e-3)


def test_a_source_keeps_only_what_is_held():
    _, base, source, _ = causal.swaps(TASK, "abduct", "noise", 2000, hold=["theta"])
    assert torch.equal(base.latents["theta"], source.latents["theta"])
    for name in ("beta", "x", "u"):
        own, other = (
            b.latents[name].view(2000, -1, 2)[:, 0] - b.latents["theta"] for b in (base, source)
        )
        assert other.std() == pytest.approx(1, abs=0.05) and (own * other).mean().abs() < 0.06
    assert (base.latents["x_cf"] != source.latents["x_cf"]).all()


def test_joint_swaps_take_each_variable_from_its_own_source():
    joint = causal.joint_swaps(TASK, "abduct", ["slope", "noise"], 32)
    (b, _, _), (other_b, x_z, y_z) = parts(joint.sources["slope"]), parts(joint.sources["noise"])
    assert not torch.allclose(b, other_b)
    expected = b * joint.base.latents["x_cf"] + y_z - other_b * x_z
    assert torch.allclose(joint.answer, expected, atol=1e-3)
    with pytest.raises(InputError, match="not noise alone"):
        joint.pairs("noise")


def test_repeat_swaps_look_up_the_sources_token_or_place():
    task = tasks.Repeat()
    by_token = causal.swaps(task, "induction", "token", 64)
    by_place = causal.swaps(task, "pointer", "place", 64)
    _, base, source, _ = by_token
    for row, (own, other) in enumerate(
        zip(base.inputs.tolist(), source.inputs.tolist(), strict=True)
    ):
        step = source.positions["step"][row]
        assert source.targets[row] == other[step + 1] and len(set(other)) == len(set(own))
        assert by_token.answer[row] == own[own.index(other[step]) + 1]
        assert by_place.answer[row] == own[other.index(other[step]) + 1]
    assert (by_token.answer != by_place.answer).float().mean() > 0.7


def test_a_swapped_pose_is_the_sources_program_up_to_that_step():
    task = tasks.GridWorld()
    _, base, source, answer = causal.swaps(task, "simulate", "pose", 64, n=8, hold="start")
    early = torch.arange(base.length) <= base.position("step")
    spliced = torch.where(early[:, -8:], source.latents["program"], base.latents["program"])
    states = task.relabel(base.replace(latents=base.latents | {"program": spliced}), task.dynamics)
    assert torch.equal(answer, 4 * states["cell"][:, -1] + states["heading"][:, -1])
    assert torch.equal(base.targets, task.references(base)["exact"].argmax(-1))
    assert (answer != base.targets).any()


def test_trajectory_swaps_move_one_increment():
    task = tasks.LotkaVolterra()
    _, base, source, answer = causal.swaps(task, "shift", "factual_increment", 16, n=10)
    twin = source.positions["twin"]
    increment = take(source.inputs, twin) - take(source.inputs, twin - 2)
    assert torch.allclose(answer, take(base.inputs, base.positions["previous"]) + increment)
    truth = causal.swaps(task, "abduct", "noise_increment", 16, n=10).base
    assert torch.allclose(truth.targets, take(truth.inputs, truth.positions["step"] + 1), atol=1e-5)


@pytest.mark.parametrize(
    ("algorithm", "variable", "hold", "message"),
    [
        ("abduct", "nois", (), "Did you mean 'noise'"),
        ("abduct", "noise", ["teta"], "Did you mean 'theta'"),
        (causal.Graph(answer=lambda bta: bta), "answer", (), "parent 'bta'.*node 'answer'"),
        (causal.Graph(answer=lambda x: x), "answer", (), "like the targets"),
        (causal.Graph(x=causal.Normal()), "x", (), "no distribution"),
    ],
)
def test_bad_swaps(algorithm, variable, hold, message):
    with pytest.raises(InputError, match=message):
        causal.swaps(TASK, algorithm, variable, 4, hold=hold)
