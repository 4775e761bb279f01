import pytest
import torch

import cfinterp
from cfinterp import InputError


@pytest.mark.parametrize("name", ["repeat", "sde"])
def test_to_lens(emulated, name):
    there, here = (cfinterp.load(name, device=device) for device in (emulated, "cpu"))
    batch = here.task.sample(2, n=here.task.sizes[0])
    lens, tokens = there.model.to_lens(batch)
    assert tokens.device.type == lens.W_U.device.type == emulated.type
    assert torch.allclose(lens(tokens).cpu(), here.model(batch), atol=1e-3)


def test_a_lens_cannot_leave_its_models_device(emulated):
    model = cfinterp.load("sde", device=emulated).model
    lens = model.lens
    assert lens.to(emulated) is model.lens
    with pytest.raises(InputError, match=r"run\.model\.to"):
        lens.to("cpu")
    assert model.to("cpu").lens.W_U.device.type == "cpu"
