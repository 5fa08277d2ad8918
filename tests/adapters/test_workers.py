"""Tests of the transforms in DataLoader workers. CI also runs them on AlbumentationsX."""

import os
import threading

import numpy as np
import pytest
import torch
from framework_cases import compute_levels
from torch.utils.data import DataLoader, Dataset

import normaug

A = pytest.importorskip("albumentations")

from normaug.albumentations import DecoupledNoise  # noqa: E402


class ConstantImageDataset(Dataset):
    def __init__(self):
        self.module = normaug.DecoupledNoise(clip=False)
        self.pipelines = [A.Compose([DecoupledNoise(clip=False)], seed=seed) for seed in (7, None)]
        self.random_apply_pipeline = A.Compose([DecoupledNoise(clip=False, p=0.5)], seed=7)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        image = np.zeros((4, 4, 3), np.float32)
        fields = [
            self.module(image),
            *(pipeline(image=image)["image"] for pipeline in self.pipelines),
        ]
        bernoulli_draws = [
            self.random_apply_pipeline(image=image)["image"].any() for _ in range(40)
        ]
        return [*fields, np.array(bernoulli_draws)]


def load_two_epochs(start_method, seed):
    if seed is None:
        torch.seed()
    else:
        torch.manual_seed(seed)
    is_persistent = start_method == "spawn"  # each new process would take seconds to import torch
    loader = DataLoader(
        ConstantImageDataset(),
        4,
        num_workers=2,
        multiprocessing_context=start_method,
        persistent_workers=is_persistent,
    )
    return [torch.cat(column) for column in zip(*loader, *loader, strict=True)]


@pytest.mark.parametrize(("start_method", "seed"), [("fork", 1), ("fork", None), ("spawn", 1)])
def test_noise_and_bernoulli_draws_differ_between_workers_and_epochs(start_method, seed):
    assert [len(column.unique(dim=0)) for column in load_two_epochs(start_method, seed)] == [16] * 4


def test_seeds_determine_worker_noise():
    first, second = load_two_epochs("fork", 1), load_two_epochs("fork", 1)
    assert torch.equal(first[0], second[0])
    assert torch.equal(first[1], second[1])


class FrameworkLevelDataset(Dataset):
    """Each item holds the noise level from each framework's transform."""

    def __init__(self):
        monai, kornia = (pytest.importorskip(f"normaug.{name}") for name in ("monai", "kornia"))
        self.pipeline = A.Compose([DecoupledNoise(0.1, "fixed", clip=False)], seed=0)
        self.array_form = monai.RandDecoupledNoise(1, 0.1, "fixed")
        self.dictionary_form = monai.RandDecoupledNoised("image", 1, 0.1, "fixed")
        self.augmentation = kornia.RandomDecoupledNoise(0.1, "fixed", p=1, keepdim=True)

    def get_transforms(self):
        return self.pipeline[0], self.array_form, self.dictionary_form, self.augmentation

    def set_parameters(self, sigma, p):
        for noise in (self.pipeline[0], self.augmentation):
            noise.sigma, noise.p = sigma, p
        for noise in (self.array_form, self.dictionary_form):
            noise.sigma, noise.prob = sigma, p

    def __len__(self):
        return 4

    def __getitem__(self, index):
        image = torch.zeros(3, 4, 4)
        fields = [
            self.pipeline(image=image.numpy())["image"],
            self.array_form(image),
            self.dictionary_form({"image": image})["image"],
            self.augmentation(image),
        ]
        return compute_levels(fields, 1)


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_attribute_changes_propagate_to_persistent_workers(start_method):
    dataset = FrameworkLevelDataset()
    loader = DataLoader(
        dataset, 4, num_workers=1, multiprocessing_context=start_method, persistent_workers=True
    )

    def load_epoch():
        [batch] = loader
        return batch.numpy()

    assert load_epoch() == pytest.approx(0.1, rel=1e-4)
    dataset.set_parameters(sigma=0.05, p=1)
    assert load_epoch() == pytest.approx(0.05, rel=1e-4)
    dataset.set_parameters(sigma=0.05, p=0)
    assert not load_epoch().any()
    dataset.set_parameters(sigma=(0.2, 0.4), p=1)
    assert load_epoch() == pytest.approx(0.3, abs=0.1001)
    dataset.set_parameters(sigma=0, p=1)
    for transform in dataset.get_transforms():
        transform.mean = 0.25
    assert load_epoch() == pytest.approx(0.25)


class ProcessStateDataset(Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        def get_process_state():
            return threading.active_count(), torch.get_num_threads(), dict(os.environ)

        torch.set_num_threads(2)  # allow threads, unlike a worker's default
        before, image = get_process_state(), np.zeros((1024, 1024, 3), np.uint8)
        for _ in range(100):
            normaug.decoupled_noise(image)
        return get_process_state() != before


def test_workers_start_no_threads_and_change_no_settings():
    loader = DataLoader(
        ProcessStateDataset(), None, num_workers=1, multiprocessing_context="fork", timeout=60
    )
    assert list(loader) == [False]


def sum_large_noisy_image():
    return int(normaug.decoupled_noise(np.zeros((1024, 1024, 3), np.uint8), seed=1).sum())


def test_forking_after_threaded_use_is_safe():
    expected = sum_large_noisy_image()
    with torch.multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(sum_large_noisy_image).get(timeout=60) == expected


@pytest.mark.parametrize("name", ["sigma", "p", "mean", "monochrome"])
def test_argument_that_requires_gradient_raises_in_every_class(name):
    parameter = torch.nn.Parameter(torch.tensor(0.1))
    for transform in (normaug.DecoupledNoise(), *FrameworkLevelDataset().get_transforms()):
        for value in (parameter, parameter * 2):
            with pytest.raises(ValueError, match=f"^{name} requires a gradient"):
                setattr(transform, name, value)
    with pytest.raises(ValueError, match=f"^{name} requires a gradient"):
        normaug.DecoupledNoise(**{name: parameter})
    with pytest.raises(ValueError, match=r"^sigma requires a gradient"):
        DecoupledNoise((0, parameter), "chi")
