import numpy as np
import pytest
import torch

from rgbtdet import kernels
from rgbtdet.bench import cases

from helpers import CPU, DEVICE, DTYPES, ON_GPU, array, assert_matches_reference, relaid

pytestmark = pytest.mark.usefixtures("poisoned")
both = pytest.mark.parametrize("make", [cases.haar_split, cases.haar_merge])


@pytest.mark.parametrize("size", [(6, 8), (5, 7), (1, 1)])
def test_references_are_equations_1_to_4_by_pywavelets(size):
    pywt = pytest.importorskip("pywt")
    visible, thermal = cases.haar_split((2, 3, *size), torch.float64, CPU).inputs
    ll, (lh, hl, hh) = pywt.dwt2(array(visible), "haar", mode="constant")
    low, edges = kernels.haar_split(visible, thermal)
    np.testing.assert_allclose(array(low), np.hstack([pywt.dwt2(array(thermal), "haar", mode="constant")[0], ll]))
    np.testing.assert_allclose(array(edges), np.hstack([lh, hl]), atol=1e-12)

    _, band, gate = cases.haar_merge((2, 3, *size), torch.float64, CPU).inputs
    enhanced = array(band) + array(band) / (1 + np.exp(-array(gate)))
    expected = pywt.idwt2((enhanced, (lh, hl, hh)), "haar")[..., : size[0], : size[1]]
    np.testing.assert_allclose(array(kernels.haar_merge(visible, band, gate)), expected)


@both
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(2, 5, 7, 9), (1, 136, 6, 7), (1, 3, 1, 4)])
def test_odd_sizes(make, shape, dtype):
    assert_matches_reference(make(shape, DTYPES[dtype], DEVICE))


@both
@pytest.mark.parametrize("layout", ["contiguous", "sliced"])
def test_other_layouts(make, layout):
    assert_matches_reference(relaid(make((2, 6, 5, 8), torch.float32, DEVICE), layout))


@pytest.mark.skipif(not ON_GPU, reason="needs 4 GB on a GPU")
def test_batch_offsets_past_int32():
    case = cases.haar_split((3, 16, 4, 4), torch.float16, DEVICE)
    far = torch.zeros(2**31 + 256, dtype=torch.float16, device=DEVICE).as_strided((3, 16, 4, 4), (2**30, 1, 64, 16))
    case.inputs[0] = far.copy_(case.inputs[0].detach()).requires_grad_()
    assert_matches_reference(case)


def test_mismatched_shapes_are_refused():
    x = torch.zeros(1, 2, 4, 4)
    with pytest.raises(ValueError, match="differ in shape"):
        kernels.haar_split(x, x[..., :3])
    with pytest.raises(ValueError, match="must be"):
        kernels.haar_merge(x, x, x)
