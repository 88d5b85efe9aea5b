import pytest
import torch
import torch.nn.functional as F

from rgbtdet.bench.cases import TOLERANCE, error_ratio
from rgbtdet.kernels.fused_conv import fused_conv

from helpers import DEVICE, DTYPES


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("size", "stride"), [(1, 1), (3, 1), (3, 2)])
@pytest.mark.parametrize("ending", ["bias", "relu", "residual"])
def test_it_is_a_convolution_with_its_ending(dtype, size, stride, ending):
    def random(*shape):
        return torch.randn(shape, device=DEVICE).to(DTYPES[dtype], memory_format=torch.channels_last)

    x, weight, bias = random(2, 32, 15, 20), random(64, 32, size, size), random(1, 64, 1, 1).flatten()
    geometry = ([stride] * 2, [size // 2] * 2, [1, 1], 1)
    expected = F.conv2d(x.double(), weight.double(), bias.double(), *geometry)
    residual = random(*expected.shape) if ending == "residual" else None
    expected = expected if ending == "bias" else (expected + (0 if residual is None else residual)).relu()
    random(*expected.shape).fill_(torch.nan)  # The output takes this memory, and PyTorch hands it to cuDNN as an input.
    actual = fused_conv(x, weight, bias, residual, ending != "bias", *geometry)
    assert error_ratio(actual, expected) < max(TOLERANCE[x.dtype], 1e-3)  # Float32 convolutions use TF32.
