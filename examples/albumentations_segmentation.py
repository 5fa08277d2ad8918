"""Train a segmentation network with an albumentations pipeline. Noise does not alter the mask."""

import albumentations as A
import numpy as np
import skimage
import torch
from torch import nn

from normaug.albumentations import DecoupledNoise


def main() -> None:
    torch.manual_seed(0)
    image = skimage.data.coins()
    markers = np.select([image < 30, image > 150], [1, 2])
    mask = (skimage.segmentation.watershed(skimage.filters.sobel(image), markers) == 2).astype("u1")
    augment = A.Compose(
        [A.RandomCrop(48, 48), A.HorizontalFlip(), DecoupledNoise(sigma=0.15)], seed=0
    )

    def sample_batch(rows: slice, batch_size: int) -> list[torch.Tensor]:
        samples = [augment(image=image[rows], mask=mask[rows]) for _ in range(batch_size)]
        images, masks = (np.stack([sample[key] for sample in samples]) for key in ("image", "mask"))
        return [torch.tensor(x[:, None]).float() for x in (images / 128 - 1, masks)]

    network = nn.Sequential(
        *(nn.Conv2d(1, 8, 5, padding=2), nn.ReLU()),
        nn.Conv2d(8, 1, 5, padding=4, dilation=2),
    )
    optimizer = torch.optim.Adam(network.parameters(), 1e-2)
    for _ in range(100):
        images, masks = sample_batch(slice(230), 8)
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(network(images), masks).backward()
        optimizer.step()

    images, masks = sample_batch(slice(230, None), 64)
    predicted, expected = network(images) > 0, masks > 0
    iou = (predicted & expected).sum() / (predicted | expected).sum()
    print(f"intersection over union on held-out coins: {iou:.3f}")


if __name__ == "__main__":
    main()
