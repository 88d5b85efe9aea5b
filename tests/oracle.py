"""Layers in NumPy on one (C, H, W) map, for writing out the papers' equations without PyTorch."""

import numpy as np
import torch
from scipy.signal import correlate2d
from scipy.special import erf

from helpers import array


def randomised(module):
    """In float64 and evaluation mode, with no weight or statistic left at a neutral value."""
    for name, x in module.double().state_dict().items():
        if x.is_floating_point():
            x.uniform_(0.5, 1.5) if name.endswith("running_var") else x.normal_(std=0.3)
    return module.eval()


def maps(*shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape) for shape in shapes]


def same(module, inputs, expected):
    actual = module(*(torch.tensor(x)[None] for x in inputs))
    np.testing.assert_allclose(array(actual[0]), expected, atol=1e-5)


def conv(x, layer, dilation=1):
    weight = array(layer.weight)
    size = (weight.shape[-1] - 1) * dilation + 1
    spread = np.zeros((*weight.shape[:2], size, size))
    spread[..., ::dilation, ::dilation] = weight
    x = np.pad(x, ((0, 0), (size // 2,) * 2, (size // 2,) * 2))
    depthwise = weight.shape[1] < len(x)
    out = [
        sum(correlate2d(plane, k, "valid") for plane, k in zip([x[o]] if depthwise else x, kernels, strict=True))
        for o, kernels in enumerate(spread)
    ]
    return np.array(out) + (0 if layer.bias is None else array(layer.bias)[:, None, None])


def linear(x, layer):
    return array(layer.weight) @ x + array(layer.bias)


def affine(x, layer):
    return x * array(layer.weight)[:, None, None] + array(layer.bias)[:, None, None]


def layer_norm(x, layer):
    return affine((x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5), layer)


def batch_norm(x, layer):
    mean, variance = (array(s)[:, None, None] for s in (layer.running_mean, layer.running_var))
    return affine((x - mean) / np.sqrt(variance + 1e-5), layer)


def relu(x):
    return np.maximum(x, 0)


def gelu(x):
    return x * (1 + erf(x / np.sqrt(2))) / 2
