"""MobileNetV3-Large (Howard et al. 2019) for grayscale images, with the tensor names of timm's checkpoints."""

from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.functional import hardsigmoid, hardswish, relu


class _BlockSpec(NamedTuple):
    kernel_size: int
    expanded_width: int
    output_width: int
    stride: int
    squeezed_width: int  # 0 for a block without squeeze-and-excitation


_STEM_WIDTH = 16
_OUTPUT_WIDTH = 960
_RELU_STAGE_COUNT = 2  # the later stages use hard swish
_STAGES = [
    [_BlockSpec(3, 64, 24, 2, 0), _BlockSpec(3, 72, 24, 1, 0)],
    [_BlockSpec(5, 72, 40, 2, 24), _BlockSpec(5, 120, 40, 1, 32), _BlockSpec(5, 120, 40, 1, 32)],
    [_BlockSpec(3, 240, 80, 2, 0), _BlockSpec(3, 200, 80, 1, 0), *[_BlockSpec(3, 184, 80, 1, 0)] * 2],
    [_BlockSpec(3, 480, 112, 1, 120), _BlockSpec(3, 672, 112, 1, 168)],
    [_BlockSpec(5, 672, 160, 2, 168), *[_BlockSpec(5, 960, 160, 1, 240)] * 2],
]


class MobileNetBackbone(nn.Module):
    """Maps pixels to feature maps at 1/16 and 1/32 of their size."""

    widths = (_STAGES[-2][-1].output_width, _OUTPUT_WIDTH)

    def __init__(self) -> None:
        super().__init__()
        self.conv_stem = _make_convolution(1, _STEM_WIDTH, kernel_size=3, stride=2)
        self.bn1 = nn.BatchNorm2d(_STEM_WIDTH)
        stages = [nn.Sequential(_SeparableBlock(_STEM_WIDTH))]
        width = _STEM_WIDTH
        for index, specs in enumerate(_STAGES):
            stages.append(nn.Sequential())
            for spec in specs:
                stages[-1].append(_InvertedResidual(width, spec, uses_relu=index < _RELU_STAGE_COUNT))
                width = spec.output_width
        self.blocks = nn.Sequential(*stages, nn.Sequential(_OutputBlock(width)))

    def forward(self, pixel_values: Tensor) -> tuple[Tensor, Tensor]:
        fine = self.blocks[:-2](hardswish(self.bn1(self.conv_stem(pixel_values))))
        return fine, self.blocks[-2:](fine)


def _make_convolution(
    input_width: int, output_width: int, kernel_size: int = 1, stride: int = 1, groups: int = 1
) -> nn.Conv2d:
    return nn.Conv2d(input_width, output_width, kernel_size, stride, kernel_size // 2, groups=groups, bias=False)


class _SeparableBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv_dw, self.bn1 = _make_convolution(width, width, kernel_size=3, groups=width), nn.BatchNorm2d(width)
        self.conv_pw, self.bn2 = _make_convolution(width, width), nn.BatchNorm2d(width)

    def forward(self, features: Tensor) -> Tensor:
        change: Tensor = self.bn2(self.conv_pw(relu(self.bn1(self.conv_dw(features)), inplace=True)))
        return features + change


class _InvertedResidual(nn.Module):
    def __init__(self, input_width: int, spec: _BlockSpec, uses_relu: bool) -> None:
        super().__init__()
        width = spec.expanded_width
        self.activation = nn.ReLU(inplace=True) if uses_relu else nn.Hardswish()
        self.conv_pw, self.bn1 = _make_convolution(input_width, width), nn.BatchNorm2d(width)
        self.conv_dw = _make_convolution(width, width, spec.kernel_size, spec.stride, groups=width)
        self.bn2 = nn.BatchNorm2d(width)
        self.se = _SqueezeExcitation(width, spec.squeezed_width) if spec.squeezed_width else nn.Identity()
        self.conv_pwl, self.bn3 = _make_convolution(width, spec.output_width), nn.BatchNorm2d(spec.output_width)
        self.has_shortcut = spec.stride == 1 and input_width == spec.output_width

    def forward(self, features: Tensor) -> Tensor:
        expanded = self.activation(self.bn1(self.conv_pw(features)))
        filtered = self.se(self.activation(self.bn2(self.conv_dw(expanded))))
        projected: Tensor = self.bn3(self.conv_pwl(filtered))
        return features + projected if self.has_shortcut else projected


class _SqueezeExcitation(nn.Module):
    def __init__(self, width: int, squeezed_width: int) -> None:
        super().__init__()
        self.conv_reduce = nn.Conv2d(width, squeezed_width, 1)
        self.conv_expand = nn.Conv2d(squeezed_width, width, 1)

    def forward(self, features: Tensor) -> Tensor:
        return features * hardsigmoid(self.conv_expand(relu(self.conv_reduce(features.mean((2, 3), keepdim=True)))))


class _OutputBlock(nn.Module):
    def __init__(self, input_width: int) -> None:
        super().__init__()
        self.conv, self.bn1 = _make_convolution(input_width, _OUTPUT_WIDTH), nn.BatchNorm2d(_OUTPUT_WIDTH)

    def forward(self, features: Tensor) -> Tensor:
        return hardswish(self.bn1(self.conv(features)))
