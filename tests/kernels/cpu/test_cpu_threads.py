"""Multithreading and fork safety of the CPU kernel."""

import multiprocessing
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from normaug import decoupled_noise
from normaug.kernels import fork_safety
from normaug.kernels.cpu import launch, threads
from normaug.kernels.cpu.compiler.jit import compile_entry_point


@pytest.fixture
def set_thread_count(monkeypatch):
    monkeypatch.setattr(launch, "VALUES_PER_THREAD", 5000)
    launch._get_launcher.cache_clear()
    original_thread_count = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(original_thread_count)
    launch._get_launcher.cache_clear()


def test_concurrent_calls_get_distinct_noise_in_and_out_of_inference_mode():
    def generate_images(_):
        with torch.inference_mode():
            first = decoupled_noise(torch.full((4, 4), 0.5))
        return [first] + [decoupled_noise(torch.full((4, 4), 0.5)) for _ in range(499)]

    torch.manual_seed(0)
    with ThreadPoolExecutor(4) as pool:
        images = [
            image
            for thread_images in pool.map(generate_images, range(4))
            for image in thread_images
        ]
    assert len({image.numpy().tobytes() for image in images}) == 2000


@pytest.mark.parametrize(
    "shape", [(3, 120, 130), (2, 3, 120, 130), (37, 3, 20, 20), (3, 1, 80, 80)]
)
@pytest.mark.parametrize(
    "options", [{}, {"p": 0.5}, {"monochrome": True}, {"grain": 2}, {"value_range": "own"}]
)
@pytest.mark.parametrize("outlier_count", [1, 200])
def test_output_is_independent_of_thread_count(set_thread_count, shape, options, outlier_count):
    image = torch.rand(shape)
    image.view(-1)[-outlier_count:] = 2  # only the last thread reads these outliers
    crop = torch.nn.functional.pad(image, (0, 1))[..., :-1]
    results = []
    for thread_count, view in ((1, image), (2, image), (5, image), (5, crop)):
        set_thread_count(thread_count)
        results.append(decoupled_noise(view, 0.5, seed=2, return_level=True, **options))
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], rtol=0, atol=0)


def test_map_on_threads_processes_each_item_once(set_thread_count):
    class SlowList(list):
        """Switches threads within `next`, as free-threaded Python may for any iterator."""

        def __iter__(self):
            for item in super().__iter__():
                time.sleep(0.001)
                yield item

    set_thread_count(3)
    processed = []
    threads.map_on_threads(processed.append, SlowList(range(50)), 3)
    assert sorted(processed) == list(range(50))


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.parametrize("lock", fork_safety.locks, ids=["normaug", "numba"])
def test_process_forked_during_compilation_can_compile(lock):
    acquired = threading.Event()

    def hold_lock():
        with lock:
            acquired.set()
            time.sleep(0.3)

    def compile_in_child():
        def add_one(value: int) -> int:
            return value + 1

        assert compile_entry_point(add_one)(1) == 2

    thread = threading.Thread(target=hold_lock)
    thread.start()
    acquired.wait()
    child = multiprocessing.get_context("fork").Process(target=compile_in_child)
    child.start()
    child.join(timeout=60)
    child.kill()
    thread.join()
    assert child.exitcode == 0


def test_large_image_uses_multiple_threads(set_thread_count, monkeypatch):
    barrier, run_driver = threading.Barrier(3, timeout=20), launch._compile_driver()
    thread_names = set()

    def record_thread(*arguments):
        thread_names.add(threading.current_thread().name)
        barrier.wait()
        return run_driver(*arguments)

    monkeypatch.setattr(launch, "_compile_driver", lambda: record_thread)
    set_thread_count(3)
    decoupled_noise(torch.rand(3, 200, 200))
    assert len(thread_names) == 3
