import numpy as np
import pytest
import torch

import cfinterp
from cfinterp import experiments, hooks


def named(steps):
    used = steps[steps["low"] > 0.3]
    return {row.role: (row.layer, row.head) for row in used[::-1].itertuples()}


def test_two_bundled_runs_have_different_mechanisms_and_ablation_agrees():
    run, wide = (
        cfinterp.load("regression", device="cpu"),
        cfinterp.load("regression-5d", device="cpu"),
    )
    roles = named(experiments.trace_abduction(run, 48, n=10))
    assert roles == {"bind": (0, 0), "fetch_y": (1, 0), "carry": (3, 3)}
    assert set(named(experiments.trace_abduction(wide, 48, n=6))) == {"fetch_y", "fetch_x", "carry"}
    reference = run.task.sample(256, 1, 10)
    for role in ("fetch_y", "carry"):
        with hooks.ablate(
            run.model, [roles[role]], mode="mean", reference=reference, by_position=True
        ):
            assert run.task.evaluate(run.predict, 256, n=10)["slope"].value < 0.2


def test_an_untrained_model_has_no_mechanism():
    steps = experiments.trace_abduction(cfinterp.load("regression", step=0, device="cpu"), 16, n=10)
    assert not named(steps)


def test_trajectory_errors_against_a_direct_computation():
    run = cfinterp.load("sde", device="cpu")
    table = experiments.trajectory_errors(run, 64, sizes=[10]).set_index(["mode", "predictor"])
    batch = run.task.sample(64, 0, 10)
    assert not batch.latents["masked"].any()
    factual, truth = batch.latents["factual"], batch.latents["counterfactual"]
    repeat = truth.diff(dim=1).square().flatten(1).mean(1).numpy()
    increment = (truth - factual).diff(dim=1).square().flatten(1).mean(1).numpy()
    row = table.loc["teacher_forced", "repeat_last"]
    assert row[["mse", "median", "gain", "wins"]].tolist() == pytest.approx(
        [
            repeat.mean(),
            np.median(repeat),
            (increment - repeat).mean(),
            (repeat < increment).mean(),
        ],
        rel=1e-3,
    )
    rollout = (run.predict(batch[:8]) - truth[:8, 1:]).square().mean()
    assert table.loc["rollout", "model"]["mse"] == pytest.approx(rollout.item(), rel=1e-3)


def test_the_probe_reads_the_heading_of_programs_that_it_was_not_fitted_on():
    run = cfinterp.load("gridworld", device="cpu")
    grid = experiments.GridWorldProbes(run.task, "smoke")
    poses = grid.read_poses(run, 6)
    assert torch.allclose(poses.sum((2, 3)), torch.ones(6, 15), atol=1e-2)
    right = poses.sum(2).argmax(-1) == grid.programs.latents["heading"][:6]
    assert right[:, 5:10].float().mean() > 0.8


def test_a_run_of_another_task_is_refused():
    run = cfinterp.load("repeat", device="cpu")
    for call in (
        experiments.trace_abduction,
        experiments.trajectory_errors,
        experiments.emergence_curves,
    ):
        with pytest.raises(cfinterp.InputError):
            call(run)
    with pytest.raises(cfinterp.InputError, match="grid-world"):
        experiments.GridWorldProbes(run.task)
