"""The contract's second proof: PyTorch's compiler can be wrapped around every operation."""

import pytest
import torch

from rgbtdet import kernels
from rgbtdet.bench import cases

from helpers import DEVICE, ON_GPU, assert_matches_reference

SHAPE = (1, 4, 5, 3)
every_case = pytest.mark.parametrize("make", cases.CASES)


@pytest.mark.parametrize(
    ("make", "constants"),
    [
        (cases.dct_pool, (8, 1.0, True)),
        (cases.window_attention, (4,)),
        (cases.haar_split, ()),
        (cases.haar_merge, ()),
        (cases.group_norm_relu, (2,)),
    ],
)
def test_opcheck(make, constants):
    operation = getattr(torch.ops.rgbtdet, make.__name__).default
    results = torch.library.opcheck(operation, (*make(SHAPE, torch.float32, DEVICE).inputs, *constants))
    assert set(results.values()) == {"SUCCESS"}


@every_case
def test_one_graph_holds_the_kernel(make):
    graphs = []

    def keep(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    case = make(SHAPE, torch.float32, DEVICE)
    assert_matches_reference(cases.Case(torch.compile(case.operation, fullgraph=True, backend=keep), case.inputs))
    assert all(f"rgbtdet.{make.__name__}" in code for code in graphs[:2])  # Without gradients, and with.
    assert "rgbtdet." not in graphs[-1]  # The reference.


@every_case
def test_an_empty_batch(make):
    with kernels.backend("triton"):
        assert all(len(x) == 0 for x in make((0, 4, 8, 8), torch.float32, DEVICE)())


@every_case
@pytest.mark.skipif(not ON_GPU, reason="too large for the interpreter")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_full_size(make, dtype):
    assert_matches_reference(make((2, 3, 512, 640) if make is cases.dct_pool else (2, 256, 64, 80), dtype, DEVICE))


def test_the_comparison_fails_on_a_wrong_kernel():
    def wrong(visible, thermal):
        low, edges = kernels.haar_split(visible, thermal)
        return low, edges * (1 if visible.dtype == torch.float64 else 1.01)

    assert cases.kernel_error(cases.Case(wrong, cases.haar_split(SHAPE, torch.float32, DEVICE).inputs)) > 0.009
    assert cases.error_ratio(torch.tensor([torch.nan]), torch.ones(1)) == torch.inf
