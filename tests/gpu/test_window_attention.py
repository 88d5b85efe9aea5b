import numpy as np
import pytest
import torch

from rgbtdet import kernels
from rgbtdet.bench import cases

from helpers import DEVICE, DTYPES, assert_matches_reference, relaid

pytestmark = pytest.mark.usefixtures("poisoned")


@pytest.mark.parametrize("dtype", DTYPES)
def test_odd_sizes(dtype):
    assert_matches_reference(cases.window_attention((2, 5, 9, 6), DTYPES[dtype], DEVICE))


@pytest.mark.parametrize(
    ("shape", "window"),
    [((1, 8, 5, 6), 2), ((1, 8, 4, 7), 3), ((1, 256, 3, 6), 4), ((1, 40, 9, 7), 8), ((1, 4, 20, 3), 16)],
)
def test_other_windows_and_widths(shape, window):
    assert_matches_reference(cases.window_attention(shape, torch.float32, DEVICE, window))


@pytest.mark.parametrize("layout", ["contiguous", "sliced"])
def test_other_layouts(layout):
    assert_matches_reference(relaid(cases.window_attention((2, 6, 3, 7), torch.float32, DEVICE), layout))


@pytest.mark.parametrize("backend", ["reference", "triton"])
def test_a_large_logit_picks_that_neighbour(backend):
    query, key = torch.full((1, 2, 1, 2), 100.0), torch.tensor([-100.0, 100.0]).expand(1, 2, 1, 2)
    value = torch.tensor([[[[1.0, 5.0]], [[3.0, 2.0]]]])
    inputs = (x.to(DEVICE) for x in (query, key, value, 0 * value, torch.ones(2), torch.zeros(2)))
    with kernels.backend(backend):
        out = kernels.window_attention(*inputs, window=1)
    np.testing.assert_allclose(out.cpu(), [[[[1, 1]], [[-1, -1]]]], atol=1e-4)  # LayerNorm of (5, 2), twice.


def test_mismatched_shapes_are_refused():
    inputs = cases.window_attention((1, 4, 8, 8), torch.float32, DEVICE).inputs
    with pytest.raises(ValueError, match="must have shapes"):
        kernels.window_attention(*inputs, window=2)
