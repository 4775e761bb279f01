import pytest
import torch

from cfinterp.devices import seeded
from cfinterp.training.muon import Muon, orthogonalise

# Equal, transposed and padded shapes that share a call, and others that cannot.
SHAPES = [(24, 8), (8, 8), (24, 8), (8, 12), (8, 24), (8, 8), (5, 7), (1, 8)]


def one_step(weight, momentum, grad, lr, decay):
    """The published update for one matrix, with the iteration applied to its singular values."""
    momentum = 0.95 * momentum + grad
    left, values, right = torch.linalg.svd(grad + 0.95 * momentum, full_matrices=False)
    values = values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    rate = lr * max(1, weight.shape[0] / weight.shape[1]) ** 0.5
    return weight * (1 - lr * decay) - rate * left * values @ right, momentum


@pytest.mark.parametrize(("half", "tolerance"), [(False, 1e-5), (True, 0.02)])
def test_stacking_equals_one_matrix_at_a_time(half, tolerance):
    generator = seeded("muon")
    params = [torch.randn(shape, generator=generator).requires_grad_() for shape in SHAPES]
    expected = [(param.detach().double(), 0) for param in params]
    optimizer = Muon(params, lr=0.1, weight_decay=0.2, half=half)
    for _ in range(3):
        for index, param in enumerate(params):  # sizes far apart would expose a shared norm
            param.grad = 10.0 ** (index - 4) * torch.randn(param.shape, generator=generator)
            expected[index] = one_step(*expected[index], param.grad.double(), 0.1, 0.2)
        optimizer.step()
    for param, (weight, _) in zip(params, expected, strict=True):
        torch.testing.assert_close(param.double(), weight, atol=tolerance, rtol=0)


def test_singular_values_end_near_one_and_zero_stays_zero():
    stack = (
        torch.randn(3, 6, 20, generator=seeded("muon")) * torch.tensor([0, 1, 1e3])[:, None, None]
    )
    values = torch.linalg.svdvals(orthogonalise(stack))
    assert (values[0] == 0).all()
    assert ((values[1:] > 0.65) & (values[1:] < 1.2)).all()
