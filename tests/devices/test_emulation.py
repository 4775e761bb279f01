"""The emulated device itself: it must refuse what a real one refuses, and allow the rest."""

import numpy as np
import pytest
import torch
from emulated_device import DeviceFault, emulate

from cfinterp.devices import resolve_device, seeded

EVERYWHERE = {
    "mixed arithmetic": lambda x: x + torch.ones(3),
    "mixed list": lambda x: torch.cat([x, torch.ones(3)]),
    "a view of a result": lambda x: (2 * x)[1:].data @ torch.ones(2),
    "device indices on the host": lambda x: torch.ones(3)[x.long()],
    "host values at device indices": lambda x: x.__setitem__(x.long(), torch.ones(3)),
    "adding to a host scalar": lambda x: torch.zeros(()).add_(x.sum()),
    "a host generator": lambda x: torch.rand(3, device=x.device, generator=seeded(0)),
    "a device generator": lambda x: torch.rand(3, generator=seeded(0, device=x.device)),
    "numpy": lambda x: np.asarray(x),
    "a gradient": lambda x: torch.autograd.grad(x.requires_grad_()[1:].sum(), x)[0].numpy(),
}
MPS_ONLY = {
    "float64": lambda x: x.double(),
    "float64 from the host": lambda x: torch.as_tensor(np.ones(2), device=x.device),
    "eigh": lambda x: torch.linalg.eigh(x.diag()),
    "poisson": lambda x: torch.poisson(x, seeded(0, device=x.device)),
    "randint": lambda x: torch.randint(
        2**31, (2,), device=x.device, generator=seeded(0, device=x.device)
    ),
    "non_blocking": lambda x: torch.ones(2).to(x.device, non_blocking=True),
}


@pytest.mark.parametrize("fault", EVERYWHERE)
def test_a_misplaced_tensor_is_caught(emulated, fault):
    with pytest.raises(DeviceFault):
        EVERYWHERE[fault](torch.ones(3, device=emulated))


@pytest.mark.parametrize("fault", MPS_ONLY)
def test_mps_has_further_rules(fault):
    with emulate("cuda") as device:
        MPS_ONLY[fault](torch.ones(3, device=device))
    with emulate("mps") as device, pytest.raises(DeviceFault):
        MPS_ONLY[fault](torch.ones(3, device=device))


def test_what_a_device_allows(emulated):
    host = torch.arange(3.0, requires_grad=True)
    x = host.to(emulated) * torch.tensor(2.0)
    x[torch.tensor([0, 2])].sum().backward()
    assert x.device.type == emulated.type and host.is_cpu
    assert host.grad.numpy().tolist() == [2, 0, 2]
    copy = torch.zeros(3)
    copy[:] = x.detach()
    assert copy.numpy().tolist() == x.detach().cpu().numpy().tolist() == [0, 2, 4]


def test_auto_takes_cuda_and_never_mps(emulated):
    assert resolve_device().type == {"cuda": "cuda", "mps": "cpu"}[emulated.type]
    assert resolve_device(emulated.type) == emulated


def test_without_the_fixture_auto_is_the_cpu_on_any_machine():
    assert resolve_device().type == "cpu"
