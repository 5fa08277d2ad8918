"""The speed benchmark runs and its tables match its timings. No test asserts on elapsed time."""

import pytest
import speed
import torch
from harness import results
from harness.timing import cases, interface_cases, noise_type_cases, report


def test_speed_benchmark_times_every_installed_library(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(cases, "SHAPES", [(3, 32, 32)])
    monkeypatch.setattr(speed, "SECONDS_PER_ROUND", 0)
    output_path = tmp_path / "speed.json"
    options = "--parts calls --groups torchvision albumentations hosts --match 32×32 --rounds 2"
    speed.main([*options.split(), "--out", str(output_path)])
    timed = {name for case in results.load_results(output_path)["cases"] for name in case["ns"]}
    assert timed == {"normaug", "copy", "torchvision", "albumentations", "kornia", "monai"}
    assert "albumentations, float32" in capsys.readouterr().out


def test_ratios_use_the_fastest_library_or_the_baseline():
    def make_case(group, **times):
        ns = {name: {"min": time} for name, time in times.items()}
        return {"group": group, "name": "3×8×9 uint8", "values": 216, "ns": ns}

    timings = [make_case("torchvision", normaug=2, copy=1, torchvision=14, kornia=10)]
    sections = report.format_sections(
        {"cases": [*timings, make_case("views", normaug=3, baseline=2)]}
    )
    assert "5.0x" in sections["torchvision"]
    assert "8×9" in sections["headline"]
    assert "7.0x" in sections["headline"]
    assert "1.50x" in sections["views"]


@pytest.mark.parametrize("name", noise_type_cases.TORCH_FORMULAS)
def test_the_torch_formula_has_the_strength_of_its_noise_type(name):
    image = torch.full((3, 300, 300), 0.5)
    calls = noise_type_cases.make_noise_type_case(name, image).calls
    actual, expected = (
        (calls[key]() - image).square().mean().item() for key in ("torch", "normaug")
    )
    assert actual == pytest.approx(expected, rel=0.1)  # over 5 standard deviations


def test_the_gradient_case_computes_a_gradient_for_both_libraries():
    for call in interface_cases.make_gradient_case(torch.rand(2, 3, 16, 16)).calls.values():
        assert call()[0].unique().tolist() == [0, 1]


@pytest.mark.parametrize(("time", "outcome"), [(1.2, "met"), (1.4, "missed")])
def test_gpu_results_report_each_side_and_the_targets(time, outcome):
    case = {
        "group": "gpu",
        "name": "256×3×224×224 float32",
        "ns": {"normaug": {"min": time}, "copy": {"min": 1}},
        "us": {"normaug": {"device": 120, "host": 30}},
    }
    sections = report.format_sections({"cases": [case]})
    assert "120 / 30" in sections["device and host"]
    assert outcome in sections["targets"]
