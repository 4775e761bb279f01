import pytest
import torch
from emulated_device import DeviceFault

import cfinterp
from cfinterp import InputError
from cfinterp.models import read_in
from cfinterp.training import PRESETS, Trainer, trainer

SMALL = {"steps": 2, "n_layers": 1, "d_model": 16, "n_heads": 2, "batch_size": 2, "checkpoints": 1}
SMALL |= {"precision": "float32"}
CASES = {
    "regression": ("regression-quick", {"n_max": 4, "pool": 3}),
    "lstm": ("regression-quick", {"n_max": 4, "kind": "lstm", "optimizer": "adam"}),
    "repeat": ("repeat", {}),
    "gridworld": ("gridworld-synthesis", {}),
    "sde": ("sde-paper", {"dim": 1, "n_max": 4, "max_step": 0.05}),
}


@pytest.mark.parametrize("case", CASES)
def test_training_and_loading(emulated, case, tmp_path):
    preset, options = CASES[case]
    run = cfinterp.train(preset, tmp_path, device=emulated, progress=False, **SMALL | options)
    on_cpu = cfinterp.load(tmp_path, device="cpu")
    batch = on_cpu.task.sample(4)
    predicted = run.predict(batch)
    assert predicted.device.type == run.task.sample(1).inputs.device.type == emulated.type
    assert torch.allclose(predicted.cpu(), on_cpu.predict(batch), atol=1e-4)


def test_auto_trains_on_when_compiling_fails(emulated_cuda, monkeypatch):
    monkeypatch.setattr(trainer, "WORTH_COMPILING", 1)
    config = PRESETS["repeat"].override(**SMALL)
    automatic, eager = Trainer(config), Trainer(config.override(compile="off"))
    with pytest.warns(UserWarning, match=r"goes on without it.*triton") as caught:
        losses = [automatic.step().item() for _ in range(2)]
    assert sum(each.category is UserWarning for each in caught) == 1
    assert losses == [eager.step().item() for _ in range(2)]
    with pytest.raises(InputError, match="Set compile to auto or off"):
        Trainer(config.override(compile="on")).step()


def test_a_change_of_device_is_recorded_and_warned_of(emulated, tmp_path):
    config = PRESETS["repeat"].override(**SMALL)
    path = cfinterp.sweep(config, tmp_path, device="cpu", workers=1)["path"][0]
    with pytest.warns(UserWarning, match=f"mixes the devices cpu and {emulated.type}"):
        table = cfinterp.sweep(config, tmp_path, seeds=[0, 1], device=emulated, workers=1)
    assert table["device"].tolist() == ["cpu", emulated.type]
    with pytest.warns(UserWarning, match="trained on cpu up to step 2"):
        run = cfinterp.train(config, path, device=emulated, resume=True, steps=3)
    assert run.provenance["device"] == emulated.type
    assert [(each["device"], each["until_step"]) for each in run.provenance["earlier"]] == [
        ("cpu", 2)
    ]


def test_fine_tuning_saving_and_longer_prompts(emulated, tmp_path):
    def extra(model, batch, step):
        return model(first.task.sample(2, step)).square().mean()

    options = SMALL | {"device": emulated, "positions": "rotary", "index_token": "scalar"}
    first = cfinterp.train("regression-quick", tmp_path / "first", n_max=3, **options)
    tuned = cfinterp.train(
        first.config,
        tmp_path / "tuned",
        init=first,
        extra_loss=extra,
        dense_checkpoints=True,
        **options,
    )
    for run in (tuned.save(tmp_path / "saved"), tuned.untrained()):
        assert run.model.device.type == emulated.type and run.evaluate(32, n=5)["error"].value > 0


def test_a_planted_fault_is_caught(emulated, monkeypatch):
    monkeypatch.setattr(read_in, "position_ids", lambda batch: torch.arange(batch.length)[None])
    config = PRESETS["repeat"].override(**SMALL)
    assert Trainer(config, "cpu").step().isfinite()
    with pytest.raises(DeviceFault, match="both"):
        Trainer(config, emulated).step()
