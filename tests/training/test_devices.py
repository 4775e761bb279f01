"""What a CPU can check of the GPU path, and with `-m gpu`, the path itself."""

import subprocess
import sys

import jaxtyping
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import cfinterp
from cfinterp import cli, hooks, probes
from cfinterp.devices import seeded
from cfinterp.hooks import Site
from cfinterp.probes.fitters.base import Problem, row_losses
from cfinterp.training import PRESETS, trainer
from cfinterp.training.compiling import compiled, rounded_up
from cfinterp.training.distributed import ProcessGroup

NAMES = [name for name in PRESETS if name != "gridworld-cycle"]
SMALL = {"n_layers": 2, "d_model": 16, "n_heads": 2, "batch_size": 4, "precision": "float32"}
META = torch.device("meta")
gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


class StaysOnDevice(TorchDispatchMode):
    """A meta tensor has no values, so reading one fails by itself. This adds the check for strays."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor) and t.ndim]
        assert len({t.device for t in tensors}) <= 1, f"{function} mixes devices"
        return function(*args, **kwargs or {})


class MetaGenerator(torch.Generator):
    device = META


def test_the_check_catches_a_stray_tensor_and_a_synchronisation():
    with StaysOnDevice():
        with pytest.raises(AssertionError, match="mixes devices"):
            torch.ones(3, device=META)[torch.tensor([0])]
        with pytest.raises(RuntimeError):
            bool(torch.ones(3, device=META).any())


@pytest.mark.parametrize(
    ("name", "options"),
    [*((name, {}) for name in NAMES), ("regression", {"pool": 5}), ("sde", {"setting": "later"})],
)
def test_a_training_step_stays_on_the_device(name, options, monkeypatch):
    monkeypatch.setattr(trainer, "seeded", lambda *_, device: MetaGenerator())
    options = options | ({"max_step": 0.05} if "sde" in name else {})
    stepper = trainer.Trainer(
        PRESETS[name].override(**SMALL, **options, fused_optimizer=False), ProcessGroup(META)
    )
    with StaysOnDevice():
        assert stepper.step().is_meta


@pytest.mark.parametrize("probe", [probes.MLP((8, 8), 0.1, True), probes.Nuclear(0.1, 0.1)])
def test_hook_and_probe_kernels_stay_on_the_device(probe):
    x, y = torch.ones(2, 32, 6, device=META), torch.ones(2, 32, dtype=torch.long, device=META)
    team = probe.ensemble([probe], Problem(x, y, x, y, 3, [0, 0], y[:, 0].bool(), 0))
    for name, weight in team.params.items():
        weight.requires_grad_(not name.startswith("_"))
    with StaysOnDevice():
        row_losses(team.forward(x, MetaGenerator()), y).sum().backward()
        with torch.no_grad():
            team.regularise()
        z = x.view(2, 32, 2, 3)
        assert Site("z", 0, head=1).written(z, y[:, :2], z[:, :2, 0]).is_meta


@pytest.mark.parametrize("name", ["regression", "repeat", "gridworld", "sde"])
def test_the_step_compiles_whole_and_padding_changes_nothing(name, random_model, monkeypatch):
    compile_ = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda f, mode, **k: compile_(f, backend="aot_eager", **k)
    )
    monkeypatch.setattr(jaxtyping.config, "jaxtyping_disable", True)  # the checker cannot be traced
    task = PRESETS[name].task
    net, batch = random_model(task, n_layers=2).fused, task.training_batch(2, seeded(0), 0.4)
    results = []
    for forward in (net, compiled(net, cuda_graphs=False)):
        loss = task.loss(forward(batch, False), batch, 0.4)
        results.append(
            torch.cat([g.flatten() for g in torch.autograd.grad(loss, net.parameters())])
        )
    assert (results[0] - results[1]).norm() < 1e-4 * results[0].norm()
    assert len({rounded_up(length) for length in range(1, 200)}) == 7


def test_two_processes_train_the_weights_of_one(tmp_path):
    flags = "--steps 6 --batch-size 5 --model.n-layers 1 --model.d-model 16 --model.n-heads 2 --task.side 3"
    flags += " --precision float32 --device cpu --warmup 0 --lr 0.001 --checkpoints 1"
    launcher = [
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
        "-m",
    ]
    words = ["train", "gridworld-paper", *flags.split(), "--out"]
    cli.main([*words, str(tmp_path / "one")])
    command = [sys.executable, "-m", *launcher, "cfinterp", *words, tmp_path / "two"]
    said = subprocess.run(command, capture_output=True, text=True)
    assert said.stdout.count("Saved in") == 1, said.stderr
    runs = [
        cfinterp.load(tmp_path / name, step=step)
        for name, step in (("one", 6), ("two", 6), ("one", 0))
    ]
    one, two, start = (run.predict(run.task.sample(8)) for run in runs)
    assert (one - two).norm() < 1e-2 * (one - start).norm()


@gpu
@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["float32", "tf32", "bfloat16"])
@pytest.mark.parametrize("compile_", ["on", "off"])
def test_training_on_a_gpu_learns_and_agrees_with_the_cpu(tmp_path, precision, compile_):
    run = cfinterp.train(
        "regression-quick",
        tmp_path,
        steps=400,
        device="cuda",
        precision=precision,
        compile=compile_,
    )
    assert run.log["error"].iloc[-1] < run.log["error"].iloc[0] / 10
    on_cpu = cfinterp.load(tmp_path, device="cpu")
    batch = on_cpu.task.sample(64)
    assert torch.allclose(run.predict(batch).cpu(), on_cpu.predict(batch), atol=1e-2)


@gpu
@pytest.mark.gpu
@pytest.mark.parametrize("name", ["regression", "repeat", "gridworld", "sde"])
def test_hooks_and_probes_on_a_gpu_agree_with_the_cpu(name):
    pairs, results = cfinterp.load(name, device="cpu").task.pairs(256), []
    for device in ("cpu", "cuda"):
        run = cfinterp.load(name, device=device)
        place, targets = next(iter(run.task.probe_targets(pairs.base).items()))
        acts = hooks.collect(run.model, pairs.base, "resid_post", place)
        tables = [
            hooks.head_scores(run.model, pairs.base),
            hooks.interchange(run.model, pairs, "z"),
            probes.fit(acts, targets),
        ]
        assert acts["resid_post", 0].device.type == device
        results.append([score for table in tables for score in table["score"]])
    assert results[1] == pytest.approx(results[0], abs=0.02)


def test_a_process_without_a_sequence_is_refused():
    group = ProcessGroup(torch.device("cpu"), size=3)
    with pytest.raises(cfinterp.InputError, match="at least 3"):
        trainer.Trainer(PRESETS["repeat"].override(batch_size=2), group)
