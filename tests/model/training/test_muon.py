import pytest
import torch

from model.training.muon import MOMENTUM, Muon, orthogonalise


@pytest.mark.parametrize("shape", [(16, 48), (48, 16)])
def test_singular_values_go_to_about_one_and_their_vectors_stay(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    values = left.T @ orthogonalise(matrix) @ right.T
    torch.testing.assert_close(values, values.diag().diag(), atol=1e-3, rtol=0)
    assert 0.6 < values.diag().min() < values.diag().max() < 1.25


def test_zero_gradient_gives_no_update():
    assert torch.equal(orthogonalise(torch.zeros(4, 8)), torch.zeros(4, 8))


def test_steps_follow_the_muon_in_torch():
    generator = torch.Generator().manual_seed(0)
    ours, theirs = torch.ones(48, 16, requires_grad=True), torch.ones(48, 16, requires_grad=True)
    muon, reference = Muon([ours], 0.5), torch.optim.Muon([theirs], lr=0.1, weight_decay=0.5, momentum=MOMENTUM)
    for _ in range(3):
        ours.grad = torch.randn(48, 16, generator=generator)
        theirs.grad = ours.grad.clone()
        muon.step(0.1)
        reference.step()
    torch.testing.assert_close(ours, theirs, atol=5e-3, rtol=0)  # torch's is in bfloat16
