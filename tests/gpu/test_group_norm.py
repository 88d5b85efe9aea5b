import numpy as np
import pytest
import torch

from rgbtdet.bench import cases

from helpers import CPU, DEVICE, DTYPES, array, assert_matches_reference, relaid

pytestmark = pytest.mark.usefixtures("poisoned")


def test_the_reference_standardises_each_group_of_each_image():
    case = cases.group_norm_relu((2, 6, 3, 5), torch.float64, CPU, groups=3)
    x, weight, bias = map(array, case.inputs)
    groups = x.reshape(2, 3, -1)
    normed = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 1e-5)
    expected = np.maximum(normed.reshape(x.shape) * weight[:, None, None] + bias[:, None, None], 0)
    np.testing.assert_allclose(array(case()[0]), expected, atol=1e-12)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("shape", "groups"), [((2, 15, 7, 9), 3), ((1, 256, 5, 7), 32), ((2, 8, 1, 1), 1)])
def test_odd_sizes(shape, groups, dtype):
    assert_matches_reference(cases.group_norm_relu(shape, DTYPES[dtype], DEVICE, groups))


def test_runs_of_several_tiles():
    assert_matches_reference(cases.group_norm_relu((1, 1024, 17, 19), torch.float32, DEVICE, 32))


@pytest.mark.parametrize("layout", ["contiguous", "sliced"])
def test_other_layouts(layout):
    assert_matches_reference(relaid(cases.group_norm_relu((2, 6, 5, 8), torch.float32, DEVICE, 2), layout))


def test_a_large_mean_does_not_cancel_the_variance():
    case = cases.group_norm_relu((1, 16, 9, 9), torch.float32, DEVICE)
    case.inputs[0] = (case.inputs[0].detach() + 300).requires_grad_()
    assert_matches_reference(case)


def test_groups_that_do_not_divide_are_refused():
    with pytest.raises(ValueError, match="do not fit"):
        cases.group_norm_relu((1, 6, 2, 2), torch.float32, CPU, groups=4)()
