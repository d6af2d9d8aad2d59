import pytest
import torch

from ignite_lm.optim.muon import orthogonalize


@pytest.mark.parametrize("shape", [(16, 48), (48, 16)])
def test_muon_turns_a_matrix_towards_its_polar_factor(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    u, _, v = torch.linalg.svd(matrix, full_matrices=False)
    values = u.T @ orthogonalize(matrix[None])[0] @ v.T
    assert values.diagonal().min() > 0.6 and values.diagonal().max() < 1.25
    assert (values - values.diagonal().diag()).abs().max() < 1e-4
