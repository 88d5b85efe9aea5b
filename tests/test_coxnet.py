"""COXNet's fusion, against a NumPy transcription of the paper. Eq. 8-11 are in test_assign.py and test_losses.py."""

import numpy as np
import pytest
import pywt
import torch
from oracle import batch_norm, conv, gelu, layer_norm, linear, maps, randomised, relu, same
from scipy.ndimage import map_coordinates
from scipy.special import expit, softmax

from rgbtdet.model.aam import AAM
from rgbtdet.model.clfm import CLFM
from rgbtdet.model.dsr import DSR

from helpers import array, small


@pytest.mark.parametrize("size", [(6, 8), (5, 7)])
def test_equations_1_to_4_fuse_in_the_wavelet_domain(size):
    clfm = randomised(CLFM(small("coxnet", channels=8)))
    visible, thermal = maps((8, 3, 4), (8, *size))
    u = np.einsum("iyx,ioab->oyaxb", visible, array(clfm.deconv[0].weight)).reshape(8, 6, 8)
    u = relu(batch_norm(u, clfm.deconv[1]))[:, : size[0], : size[1]]
    ll_u, (lh, hl, hh) = pywt.dwt2(u, "haar", mode="constant")
    ll_t, _ = pywt.dwt2(thermal, "haar", mode="constant")
    low = relu(batch_norm(conv(np.concatenate([ll_t, ll_u]), clfm.low[0], dilation=2), clfm.low[1]))
    gate = expit(batch_norm(conv(np.concatenate([lh, hl]), clfm.gate[0]), clfm.gate[1]))
    same(clfm, (visible, thermal), pywt.idwt2((low * gate + low, (lh, hl, hh)), "haar")[:, : size[0], : size[1]])


def test_clfm_without_deconv_and_dwt_upsamples_and_adds():
    clfm = CLFM(small("coxnet", clfm="add", clfm_source="bilinear"))
    same(clfm, (np.array([[[0.0, 4.0]]]), np.full((1, 1, 3), 10.0)), [[[10, 11, 13]]])


def resampled(f, dx, dy):
    y, x = np.indices(f.shape[1:])
    return [map_coordinates(plane, [y + dy, x + dx], order=1, mode="nearest") for plane in f]


def test_equations_5_to_7_sample_the_visible_map_at_learned_offsets():
    aam = randomised(AAM(small("coxnet", channels=8, reach=2.0), level=2))
    visible, thermal = maps((8, 6, 7), (8, 6, 7))
    mix, depthwise, norm, _, out = aam.offsets.layers
    assert depthwise.kernel_size == (5, 5)
    hidden = gelu(layer_norm(conv(conv(np.concatenate([visible, thermal]), mix), depthwise), norm))
    same(aam, (visible, thermal), resampled(visible, *2 * np.tanh(conv(hidden, out))))


def test_the_similarity_transform_scales_and_turns_about_the_centre():
    aam = AAM(small("coxnet", channels=8, aam="similarity"), level=0).double()
    aam.offsets.layers[-1].bias.data = torch.tensor([0.5, -0.3, 0.2, 0.4]).double().atanh()
    visible, thermal = maps((8, 5, 7), (8, 5, 7))
    y, x = np.indices((5, 7))
    offset = (0.05 - 0.03j) * (x - 3 + 1j * (y - 2)) + 0.2 + 0.4j
    same(aam, (visible, thermal), resampled(visible, offset.real, offset.imag))


def test_the_fixed_grid_is_one_shift():
    aam = AAM(small("coxnet", aam="fixed"), level=0)
    aam.offsets.shift.data = torch.tensor([0.5, -0.25]).atanh()
    visible, thermal = maps((2, 4, 5), (2, 4, 5))
    same(aam, (visible, thermal), resampled(visible, 0.5, -0.25))


@pytest.mark.parametrize("kind", ["offsets", "similarity", "fixed"])
def test_alignment_starts_as_the_identity(kind):
    visible, thermal = maps((8, 4, 5), (8, 4, 5))
    same(AAM(small("coxnet", channels=8, aam=kind), level=0).double(), (visible, thermal), visible)


def test_dsr_weights_three_dilations():
    dsr = randomised(DSR(4))
    [y] = maps((4, 7, 8))
    branches = np.stack([conv(y, layer, dilation) for layer, dilation in zip(dsr.branches, (1, 2, 3), strict=True)])
    weights = softmax(linear(branches.mean((2, 3)).ravel(), dsr.gate).reshape(3, 16, 1, 1), axis=0)
    same(dsr, (y,), y + conv((weights * branches).sum(0), dsr.out))
