"""Each kind of probe scores on the emulated device what it scores on the CPU."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn

from cfinterp import probes
from cfinterp.devices import seeded


@dataclass(frozen=True)
class WithDropout(probes.ModuleProbe):
    name = "with_dropout"

    def build(self, dim, outputs):
        return nn.Sequential(nn.Dropout(0.1), nn.Linear(dim, outputs))


FEATURES = torch.randn(120, 4, generator=seeded("features"))
VALUES, CLASSES = FEATURES[:, 0] + FEATURES[:, 1], FEATURES[:, :3].argmax(1)
CASES = {
    "ridge": (probes.Ridge(), VALUES),
    "logistic": (probes.Logistic(1.0), CLASSES),
    "nuclear": (probes.Nuclear(0.01, 0.1, epochs=2), CLASSES),
    "mlp": (probes.MLP((8,), 0.1, True, epochs=2), VALUES),
    "module": (WithDropout(epochs=2), CLASSES),
}


@pytest.mark.parametrize("case", CASES)
def test_a_probe_agrees_with_the_cpu(emulated, case):
    probe, labels = CASES[case]
    there, here = (
        probes.fit(FEATURES.to(device), {"y": labels.to(device)}, probe=probe, device=device)
        for device in (emulated, "cpu")
    )
    other_dropout = case == "module" and emulated.type == "mps"
    assert there["score"].tolist() == pytest.approx(
        here["score"].tolist(), abs=0.2 if other_dropout else 0.02
    )


def test_a_saved_probe_reads_features_on_the_device(emulated, tmp_path):
    features = FEATURES.to(emulated)
    probes.fit_bank(features, {"y": VALUES}, device=emulated).save(tmp_path / "bank")
    predicted = probes.load(tmp_path / "bank").get("y").predict(features)
    assert predicted.flatten() == pytest.approx(VALUES.numpy(), abs=0.1)
