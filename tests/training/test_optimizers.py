import pytest
import torch

from nbt.training.optimizers import BlockwiseMuon, orthogonalize_blocks


@pytest.mark.parametrize("shape", [(2, 8, 40), (1, 40, 8)])
def test_orthogonalize_blocks_normalizes_singular_values_and_keeps_vectors(shape):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    blocks = left * torch.logspace(0, -1.5, 8) @ right
    projected = left.mT @ orthogonalize_blocks(blocks) @ right.mT
    singular_values = projected.diagonal(dim1=1, dim2=2)
    assert 0.6 < singular_values.min() < singular_values.max() < 1.3
    torch.testing.assert_close(projected, singular_values.diag_embed(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("row_count", [256, 100])
def test_muon_step_has_adamw_size_for_any_gradient_scale(row_count):
    torch.manual_seed(0)
    weights = [torch.zeros(row_count, 300) for _ in range(3)]
    small, large, unused = weights
    small.grad = torch.randn(row_count, 300)
    large.grad = 1000 * small.grad
    optimizer = BlockwiseMuon(weights, weight_decay=0, precision=torch.float32)
    optimizer.param_groups[0]["lr"] = 1
    optimizer.step()
    torch.testing.assert_close(small, large, atol=1e-4, rtol=0)
    assert small.square().mean().sqrt() == pytest.approx(0.2, rel=0.2)
    assert (small * small.grad).sum() < 0
    assert not unused.any()
