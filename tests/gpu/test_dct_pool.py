import numpy as np
import pytest
import torch
from scipy.fft import dctn, idctn

from rgbtdet import kernels
from rgbtdet.bench import cases

from helpers import CPU, DEVICE, DTYPES, array, assert_matches_reference, relaid

pytestmark = pytest.mark.usefixtures("poisoned")


@pytest.mark.parametrize(("stride", "sharpness"), [(2, 1), (4, 8), (8, 1), (16, 1)])
def test_reference_is_equations_1_to_4_by_scipy(stride, sharpness):
    image = torch.randn(1, 1, 19, 27, dtype=torch.float64)
    padded = np.pad(array(image[0, 0]), ((0, 5), (0, 5)))
    rho = np.array([[np.hypot(u, v) / np.hypot(7, 7) for v in range(8)] for u in range(8)])
    mask = 1 / (1 + np.exp(-sharpness * (rho - 0.43)))
    for y in range(0, 24, 8):
        for x in range(0, 32, 8):
            block = padded[y : y + 8, x : x + 8]
            block[:] = idctn(mask * dctn(block, norm="ortho"), norm="ortho")
    detail = padded[:19, :27]
    expected = [
        [detail[y : y + stride, x : x + stride].max() for x in range(0, 27, stride)] for y in range(0, 19, stride)
    ]
    actual = kernels.dct_pool(image, torch.tensor(0.43, dtype=torch.float64), stride, sharpness)
    np.testing.assert_allclose(array(actual[0, 0]), expected, atol=1e-12)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("shape", "stride"), [((2, 3, 21, 35), 8), ((1, 1, 67, 70), 4), ((1, 1, 1, 1), 2), ((1, 2, 40, 17), 16)]
)
def test_odd_sizes(shape, stride, dtype):
    assert_matches_reference(cases.dct_pool(shape, DTYPES[dtype], DEVICE, stride))


@pytest.mark.parametrize("layout", ["contiguous", "sliced"])
def test_other_layouts(layout):
    assert_matches_reference(relaid(cases.dct_pool((2, 3, 13, 18), torch.float32, DEVICE), layout))


def test_flat_blocks_and_sharpness():
    """Every pixel of a flat block is its maximum; the gradient must count one of them."""
    case = cases.dct_pool((1, 1, 16, 16), torch.float32, DEVICE)
    case.inputs[0].fill_(-1.5)
    assert_matches_reference(cases.Case(lambda *x: kernels.dct_pool(*x, 8, sharpness=6.0), case.inputs))


def test_an_image_that_asks_for_a_gradient_gets_one():
    image, gamma = cases.dct_pool((1, 1, 8, 8), torch.float32, DEVICE).inputs
    with kernels.backend("triton"):
        kernels.dct_pool(image.requires_grad_(), gamma, 8).sum().backward()
    assert image.grad.abs().sum() > 0


def test_unknown_stride_is_refused():
    with pytest.raises(ValueError, match="stride"):
        cases.dct_pool((1, 1, 8, 8), torch.float32, CPU, stride=12)()
