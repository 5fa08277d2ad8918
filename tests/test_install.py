"""Import side effects, package upgrades and the CPU kernel's disk cache.

A subprocess is slow to start, so a test that needs one checks several conditions.
"""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from normaug.kernels.cpu.compiler import cache, jit

ROOT = Path(__file__).parents[1]
FIRST_CALL_SCRIPT = """
import normaug, torch
noisy = normaug.decoupled_noise(torch.full((64, 64), 0.5), 0.1, "fixed")
print(normaug.__file__, round(float(noisy.std()), 3))
"""


def run_script(script, directory, **environment):
    """Run `script` in a subprocess in `directory`, with the extra variables in `environment`."""
    environment = {k: v for k, v in os.environ.items() if k != "NUMBA_CACHE_DIR"} | environment
    process = subprocess.run(
        [sys.executable, "-c", script],
        cwd=directory,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    return process


def run_pip(*arguments):
    offline_flags = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([sys.executable, "-m", "pip", *arguments, *offline_flags], check=True)


def test_upgrade_invalidates_kernel_cache(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "normaug", source / "normaug", ignore=lambda *_: ["__pycache__"])
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)

    def install_and_run(name):
        run_pip("wheel", source, "--wheel-dir", tmp_path / name)
        (wheel,) = (tmp_path / name).glob("*.whl")
        run_pip("install", "--upgrade", "--no-compile", "--target", site, wheel)
        # NUMBA_CACHE_DIR is outside the package, so that pip cannot delete it in the upgrade.
        environment = {"PYTHONPATH": str(site), "NUMBA_CACHE_DIR": str(tmp_path / "cache")}
        file, noise_std = run_script(FIRST_CALL_SCRIPT, tmp_path, **environment).stdout.split()
        assert Path(file).is_relative_to(site)
        return float(noise_std), {path.name for path in (tmp_path / "cache").rglob("*.nbc")}

    noise_std, old_files = install_and_run("old")
    assert noise_std == 0.1
    sampler = source / "normaug/sampling/gamma_sampler.py"
    sampler.write_text(sampler.read_text().replace("return power *", "return -0.693147 + power *"))
    noise_std, new_files = install_and_run("new")
    assert noise_std == 0.05
    assert len(new_files) == len(old_files) > 0
    assert not new_files & old_files


IMPORT_SCRIPT = """
import logging, os, random, sys, threading
import numpy, torch, torchvision

def get_global_state():
    generators = numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    return generators, random.getstate(), dict(os.environ), threading.active_count()

before = get_global_state()
import normaug
assert get_global_state() == before
assert not {"albumentations", "kornia", "matplotlib", "monai", "numba"} & sys.modules.keys()
assert "normaug.kernels.gpu.launch" not in sys.modules
logging.basicConfig(level=logging.DEBUG)
"""
SHUTDOWN_SCRIPT = """
def run_after_main_thread():
    threading.main_thread().join()
    print(round(float(normaug.decoupled_noise(image, 0.1, "fixed", clip=False).std()), 3))

image = numpy.zeros((1024, 1024, 3), "f4")
torch.set_num_threads(2)
threading.Thread(target=run_after_main_thread).start()
"""


def test_zipped_package_runs_without_writable_cache_or_side_effects(tmp_path):
    archive = tmp_path / "normaug.zip"
    with zipfile.ZipFile(archive, "w") as file:
        for path in (ROOT / "normaug").rglob("*.py"):
            file.write(path, path.relative_to(ROOT))
    # Root ignores permissions, so make each cache directory unwritable by pointing it at a file.
    environment = dict.fromkeys(
        ("PYTHONPATH", "HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(archive)
    )
    process = run_script(
        IMPORT_SCRIPT + FIRST_CALL_SCRIPT + SHUTDOWN_SCRIPT, tmp_path, **environment
    )
    assert process.stdout.split() == [str(archive / "normaug/__init__.py"), "0.1", "0.1"]
    assert len(process.stderr.splitlines()) < 10


STRIDED_ARRAY_SCRIPT = """
import numpy
view = numpy.full((64, 64, 3), 128, "u1")[:, ::-1]
print(round(normaug.DecoupledNoise(0.1, "fixed")(view).std() / 255, 2))
"""


def test_disabled_numba_falls_back_to_reference_kernel():
    process = run_script(FIRST_CALL_SCRIPT + STRIDED_ARRAY_SCRIPT, ROOT, NUMBA_DISABLE_JIT="1")
    assert process.stdout.split()[1:] == ["0.1", "0.1"]


def compile_and_call():
    """Compile and call a function, and return whether it was loaded from the disk cache."""

    def multiply_by_three(value: int) -> int:
        return 3 * value

    assert jit.compile_entry_point(multiply_by_three)(5) == 15
    return jit._compile_results[-1].metadata is None


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(cache.numba.config, "CACHE_DIR", str(tmp_path))
    return tmp_path


CORRUPTIONS = {
    "empty": lambda data: b"",
    "truncated": lambda data: data[: len(data) // 2],
    "bit flip": lambda data: data[:999] + bytes([data[999] ^ 1]) + data[1000:],
}


@pytest.mark.parametrize("corrupt", CORRUPTIONS.values(), ids=CORRUPTIONS)
def test_corrupt_cache_file_is_recompiled_once(cache_directory, corrupt):
    assert [compile_and_call(), compile_and_call()] == [False, True]
    (file,) = cache_directory.rglob("*.nbc")
    file.write_bytes(corrupt(file.read_bytes()))
    assert [compile_and_call(), compile_and_call()] == [False, True]


def test_full_disk_leaves_no_partial_cache_file(cache_directory):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        is_cache_hit = compile_and_call()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not is_cache_hit
    assert not [path for path in cache_directory.rglob("*") if path.is_file()]
    assert [compile_and_call(), compile_and_call()] == [False, True]


def test_cache_key_covers_every_package_imported_by_kernel():
    files = (ROOT / "normaug/kernels/cpu").glob("*.py")
    lines = [line for file in files for line in file.read_text("utf-8").splitlines()]
    modules = {line.split()[1] for line in lines if line.startswith("from normaug")}
    assert {m if m in cache._PACKAGES else m.rpartition(".")[0] for m in modules} <= {
        *cache._PACKAGES
    }
