"""`grouped_matmul` as a torch operator."""

import pytest
import torch
from products import slow

import tilewright as tw
from tilewright import ops
from tilewright.harness.subjects import Subject
from tilewright.kernels.grouped_gemm import conformance
from tilewright.kernels.grouped_gemm.op import multiply, outer_products
from tilewright.kernels.grouped_gemm.samples import exact_grouped_matmul

OFFSETS = torch.tensor([0, 3, 3, 8], dtype=torch.int32)


@pytest.mark.parametrize("target", ["sm_90", *(pytest.param(t, marks=slow) for t in ("sm_75", "sm_80", "sm_100"))])
def test_both_gradients(target):
    torch.manual_seed(0)
    assert conformance.check_plain(Subject(target, True), "large groups").status == "passed"


@slow
def test_second_derivatives():
    torch.manual_seed(0)
    leaves = torch.randn(8, 12, requires_grad=True), torch.randn(3, 12, 4, requires_grad=True)

    def penalty_gradients(function):
        first = torch.autograd.grad(function(*leaves, OFFSETS).square().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in first), leaves)

    with tw.simulate("sm_80"):
        found = penalty_gradients(ops.grouped_matmul)
    torch.testing.assert_close(found, penalty_gradients(exact_grouped_matmul), rtol=1e-4, atol=1e-2)


@slow
def test_the_gradient_through_packed_weights():
    torch.manual_seed(0)
    a, codes = torch.randn(8, 128).half().requires_grad_(), torch.randint(16, (3 * 64, 128), dtype=torch.uint8)
    with tw.simulate("sm_90"):
        packed = ops.pack_weights(codes, torch.ones(3 * 64, 1).half())
        (found,) = torch.autograd.grad(ops.grouped_matmul(a, packed, OFFSETS).sum(), a)
        with pytest.raises(tw.Error, match="not 2 groups, each of a multiple of 64"):
            ops.grouped_matmul(a, packed, OFFSETS[1:])
    sums = (codes.half() - 8).view(3, 64, 128).sum(1)
    assert torch.equal(found, sums.repeat_interleave(OFFSETS.diff(), 0))


@slow
def test_opcheck():
    a, b = torch.randn(8, 16).half().requires_grad_(), torch.randn(3, 8, 16).half().mT.requires_grad_()
    with tw.simulate("sm_80"):
        torch.library.opcheck(*multiply.as_torch_op(a, b, OFFSETS, None))
        torch.library.opcheck(*outer_products.as_torch_op(a, a, OFFSETS))
