import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from cfinterp.devices import seeded
from cfinterp.models.scans import hidden_states


def random_case(kind, length, with_start):
    generator = seeded(length)
    layer = kind(6, 6, batch_first=True, device="meta", dtype=torch.float64).to_empty(device="cpu")
    for parameter in layer.parameters():
        parameter.data.normal_(0, 0.5, generator=generator)
    x, start, outer = (
        torch.randn(shape, generator=generator, dtype=torch.float64, requires_grad=True)
        for shape in ((3, length, 6), (1, 3, 6), (3, length, 6))
    )
    return layer, x, start if with_start else None, outer.detach()


@pytest.mark.parametrize("kind", [nn.GRU, nn.RNN])
@pytest.mark.parametrize("length", [1, 9])
@pytest.mark.parametrize("with_start", [False, True])
def test_states_and_gradients_are_those_of_pytorch(kind, length, with_start):
    layer, x, start, outer = random_case(kind, length, with_start)
    inputs = [x, *layer.parameters(), *[start] * with_start]
    ours, theirs = hidden_states(layer, x, start), layer(x, start)[0]
    assert "Scan" in type(ours.grad_fn.next_functions[0][0]).__name__
    torch.testing.assert_close(ours, theirs)
    expected = torch.autograd.grad(theirs, inputs, outer)
    for _ in range(2):  # the first pass must not change what the second reads
        found = torch.autograd.grad(ours, inputs, outer, retain_graph=True)
        torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("kind", [nn.GRU, nn.RNN])
def test_the_starting_state_matters(kind):
    layer, x, start, _ = random_case(kind, 4, True)
    assert not torch.allclose(hidden_states(layer, x), layer(x, start)[0], atol=1e-2)


@pytest.mark.parametrize("kind", [nn.GRU, nn.RNN])
@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.register_forward_hook(lambda _, __, out: (out[0] / 2, out[1])),
        lambda layer: prune.l1_unstructured(layer, "bias_hh_l0", 0.5),
        lambda layer: nn.utils.parametrize.register_parametrization(
            layer, "weight_hh_l0", nn.Tanh()
        ),
    ],
)
def test_a_hooked_or_pruned_layer_is_followed(kind, change):
    layer, x, *_ = random_case(kind, 4, False)
    change(layer)
    torch.testing.assert_close(hidden_states(layer, x), layer(x)[0])


@pytest.mark.parametrize("kind", [nn.GRU, nn.RNN])
def test_autocast_is_left_to_pytorch(kind):
    layer, x, *_ = random_case(kind, 4, False)
    layer, x = layer.float(), x.bfloat16()
    with torch.autocast("cpu"):
        torch.testing.assert_close(hidden_states(layer, x), layer(x)[0])


@pytest.mark.parametrize("kind", [nn.GRU, nn.RNN])
def test_second_derivatives_are_those_of_pytorch(kind):
    layer, x, _, outer = random_case(kind, 4, False)
    layer.bias_hh_l0.requires_grad_(False)
    inputs = [x, *(each for each in layer.parameters() if each.requires_grad)]

    def penalised(states):
        branch = states(x, states(x, None)[None, :, -1])
        slopes = torch.autograd.grad(branch, inputs, outer, create_graph=True)
        return slopes, torch.autograd.grad(sum(each.square().sum() for each in slopes), inputs)

    torch.testing.assert_close(
        penalised(lambda *given: hidden_states(layer, *given)),
        penalised(lambda *given: layer(*given)[0]),
    )
