from dataclasses import replace

import pytest
import torch

from rgbtdet import InputError
from rgbtdet.bench.cost import cost
from rgbtdet.bench.inputs import random_frames, random_model, scene_batches
from rgbtdet.data.batches import Frames
from rgbtdet.model.config import PRESETS, ModelConfig
from rgbtdet.model.detector import Detector
from rgbtdet.model.losses import losses

from helpers import CPU, small


def take_a_step(config, pretrained=False):
    """With a batch of one. Every trainable parameter must take part."""
    model = Detector(config)
    model.freeze(pretrained)
    [(frames, targets)] = scene_batches(config, 1, 1, CPU)
    loss = sum(losses(model(frames), targets, config).values())
    loss.backward()
    assert loss.isfinite()
    assert [name for name, p in model.named_parameters() if p.requires_grad and p.grad is None] == []
    return model


@pytest.mark.parametrize("modality", ["both", "thermal", "visible"])
@pytest.mark.parametrize("name", PRESETS)
def test_every_preset_trains_on_either_view_at_an_odd_size(name, modality):
    model = take_a_step(small(name, modality=modality, size=(75, 67), strides=PRESETS[name].strides))
    assert tuple(model.streams) == model.config.views


@pytest.mark.parametrize(
    "backbone",
    ["mobilenetv4_conv_small", "efficientnet_b0", "convnext_atto", "swin_tiny_patch4_window7_224", "test_mambaout"],
)
def test_timm_backbones(backbone):
    model = take_a_step(small("coxnet", backbone=backbone, strides=(4, 8, 16)), pretrained=True)
    first = {view: next(stream.backbone.parameters()).requires_grad for view, stream in model.streams.items()}
    assert first == {"visible": False, "thermal": True}


@pytest.mark.parametrize(
    ("backbone", "cause"),
    [("resnet5000", "has no backbone"), ("hf-hub:timm/resnet18", "has no backbone"), ("test_vit", "feature pyramid")],
)
def test_unusable_backbones_are_refused(backbone, cause):
    with pytest.raises(InputError, match=cause):
        Detector(small("baseline", backbone=backbone))


def test_pretrained_backbones_keep_their_statistics_and_the_visible_first_stage():
    model = take_a_step(small("baseline", backbone="resnet18"), pretrained=True).train()
    frozen = {".".join(name.split(".")[1:5]) for name, p in model.named_parameters() if not p.requires_grad}
    assert frozen == {f"visible.backbone.net.{part}" for part in ("conv1", "bn1", "layer1")}
    norms = [module for module in model.streams.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    assert not any(norm.training or norm.running_mean.any() for norm in norms)


@pytest.mark.parametrize("name", PRESETS)
def test_a_frame_does_not_depend_on_its_batch(name):
    model = random_model(small(name))
    frames = random_frames(model.config, 3, CPU)
    frames.thermal[0] //= 8
    frames.extent[2] = torch.tensor([50, 40])
    together = model(frames).head
    for i in range(3):
        alone = model(Frames(*(x[i : i + 1] for x in frames))).head
        torch.testing.assert_close(alone.logits[0], together.logits[i], atol=1e-4, rtol=0)
        torch.testing.assert_close(alone.boxes[0], together.boxes[i], atol=1e-3, rtol=0)


@pytest.mark.parametrize("modality", ["both", "thermal"])
@pytest.mark.parametrize("name", ["qa2fdet", "hybrid"])
def test_features_stay_channels_last(name, modality):
    """The kernels' loads are coalesced in that format, and convolutions need no copy."""
    model, planar = Detector(small(name, modality=modality)).to(memory_format=torch.channels_last), []
    for path, layer in model.named_modules():

        def note(layer, inputs, output, path=path):
            if any(x.shape[1] > 3 and x.stride(1) != 1 and x[0, 0].numel() > 1 for x in (*inputs, output)):
                planar.append(path)

        if isinstance(layer, torch.nn.Conv2d):
            layer.register_forward_hook(note)
    model(random_frames(model.config, 2, CPU))
    assert planar == []


def test_input_is_normalised_and_then_padded_with_zeros():
    stream = Detector(small("baseline")).streams["visible"]
    image = stream.normalise(torch.full((1, 3, 40, 70), 255, dtype=torch.uint8), torch.tensor([[60, 30]]))
    expected = torch.zeros(1, 3, 64, 96)
    expected[..., :30, :60] = torch.tensor([0.515 / 0.229, 0.544 / 0.224, 0.594 / 0.225]).view(3, 1, 1)
    torch.testing.assert_close(image, expected)


def test_boxes_stay_float32_under_autocast():
    model = Detector(small("qa2fdet", size=(640, 64))).eval()
    with torch.autocast("cpu", torch.bfloat16):
        boxes = model(random_frames(model.config, 1, CPU)).head.boxes
    assert boxes.dtype == torch.float32
    assert not torch.equal(boxes, boxes.bfloat16().float())


def test_coxnet_has_the_papers_size():
    figures = cost(PRESETS["coxnet"])
    assert figures["parameters"] == pytest.approx(71.11e6, rel=0.02)
    assert figures["gmacs"] == pytest.approx(2 * 51.27, rel=0.03)
    for key in ("parameters", "gmacs", "gflops"):
        assert sum(module[key] for module in figures["modules"].values()) == pytest.approx(figures[key])


@pytest.mark.parametrize("change", [{"channels": 12}, {"size": (8, 8)}, {"strides": (8, 32, 64)}, {"head": "yolo"}])
def test_impossible_configs_are_refused(change):
    with pytest.raises(InputError, match=next(iter(change))):
        replace(ModelConfig(), **change)
