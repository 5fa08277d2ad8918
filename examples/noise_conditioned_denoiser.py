"""Train a denoiser conditioned on each image's noise level, which `return_level` provides."""

import skimage
import torch
from torch import Tensor, nn

from normaug import decoupled_noise


class ConditionalDenoiser(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(2, 16, 5, padding=2), nn.ReLU()),
            *(nn.Conv2d(16, 16, 3, padding=1), nn.ReLU()),
            nn.Conv2d(16, 1, 3, padding=1),
        )

    def forward(self, noisy: Tensor, level: Tensor) -> Tensor:
        level = level.view(-1, 1, 1, 1).expand_as(noisy)
        return noisy - level * self.layers(4 * torch.cat([noisy - 0.5, level], dim=1))


def compute_psnr(image: Tensor, clean: Tensor) -> float:
    return -10 * nn.functional.mse_loss(image, clean).log10().item()


def main() -> None:
    torch.manual_seed(0)
    image = torch.tensor(skimage.color.rgb2gray(skimage.data.astronaut())).float()
    patches = image.unfold(0, 32, 16).unfold(1, 32, 16).reshape(-1, 1, 32, 32)
    network = ConditionalDenoiser()
    optimizer = torch.optim.Adam(network.parameters(), 1e-2)
    for _ in range(200):
        clean = patches[torch.randint(len(patches), (8,))]
        noisy, level = decoupled_noise(clean, sigma=0.1, clip=False, return_level=True)
        optimizer.zero_grad()
        nn.functional.mse_loss(network(noisy, level), clean).backward()
        optimizer.step()

    clean = torch.tensor(skimage.data.camera())[None, None] / 255
    for sigma in (0.05, 0.1, 0.15):
        noisy, level = decoupled_noise(clean, sigma, "fixed", clip=False, return_level=True)
        noisy_psnr, denoised_psnr = (
            compute_psnr(noisy, clean),
            compute_psnr(network(noisy, level), clean),
        )
        print(f"level {sigma}: {noisy_psnr:.1f} dB noisy, {denoised_psnr:.1f} dB denoised")


if __name__ == "__main__":
    main()
