import pytest
import torch
from jaxtyping import TypeCheckError

from cfinterp.training.muon import orthogonalise


def test_a_wrong_shape_fails_any_test():
    assert orthogonalise(torch.eye(3)[None]).shape == (1, 3, 3)
    with pytest.raises(TypeCheckError):
        orthogonalise(torch.eye(3))
