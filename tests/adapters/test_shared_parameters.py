"""Attribute changes propagate to running DataLoader workers, and in no other direction."""

import copy
import gc
import multiprocessing
import os
import pickle

import pytest
import torch
from torch.utils.data import DataLoader, Dataset

from normaug import DecoupledNoise
from normaug.adapters import shared_parameters


class LevelDataset(Dataset):
    """Returns each transform's noise level. At index 2, the worker first sets `sigma` itself."""

    def __init__(self, *transforms):
        self.transforms = transforms

    def __getitem__(self, index):
        if index == 2:
            self.transforms[0].sigma = 0.5
        return [round(float(noise(torch.zeros(2, 2))[1]), 4) for noise in self.transforms]


def make_transform(sigma=0.1):
    return DecoupledNoise(sigma, "fixed", return_level=True)


def make_persistent_loader(dataset, start_method="fork", indices=(0, 1)):
    options = {"persistent_workers": True, "multiprocessing_context": start_method, "timeout": 120}
    return DataLoader(dataset, None, sampler=indices, num_workers=len(indices), **options)


@pytest.mark.parametrize(("start_method", "worker_count"), [("fork", 2), ("spawn", 1)])
def test_changes_propagate_to_persistent_workers(start_method, worker_count):
    noise = make_transform()
    copies = copy.copy(noise), copy.deepcopy(noise), pickle.loads(pickle.dumps(noise))
    loader = make_persistent_loader(LevelDataset(noise, *copies), start_method, range(worker_count))
    assert list(loader) == [[0.1] * 4] * worker_count
    noise.sigma, copies[1].sigma = 0.05, 0.2
    assert list(loader) == [[0.05, 0.1, 0.2, 0.1]] * worker_count
    noise.sigma, copies[2].p = (0.3, 0.30001), 0
    assert list(loader) == [[0.3, 0.1, 0.2, 0]] * worker_count


def test_value_set_in_worker_does_not_propagate():
    noise, indices = make_transform(), [2, 0]
    loader = make_persistent_loader(LevelDataset(noise), indices=indices)
    assert list(loader) == [[0.5], [0.1]]
    assert noise.sigma == 0.1
    indices[0], noise.p = 0, 1 - 1e-12
    assert list(loader) == [[0.5], [0.1]]
    noise.sigma = 0.2
    assert list(loader) == [[0.2], [0.2]]


def test_worker_ignores_buffer_reused_by_another_transform():
    dataset = LevelDataset(make_transform())
    loader = make_persistent_loader(dataset, indices=[0])
    assert list(loader) == [[0.1]]
    dataset.transforms = ()
    gc.collect()
    new_transforms = [make_transform(0.7) for _ in range(500)]
    shared_parameters._allocate_buffers()
    assert list(loader) == [[0.1]]
    del new_transforms


def run_rank(noise, pipe):
    pipe.recv()  # wait until the parent has changed its sigma
    loader = make_persistent_loader(LevelDataset(noise), indices=[0])
    first = [[noise.sigma], *loader]
    noise.sigma = 0.3
    pipe.send(first + list(loader))


def test_sigma_propagates_to_rank_workers_but_not_from_parent_process():
    noise, context = make_transform(), multiprocessing.get_context("fork")
    parent_connection, child_connection = context.Pipe()
    rank = context.Process(target=run_rank, args=(noise, child_connection))
    rank.start()
    noise.sigma = 0.2
    parent_connection.send("go")
    rank.join(60)
    assert rank.exitcode == 0
    assert parent_connection.recv() == [[0.1], [0.1], [0.3]]
    assert noise.sigma == 0.2


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="requires /proc/self/fd")
def test_many_transforms_use_few_file_descriptors():
    descriptor_count, transforms = (
        len(os.listdir("/proc/self/fd")),
        [make_transform() for _ in range(5000)],
    )
    loader = make_persistent_loader(LevelDataset(transforms[-1]), indices=[0])
    assert list(loader) == [[0.1]]
    transforms[-1].sigma = 0.2
    assert list(loader) == [[0.2]]
    assert len(os.listdir("/proc/self/fd")) < descriptor_count + 60


def test_new_workers_get_current_values_without_shared_memory(monkeypatch):
    def raise_os_error(*arguments):
        raise OSError("no shared memory")

    monkeypatch.setattr(shared_parameters.sharedctypes, "RawArray", raise_os_error)
    noise = make_transform()
    loader = DataLoader(
        LevelDataset(noise), None, sampler=[0], num_workers=1, multiprocessing_context="fork"
    )
    assert list(loader) == [[0.1]]
    noise.sigma = 0.2
    assert list(loader) == [[0.2]]


def test_standard_pickler_makes_independent_copy_during_spawn(monkeypatch):
    monkeypatch.setattr(shared_parameters.context, "get_spawning_popen", object)
    assert pickle.loads(pickle.dumps(make_transform(0.3))).sigma == 0.3


class OutputDataset(Dataset):
    def __init__(self, transform):
        self.transform = transform

    def __getitem__(self, index):
        torch.manual_seed(0)
        return self.transform({"image": torch.full((3, 4, 4), 0.5), "x": torch.zeros(3, 4, 4)})


@pytest.mark.parametrize(
    "changes",
    [
        {"norm": "fixed", "sigma": (0.1, 0.11)},
        {"mean": 0.3},
        {"sigma": 0.9, "clip": False},
        {"value_range": ((0, 0, 0), (1, 2, 3))},
        {"channels": (1,)},
        {"monochrome": True},
        {"grain": 2},
        {"sample_ndim": 2},
        {"keys": "x"},
        {"return_level": True},
        {"train_only": True, "training": False},
    ],
    ids=str,
)
def test_every_attribute_propagates_to_persistent_workers(changes):
    dataset = OutputDataset(DecoupledNoise(keys="image"))
    loader = make_persistent_loader(dataset, indices=[0])
    torch.testing.assert_close(list(loader), [dataset[0]])
    for name, value in changes.items():
        setattr(dataset.transform, name, value)
    torch.testing.assert_close(list(loader), [dataset[0]])


def test_value_too_large_to_send_raises_and_changes_nothing():
    noise = make_transform()
    loader = make_persistent_loader(LevelDataset(noise), indices=[0])
    assert list(loader) == [[0.1]]
    with pytest.raises(ValueError, match="value_range is too large"):
        noise.value_range = (0, range(1, 1000))
    noise.sigma = 0.2
    assert (noise.value_range, list(loader)) == (None, [[0.2]])


def test_worker_ignores_partial_write():
    noise = make_transform()
    loader = make_persistent_loader(LevelDataset(noise), indices=[0])
    assert list(loader) == [[0.1]]
    noise.sigma = 0.2
    buffer = noise._publisher._buffer
    content, buffer[20:40] = buffer.raw, bytes(20)
    assert list(loader) == [[0.1]]
    buffer.raw = content
    assert list(loader) == [[0.2]]
