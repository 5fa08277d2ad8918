"""Tests of noise in forked workers that are not reseeded. CI also runs them on AlbumentationsX."""

import functools
import multiprocessing
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import normaug

CONTEXT = multiprocessing.get_context("fork")
CALL_COUNT = 40  # two workers make the same Bernoulli draws with probability 2**-40


class TorchCase:
    """Adds noise with p=0.5 to a zero image. `set_seed` seeds the transform's generator."""

    def __init__(self):
        self.transform = self.make_transform()

    def make_transform(self):
        return normaug.DecoupledNoise(p=0.5, clip=False)

    def set_seed(self, seed):
        torch.manual_seed(seed)

    def apply_transform(self):
        return self.transform(torch.zeros(3, 4, 4))

    def __call__(self, _=None):
        return np.stack([np.asarray(self.apply_transform()).ravel() for _ in range(CALL_COUNT)])


class GradientCase(TorchCase):
    def apply_transform(self):
        image = torch.zeros(3, 4, 4, requires_grad=True)
        return normaug.decoupled_noise(image, p=0.5, clip=False).detach()


class KorniaCase(TorchCase):
    def make_transform(self):
        return pytest.importorskip("normaug.kornia").RandomDecoupledNoise()


class MonaiCase(TorchCase):
    def make_transform(self):
        noise = pytest.importorskip("normaug.monai").RandDecoupledNoise(0.5)
        return pytest.importorskip("monai.transforms").Compose([noise])

    def set_seed(self, seed):
        self.transform.set_random_state(seed)


class AlbumentationsCase(TorchCase):
    level_key = None

    def make_transform(self):
        adapter = pytest.importorskip("normaug.albumentations")
        return [adapter.DecoupledNoise(p=0.5, clip=False, level_key=self.level_key)]

    def set_seed(self, seed):
        self.pipeline = pytest.importorskip("albumentations").Compose(self.transform, seed=seed)

    def apply_transform(self):
        return self.pipeline(image=np.zeros((4, 4, 3), np.float32))["image"]


class AlbumentationsLevelCase(AlbumentationsCase):
    level_key = "level"  # disables the fast path


@pytest.fixture(
    params=[
        TorchCase,
        GradientCase,
        KorniaCase,
        MonaiCase,
        AlbumentationsCase,
        AlbumentationsLevelCase,
    ]
)
def case(request):
    case = request.param()
    case.set_seed(7)
    return case


def run_in_workers(function, worker_count=2):
    results = []
    for _ in range(worker_count):
        receiver, sender = CONTEXT.Pipe()
        process = CONTEXT.Process(target=lambda pipe: pipe.send(function()), args=(sender,))
        process.start()
        sender.close()
        assert receiver.poll(60)
        results.append(receiver.recv())
        process.join()
    return results


def assert_distinct(results):
    noise_fields = np.concatenate(results)
    noise_fields = noise_fields[noise_fields.any(1)]
    assert len(np.unique(noise_fields, axis=0)) == len(noise_fields)
    assert len(np.unique([result.any(1) for result in results], axis=0)) == len(results)
    call_count = CALL_COUNT * len(results)
    # False failure rate: 1e-6.
    assert abs(len(noise_fields) - call_count / 2) < 2.5 * call_count**0.5


def test_noise_differs_between_workers_pools_and_parent(case):
    assert_distinct([*run_in_workers(case), *run_in_workers(case), case()])


def test_noise_differs_between_tasks_that_unpickle_the_transform(case):
    with CONTEXT.Pool(2) as pool:
        assert_distinct(pool.map_async(case, range(6), chunksize=1).get(60))


def test_noise_differs_between_nested_workers(case):
    results = run_in_workers(lambda: [*run_in_workers(case), case()])
    assert_distinct([*results[0], *results[1]])


def test_noise_repeats_for_same_seed_in_parent(case):
    first = run_in_workers(case)
    case.set_seed(7)
    assert np.array_equal(run_in_workers(case), first)
    case.set_seed(8)
    assert_distinct([*first, *run_in_workers(case)])


@pytest.mark.parametrize("seed", [7, 8])  # 7 restores the state that the worker inherited
def test_worker_that_reseeds_matches_parent(case, seed):
    def reseed_and_apply():
        case.set_seed(seed)
        return case()

    assert np.array_equal(run_in_workers(reseed_and_apply), [reseed_and_apply()] * 2)


def test_reseeding_an_inherited_albumentations_pipeline_matches_parent():
    case = AlbumentationsCase()
    case.set_seed(7)

    def reseed_and_apply():
        case.pipeline.set_random_seed(7)
        return case()

    assert np.array_equal(run_in_workers(reseed_and_apply), [reseed_and_apply()] * 2)


def test_forking_changes_neither_parent_noise_nor_global_generators(case):
    def get_states():
        numpy_state = np.random.get_state()[1].tobytes()
        return torch.get_rng_state().numpy().tobytes(), numpy_state, random.getstate()

    expected = case()
    case.set_seed(7)
    states = get_states()
    assert run_in_workers(get_states, 1)[0][:2] == states[:2]  # Python reseeds `random` on fork
    assert get_states() == states
    assert np.array_equal(case(), expected)


def test_gradient_does_not_change_worker_noise():
    results = []
    for case in (TorchCase(), GradientCase()):
        case.set_seed(7)
        results.append(run_in_workers(case))
    assert np.array_equal(*results)


def test_data_loader_worker_uses_its_torch_seed():
    def collate_with_seed(case, _):
        return torch.initial_seed(), case()

    case = TorchCase()
    options = {"num_workers": 1, "multiprocessing_context": "fork"}
    [(seed, noise)] = DataLoader(
        [0], collate_fn=functools.partial(collate_with_seed, case), **options
    )
    case.set_seed(seed)
    assert np.array_equal(noise, case())
