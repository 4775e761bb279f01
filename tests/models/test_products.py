import pytest
import torch
import torch.nn.functional as F

from cfinterp.models import products

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture
def calls(monkeypatch):
    seen, linear = [], products._linear
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    monkeypatch.setattr(products, "_linear", lambda *given: seen.append(1) or linear(*given))
    return seen


def test_products_match_float64_for_every_layout(calls):
    draw = torch.Generator().manual_seed(0)
    x, wide = torch.randn(3, 9, 8, generator=draw), torch.randn(8, 24, generator=draw)
    bias = torch.randn(8, generator=draw)
    with torch.no_grad(), products.fast_products(512, torch.device("cpu")):
        for weight in (wide[:, 8:16], wide[:, 8:16].T, wide[:, ::3], wide[:, :8].contiguous()):
            exact = x[:, ::2].double() @ weight.double().T
            assert torch.allclose(F.linear(x[:, ::2], weight, None).double(), exact, atol=1e-5)
            assert torch.allclose(
                torch.addmm(bias, x[0, ::2], weight.T).double(), exact[0] + bias, atol=1e-5
            )
    assert len(calls) == 8


def test_what_onednn_would_get_wrong_goes_the_usual_way(calls):
    x, weight = torch.ones(2, 4, requires_grad=True), torch.ones(4, 4)
    with torch.no_grad(), products.fast_products(512, torch.device("cpu")):
        assert torch.addmm(weight[0], x, weight, alpha=2).unique().tolist() == [9]
        assert torch.addmm(x, x, weight).unique().tolist() == [5]
        with torch.enable_grad():
            F.linear(x, weight, None).sum().backward()
    assert x.grad.unique().tolist() == [4] and not calls


def test_a_narrow_layer_uses_onednn_only_on_many_rows_without_gradients(calls):
    draw = torch.Generator().manual_seed(0)
    x, weight = torch.randn(64, 64, 8, generator=draw), torch.randn(4, 8, generator=draw)
    assert products.linear(x, weight.requires_grad_(), None).requires_grad
    with torch.no_grad():
        products.linear(x[:63], weight, None)
        assert not calls
        assert torch.allclose(products.linear(x, weight, None), x @ weight.T, atol=1e-5) and calls
