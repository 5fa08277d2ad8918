"""Costs that per-call timing omits: peak memory, first-call latency and DataLoader throughput."""

import io
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable

import PIL.Image
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import v2

from harness.timing.calls import SIGMA, format_case_name
from harness.training import data
from normaug import DecoupledNoise

TensorTransform = Callable[[Tensor], Tensor]

TRANSFORMS: dict[str, Callable[[], TensorTransform]] = {
    "no noise": v2.Identity,
    "normaug": lambda: DecoupledNoise(SIGMA),
    # GaussianNoise is several times slower on the channels-last output of `ToImage`.
    "torchvision": lambda: v2.Compose([Tensor.contiguous, v2.GaussianNoise(sigma=SIGMA)]),
}
NOISE_LIBRARIES = ("normaug", "torchvision")


def measure_first_call() -> dict[str, float]:
    """Time the first call in new processes, with a cold and then a warm kernel cache."""
    with tempfile.TemporaryDirectory() as cache_directory:
        names = ("cold_first_image_seconds", "first_image_seconds")
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            return {name: pool.apply(_time_first_call, [cache_directory]) for name in names}


def _time_first_call(cache_directory: str) -> float:
    """Return the seconds that the first call takes after imports, using `cache_directory`."""
    os.environ["NUMBA_CACHE_DIR"] = cache_directory
    image = torch.zeros(3, 224, 224)
    start = time.perf_counter()
    DecoupledNoise()(image)
    return round(time.perf_counter() - start, 3)


def measure_peak_memory(device: torch.device) -> list[dict[str, str | float]]:
    """Return the peak megabytes that one call allocates on `device`, excluding its output."""
    if device.type == "cpu" and sys.platform != "linux":
        return []
    batch = torch.zeros(256, 3, 224, 224, device=device)
    images = {
        "": torch.zeros(3, 2160, 3840, dtype=torch.uint8, device=device),
        "batch": batch,
        "channels last": batch.contiguous(memory_format=torch.channels_last),
        "a crop": batch[..., 8:-8, 8:-8],
        "transposed": batch.mT,
    }
    rows: list[dict[str, str | float]] = []
    for note, image in images.items():
        extra = {
            name: _measure_peak_bytes(TRANSFORMS[name](), image) - image.nbytes
            for name in NOISE_LIBRARIES
        }
        sizes = {"output": image.nbytes, **extra}
        rows.append(
            {"name": format_case_name(image, note), **{k: round(v / 1e6) for k, v in sizes.items()}}
        )
    return rows


def _measure_peak_bytes(transform: TensorTransform, image: Tensor) -> int:
    transform(image[:1])  # triggers compilation
    if image.is_cuda:
        torch.cuda.reset_peak_memory_stats(image.device)
        before = torch.cuda.memory_allocated(image.device)
        transform(image)
        return torch.cuda.max_memory_allocated(image.device) - before

    def read_peak_rss() -> int:
        with open("/proc/self/status") as status:
            return next(1024 * int(line.split()[1]) for line in status if line.startswith("VmHWM"))

    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")  # resets the peak RSS to the current RSS
    before = read_peak_rss()
    output = transform(image)
    after = read_peak_rss()
    del output
    return after - before


class JpegDataset(Dataset):
    """JPEG decoding and standard ImageNet augmentation, followed by `noise`."""

    def __init__(self, noise: TensorTransform, length: int) -> None:
        file = io.BytesIO()
        with PIL.Image.open(data.get_bundled_files(["chelsea.png"])[0]) as image:
            image.save(file, "JPEG", quality=90)
        self.jpeg, self.length = file.getvalue(), length
        self.transform = v2.Compose(
            [v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), v2.ToImage(), noise]
        )

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.transform(PIL.Image.open(io.BytesIO(self.jpeg)))


def measure_data_loader(image_count: int, epoch_count: int = 3) -> dict[str, dict[str, float]]:
    """Return median throughput and latency over `epoch_count` epochs of `image_count` images.

    Each epoch starts two new workers.
    """
    loaders = {
        name: DataLoader(JpegDataset(make_transform(), image_count), batch_size=16, num_workers=2)
        for name, make_transform in TRANSFORMS.items()
    }
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in loaders}
    for _ in range(epoch_count):
        for name, loader in loaders.items():
            start = time.perf_counter()
            batch_times = [time.perf_counter() - start for _ in loader]
            times[name].append((batch_times[0], batch_times[-1]))
    return {
        name: {
            "images per second": round(
                image_count / statistics.median(last for _, last in epoch_times)
            ),
            "ms to an epoch's first batch": round(
                1e3 * statistics.median(t for t, _ in epoch_times)
            ),
        }
        for name, epoch_times in times.items()
    }
