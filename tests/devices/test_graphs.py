import pytest
import torch

from cfinterp import causal, tasks
from cfinterp.training import Config, Trainer

TASKS = [
    tasks.Confounder(n_max=3),
    tasks.Mediator("interventional", "variable", n_max=3),
    tasks.Regression(n_max=3),
    tasks.Repeat(),
    tasks.GridWorld(),
    tasks.LotkaVolterra(n_min=3, n_max=3, max_step=0.05),
]


@pytest.mark.parametrize("task", TASKS, ids=lambda task: task.name)
def test_swaps_stay_on_the_device(emulated, task):
    hold = next(iter(task.sources.values()))
    for algorithm in task.algorithms.values():
        joint = causal.joint_swaps(task.to(emulated), algorithm, algorithm.variables, 2, hold=hold)
        assert joint.answer.device.type == emulated.type


@pytest.mark.parametrize("task", TASKS[:2], ids=lambda task: task.name)
def test_a_graphs_task_trains_and_has_the_same_references(emulated, task):
    config = Config(task, steps=2, batch_size=2, precision="float32").override(
        n_layers=1, d_model=16
    )
    assert Trainer(config, emulated).step().isfinite()
    batch, there = task.sample(4), task.to(emulated)
    for name, reference in there.references(batch.to(emulated)).items():
        assert torch.allclose(reference.cpu(), task.references(batch)[name], atol=1e-4)
    assert there.evaluate(lambda prompts: prompts.targets, 4)["error"].value == 0
    assert task.graph.sample(2, device=emulated)["y"].device.type == emulated.type
