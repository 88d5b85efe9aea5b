"""One view's stream: a timm backbone and a plain FPN."""

from collections.abc import Sequence
from typing import Any, Self

import timm
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ..data.errors import InputError
from .layers import enlarged, normed

DEEPEST_STAGE = 32  # Coarser levels are convolutions on the FPN's last output.


def has_fixed_size(backbone: str) -> bool:
    return bool(timm.get_pretrained_cfg_value(backbone, "fixed_input_size"))


class Backbone(nn.Module):
    """The stages of a timm network that have the given strides."""

    def __init__(
        self, name: str, channels: int, strides: Sequence[int], size: tuple[int, int], pretrained: bool
    ) -> None:
        super().__init__()
        if ":" in name or not timm.is_model(name):
            raise InputError(f"timm has no backbone '{name}': try resnet50, resnet18 or mobilenetv4_conv_small")
        options: dict[str, Any] = {"features_only": True, "in_chans": channels}
        self.blank_shape = (2, channels, 64, 64)
        try:
            if has_fixed_size(name):
                options["img_size"] = size[::-1]
                self.blank_shape = (2, channels, size[1], size[0])
            with torch.device("meta"):
                stages = timm.create_model(name, **options).feature_info.get_dicts()  # type: ignore[union-attr, operator]
        except (AssertionError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(f"timm cannot make a pyramid of '{name}' ({error}): choose another backbone") from error
        index = {stage["reduction"]: stage["index"] for stage in stages}
        if not index.keys() >= set(strides):
            raise InputError(
                f"'{name}' has features at strides {list(index)}, and this model needs {list(strides)}: "
                "choose a backbone with a feature pyramid, such as resnet50"
            )
        # The stride-4 stage is always among the outputs: `freeze` finds the stem by it.
        taken = sorted({4, *strides} & index.keys())
        try:
            self.net: Any = timm.create_model(name, pretrained, out_indices=[index[s] for s in taken], **options)
        except (OSError, RuntimeError) as error:
            if not pretrained:
                raise
            raise InputError(
                f"pretrained weights for '{name}' could not be fetched ({str(error).splitlines()[0]}): "
                "connect to huggingface.co, or pass --no-pretrained"
            ) from error
        self.strides, self.taken = strides, taken
        self.widths = [stages[index[stride]]["num_chs"] for stride in strides]
        self.channels_trail = str(getattr(self.net, "output_fmt", "")).endswith("NHWC")
        self.frozen_statistics = False

    def forward(self, image: Tensor) -> list[Tensor]:
        features = self.net(image)[-len(self.strides) :]
        return [x.permute(0, 3, 1, 2) for x in features] if self.channels_trail else features

    def freeze(self, statistics: bool, stem: bool) -> None:
        """Freeze what no output depends on and, if asked, batch-norm statistics and all up to stride 4."""
        training = self.training
        self.eval().requires_grad_()
        parameters = list(self.parameters())
        with torch.enable_grad():
            features = self.net(parameters[0].new_zeros(self.blank_shape))
        trainable = _leaves(features) - (_leaves(features[:1]) if stem and self.taken[0] == 4 else set())
        for parameter in parameters:
            parameter.requires_grad_(parameter in trainable)
        self.frozen_statistics = statistics
        self.train(training)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self.modules():
            if self.frozen_statistics and isinstance(module, _BatchNorm):
                module.eval()
        return self


def _leaves(outputs: Sequence[Tensor]) -> set[Tensor]:
    """The parameters that `outputs` were computed from."""
    pending, seen = [x.grad_fn for x in outputs], set()
    while pending:
        if (node := pending.pop()) and node not in seen:
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}


class FPN(nn.Module):
    """With `norm`, which is ours, both views' levels have one scale whatever their backbones', so neither drowns."""

    def __init__(self, widths: Sequence[int], channels: int, levels: int, norm: bool = False) -> None:
        super().__init__()

        def layer(inputs: int, size: int, stride: int = 1) -> nn.Module:
            plain = nn.Conv2d(inputs, channels, size, stride, size // 2, bias=not norm)
            nn.init.xavier_uniform_(plain.weight)
            if plain.bias is not None:
                nn.init.zeros_(plain.bias)
            return normed(plain) if norm else plain

        self.lateral = nn.ModuleList(layer(width, 1) for width in widths)
        self.smooth = nn.ModuleList(layer(channels, 3) for _ in widths)
        self.extra = nn.ModuleList(layer(channels, 3, 2) for _ in range(levels - len(widths)))

    def forward(self, stages: Sequence[Tensor]) -> list[Tensor]:
        merged = [lateral(x) for lateral, x in zip(self.lateral, stages, strict=True)]
        for level in reversed(range(len(merged) - 1)):
            merged[level] = merged[level] + enlarged(merged[level + 1], 2, merged[level])
        levels = [smooth(x) for smooth, x in zip(self.smooth, merged, strict=True)]
        for extra in self.extra:
            levels.append(extra(levels[-1]))
        return levels
