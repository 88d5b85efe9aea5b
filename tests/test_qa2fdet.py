"""QA²FDet's equations, each against a NumPy transcription of the paper. Eq. 1-4 are in gpu/test_dct_pool.py."""

import numpy as np
import oracle
import pytest
import torch
from oracle import conv, gelu, layer_norm, maps, randomised, relu, same
from scipy.special import expit, softmax

from rgbtdet.model.ccm import CCM
from rgbtdet.model.coding import Deltas
from rgbtdet.model.pgf import PGF, quality_weights
from rgbtdet.model.qpe import QPE
from rgbtdet.model.sde import SDE, DetailGate, Refinement

from helpers import array, small


def test_equations_5_to_7_gate_by_detail_and_semantics():
    gate = randomised(DetailGate(3, 4, factor=4, semantic=True))
    f, detail, deep = maps((4, 7, 6), (3, 7, 6), (4, 2, 2))
    semantic = relu(oracle.batch_norm(conv(deep, gate.phi[0]), gate.phi[1]))
    upsampled = np.kron(semantic, np.ones((4, 4)))[:, :7, :6]
    same(gate, (f, detail, deep), f * expit(upsampled + np.apply_along_axis(oracle.linear, 0, detail, gate.lift)))


@pytest.mark.parametrize("size", [(8, 16), (10, 11)])
def test_equations_8_and_9_refine_within_windows(size):
    refine = randomised(Refinement(8))
    [f] = maps((8, *size))
    q, k, v = conv(f, refine.attention.qkv).reshape(3, 4, 2, *size)
    attended = np.zeros_like(q)
    for head, y, x in np.ndindex(4, *size):
        window = np.s_[head, :, y // 8 * 8 : y // 8 * 8 + 8, x // 8 * 8 : x // 8 * 8 + 8]
        weights = softmax(q[head, :, y, x] @ k[window].reshape(2, -1) / np.sqrt(2))
        attended[head, :, y, x] = v[window].reshape(2, -1) @ weights
    z = layer_norm(f + conv(attended.reshape(f.shape), refine.attention.out), refine.norm)
    branches = conv(conv(z, refine.expand), refine.depthwise)
    same(refine, (f,), z + conv(branches[:16] * gelu(branches[16:]), refine.compress))


def test_sde_changes_the_two_finest_levels_and_keeps_gamma_in_range():
    sde = SDE(small("qa2fdet"), image_channels=1, finest_stride=8)
    levels = [torch.randn(2, 16, 64 // stride, 96 // stride) for stride in (8, 16, 32, 64)]
    enhanced = sde(torch.randn(2, 1, 64, 96), levels)
    assert [torch.equal(a, b) for a, b in zip(levels, enhanced, strict=True)] == [False, False, True, True]
    assert sde.gamma == 0.5
    sde.gamma_logit.data.fill_(-9)
    assert 0 < sde.gamma < 1


@pytest.mark.parametrize(("size", "b"), [((12, 12), 4), ((9, 14), 4), ((5, 3), 2), ((2, 3), 4)])
def test_equations_10_to_14_attend_across_windows(size, b):
    ccm = randomised(CCM(6, b))
    visible, thermal = maps((6, *size), (6, *size))
    x_v, x_t = gelu(conv(visible, ccm.adapt_visible[0])), gelu(conv(thermal, ccm.adapt_thermal[0]))
    q, k, v = conv(x_t, ccm.query), conv(x_v, ccm.key), conv(x_v, ccm.value)  # Projected first, as printed.
    attended = np.zeros_like(v)
    for y, x in np.ndindex(*size):
        top, left = y // b * b, x // b * b
        steps = [(i, j) for i in (-b, 0, b) for j in (-b, 0, b) if 0 <= top + i < size[0] and 0 <= left + j < size[1]]
        query = q[:, top : top + b, left : left + b].mean((1, 2))
        keys = [k[:, top + i : top + i + b, left + j : left + j + b].mean((1, 2)) for i, j in steps]
        for weight, (i, j) in zip(softmax(keys @ query / np.sqrt(6)), steps, strict=True):
            if y + i < size[0] and x + j < size[1]:
                attended[:, y, x] += weight * v[:, y + i, x + j]
    same(ccm, (visible, thermal), layer_norm(x_v + attended, ccm.norm))


def test_equations_15_and_16_estimate_quality():
    qpe = randomised(QPE(4, 2, Deltas()))
    [f] = maps((4, 5, 6))
    classes, boxes = conv(f, qpe.classify), conv(f, qpe.regress)
    expected = classes, boxes, expit(conv(np.concatenate([boxes, classes]), qpe.quality))
    for actual, wanted in zip(qpe(torch.tensor(f)[None]), expected, strict=True):
        np.testing.assert_allclose(array(actual[0]), wanted, atol=1e-6)


def test_equation_17_normalises_each_image_over_both_maps():
    visible = torch.tensor([[0.2, 0.4], [0.5, 0.5]]).view(2, 1, 1, 2)
    thermal = torch.tensor([[0.6, 1.0], [0.5, 0.5]]).view(2, 1, 1, 2)
    weights = torch.cat(quality_weights(visible, thermal), -1).flatten(1)
    np.testing.assert_allclose(weights, [[0, 0.25, 0.5, 1], [0, 0, 0, 0]], atol=1e-5)


@pytest.mark.parametrize(("quality", "difference"), [(True, True), (True, False), (False, True)])
def test_equations_18_to_22_gate_both_views(quality, difference):
    pgf = randomised(PGF(8, quality, difference))
    *features, q_visible, q_thermal = maps((8, 5, 6), (8, 5, 6), (1, 5, 6), (1, 5, 6))
    priors = np.stack([q_visible, q_thermal])
    w_q = (priors - priors.min()) / np.ptp(priors)

    def denoised(f, module):
        first, _, second = module.channel
        pooled = (oracle.linear(relu(oracle.linear(x, first)), second) for x in (f.mean((1, 2)), f.max((1, 2))))
        f = f * expit(sum(pooled))[:, None, None]
        return f * expit(conv(np.stack([f.mean(0), f.max(0)]), module.spatial))

    gated = []
    for m, gate in enumerate(pgf.gates):
        cue = np.zeros((8, 5, 6)) + quality * w_q[m]
        if difference:
            own, other = (denoised(features[i], pgf.denoise[i]) for i in (m, 1 - m))
            cue += expit(conv(np.concatenate([own, own - other]), gate.phi))
        w = 2 * expit(conv(relu(conv(cue, gate.mlp[0])), gate.mlp[2])) - 1
        gated.append(features[m] * np.exp(w))
    same(pgf, (*features, q_visible, q_thermal), conv(np.concatenate(gated), pgf.merge.mix))
