"""Network architectures: a denoiser and two classifiers."""

from collections.abc import Mapping
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional


class Denoiser(nn.Module):
    """A two-level U-Net that operates on 2×2 pixel-unshuffled images.

    With `bias=False` it is scale-equivariant, so it generalizes to unseen noise levels (Mohan et
    al. 2020).
    """

    def __init__(
        self, channel_count: int, width: int, block_count: int, coarse_block_count: int, bias: bool
    ) -> None:
        super().__init__()

        def make_stage(feature_count: int, block_count: int) -> nn.Sequential:
            return nn.Sequential(*(_ResidualBlock(feature_count, bias) for _ in range(block_count)))

        self.channel_count = channel_count
        # Input pixels farther than this from an output pixel do not affect it.
        self.receptive_radius = 8 * (block_count + coarse_block_count + 1)
        self.input_center = 0.5 if bias else 0.0
        self.head = nn.Conv2d(4 * channel_count, width, 3, padding=1, bias=bias)
        self.encode = make_stage(width, block_count)
        self.coarse = nn.Sequential(
            nn.Conv2d(width, 2 * width, 2, stride=2, bias=bias),
            make_stage(2 * width, coarse_block_count),
            nn.ConvTranspose2d(2 * width, width, 2, stride=2, bias=bias),
        )
        self.decode = make_stage(width, block_count)
        self.tail = nn.Conv2d(width, 4 * channel_count, 3, padding=1, bias=bias)
        for parameter in self.tail.parameters():  # initialize the network to the identity
            nn.init.zeros_(parameter)

    @classmethod
    def from_weights(cls, weights: Mapping[str, Tensor]) -> Self:
        """Build a network from the state dict `weights`, inferring the architecture from it."""
        width, grouped_channels, _, _ = weights["head.weight"].shape
        block_count, coarse_block_count = (
            sum(name.startswith(stage) and name.endswith("first.weight") for name in weights)
            for stage in ("encode", "coarse")
        )
        network = cls(
            grouped_channels // 4, width, block_count, coarse_block_count, "head.bias" in weights
        )
        network.load_state_dict(weights)
        return network

    def forward(self, noisy: Tensor) -> Tensor:
        height, width = noisy.shape[-2:]
        x = self.encode(self.head(_unshuffle_pixels(4 * (noisy - self.input_center))))
        x = self.tail(self.decode(x + self.coarse(x)))
        return noisy + functional.pixel_shuffle(x.float(), 2)[..., :height, :width] / 4


class _ResidualBlock(nn.Module):
    def __init__(self, feature_count: int, bias: bool) -> None:
        super().__init__()
        self.first = nn.Conv2d(feature_count, feature_count, 3, padding=1, bias=bias)
        self.second = nn.Conv2d(feature_count, feature_count, 3, padding=1, bias=bias)
        self.second.weight.data *= 0.1

    def forward(self, x: Tensor) -> Tensor:
        return x + self.second(self.first(x).relu_())


class SmallClassifier(nn.Module):
    """Four convolutions on 2×2 pixel-unshuffled images of any size."""

    def __init__(self, channel_count: int, class_count: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            _make_conv_block(4 * channel_count, 32, stride=1),
            _make_conv_block(32, 32, stride=1),
            _make_conv_block(32, 64, stride=2),
            _make_conv_block(64, 64, stride=1),
            nn.AdaptiveAvgPool2d(3),
            nn.Flatten(),
            nn.Linear(9 * 64, class_count),
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.layers(_unshuffle_pixels(2 * images - 1))


def _make_conv_block(in_channels: int, out_channels: int, stride: int) -> nn.Sequential:
    convolution = nn.Conv2d(in_channels, out_channels, 3, stride, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))


class ResidualClassifier(nn.Module):
    """Seven convolutions, based on airbench (Jordan 2024), that train on CIFAR-10 in minutes."""

    def __init__(self, channel_count: int, class_count: int) -> None:
        super().__init__()
        # No padding: the stages then see sizes 31, 15 and 7, which cuts the cost by 20%.
        self.stem = nn.Conv2d(channel_count, 16, 2)
        self.stages = nn.Sequential(
            _DownsamplingStage(16, 32), _DownsamplingStage(32, 96), _DownsamplingStage(96, 192)
        )
        self.head = nn.Linear(192, class_count, bias=False)

    def forward(self, images: Tensor) -> Tensor:
        x = (4 * (images - 0.5)).contiguous(memory_format=torch.channels_last)
        x = self.stages(functional.gelu(self.stem(x)))
        return self.head(functional.adaptive_max_pool2d(x, 1).flatten(1)).float() / 4


class _DownsamplingStage(nn.Module):
    """Downsamples by 2, then applies a residual convolution."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False)
        self.first_norm = nn.BatchNorm2d(out_channels)
        self.second = nn.Conv2d(out_channels, out_channels, 3, padding=1, bias=False)
        self.second_norm = nn.BatchNorm2d(out_channels)
        nn.init.dirac_(self.first.weight[:in_channels])  # initialize these filters to the identity

    def forward(self, x: Tensor) -> Tensor:
        x = functional.gelu(self.first_norm(functional.max_pool2d(self.first(x), 2)))
        return x + functional.gelu(self.second_norm(self.second(x)))


def _unshuffle_pixels(images: Tensor) -> Tensor:
    """Pixel-unshuffle `images` by 2 into channels-last, the fastest layout on the CPU."""
    height, width = images.shape[-2:]
    if height % 4 or width % 4:
        images = functional.pad(images, (0, -width % 4, 0, -height % 4), mode="reflect")
    return functional.pixel_unshuffle(images, 2).contiguous(memory_format=torch.channels_last)
