"""Train a digit classifier with DecoupledNoise in a torchvision pipeline."""

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import v2

from normaug import DecoupledNoise


class DigitsDataset(Dataset):
    def __init__(self, subset: slice, noise: nn.Module) -> None:
        digits = load_digits()
        self.images = (digits.images[subset] / 16).astype(np.float32)
        self.labels = digits.target[subset]
        # Add noise before Normalize, while the values are still in [0, 1].
        self.transform = v2.Compose([v2.ToImage(), noise, v2.Normalize([0.3], [0.4])])

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.transform(self.images[index], self.labels[index])


def main() -> None:
    torch.manual_seed(0)
    loader = DataLoader(DigitsDataset(slice(1500), DecoupledNoise(sigma=0.2)), 50, shuffle=True)
    network = nn.Sequential(nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Flatten(), nn.Linear(32 * 36, 10))
    optimizer = torch.optim.Adam(network.parameters(), 3e-3)
    for _ in range(5):
        for images, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(images), labels).backward()
            optimizer.step()

    for name, noise in {"clean": v2.Identity(), "noisy": v2.GaussianNoise(sigma=0.3)}.items():
        images, labels = next(iter(DataLoader(DigitsDataset(slice(1500, None), noise), 300)))
        print(f"{name} accuracy: {(network(images).argmax(1) == labels).float().mean():.3f}")


if __name__ == "__main__":
    main()
