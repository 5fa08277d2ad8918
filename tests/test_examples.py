"""The scripts in examples/ run and produce the results that they describe."""

import os
import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import PIL.Image
import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


def parse_floats(text):
    return [float(match) for match in re.findall(r"\d+\.\d+", text)]


@pytest.fixture
def run_example(monkeypatch, capsys, tmp_path):
    def run_script(file_name):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [file_name])
        runpy.run_path(str(EXAMPLES / file_name), run_name="__main__")
        return capsys.readouterr().out

    return run_script


def test_torchvision_example_classifies_clean_and_noisy_images(run_example):
    clean_accuracy, noisy_accuracy = parse_floats(run_example("torchvision_training.py"))
    assert clean_accuracy > noisy_accuracy > 0.7


def test_albumentations_example_learns_to_segment(run_example):
    assert parse_floats(run_example("albumentations_segmentation.py"))[0] > 0.7


def test_denoiser_example_gains_3_db_at_each_level(run_example):
    values = parse_floats(run_example("noise_conditioned_denoiser.py"))
    gains = [after - before for before, after in zip(values[1::3], values[2::3], strict=True)]
    assert len(gains) == 3
    assert min(gains) > 3


def test_paper_figures_example_saves_a_figure(run_example, tmp_path):
    run_example("paper_figures.py")
    with PIL.Image.open(tmp_path / "paper-figures.png") as figure:
        assert figure.size == (1000, 700)


@pytest.mark.skipif(sys.platform != "linux", reason="uses the Linux loopback interface name")
def test_distributed_ranks_have_different_noise_and_equal_weights():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launcher = (
        f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    )
    process = subprocess.run(
        [sys.executable, *launcher.split(), EXAMPLES / "distributed_training.py"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert process.returncode == 0, process.stderr
    noise, weights, _, other_noise, other_weights, _ = parse_floats(
        process.stdout[process.stdout.index("rank 0:") :]
    )
    assert noise != other_noise
    assert weights == other_weights
