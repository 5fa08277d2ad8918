import math

import denoise
import numpy as np
import pytest
import torch
from harness import results
from harness.training import denoisers, inference, loop, metrics
from harness.training.networks import Denoiser
from torch import nn


@pytest.mark.parametrize("channel_count", [1, 3])
def test_metrics_match_closed_form_on_constant_images(channel_count):
    clean, image = (
        torch.full((channel_count, 12, 14), 0.2),
        torch.full((channel_count, 12, 14), 0.1),
    )
    assert metrics.compute_psnr(image, clean) == pytest.approx(20)
    assert metrics.compute_ssim(image, clean) == pytest.approx(0.0401 / 0.0501, abs=1e-3)
    assert (metrics.compute_psnr(clean, clean), metrics.compute_ssim(clean, clean)) == (100, 1)


def test_bias_free_network_is_scale_equivariant():
    network, image = Denoiser(1, 8, 1, 1, bias=False), torch.rand(1, 1, 13, 18)
    nn.init.normal_(network.tail.weight)
    torch.testing.assert_close(network(4 * image), 4 * network(image))


def test_rms_loss_gradient_is_independent_of_error_magnitude():
    errors = torch.tensor([0, 0.05, 0.2]).view(3, 1, 1, 1).repeat(1, 1, 4, 4).requires_grad_()
    denoisers.compute_rms_loss(errors, torch.zeros_like(errors)).backward()
    zero_error_gradient, small_error_gradient, large_error_gradient = errors.grad.sum(
        (1, 2, 3)
    ).tolist()
    assert zero_error_gradient == 0
    assert small_error_gradient == pytest.approx(large_error_gradient, rel=0.01)


def run_denoise(image_directory, output_directory, *extra_arguments):
    options = "--steps 6 --width 4 --patch 16 --batch 2 --arms chi max_entropy".split()
    denoise.main(
        [
            "--train",
            str(image_directory),
            "--out",
            str(output_directory),
            *options,
            *extra_arguments,
        ]
    )
    return results.load_results(output_directory / "results.json")


def test_denoising_end_to_end(image_directory, tmp_path, capsys):
    stored = run_denoise(image_directory, tmp_path / "out", "--seeds", "2")
    assert [(run["arm"], run["seed"]) for run in stored["runs"]] == [
        (condition, seed) for seed in (0, 1) for condition in ("chi", "max_entropy")
    ]
    # After 6 steps the network is still close to the identity.
    psnr = stored["runs"][0]["scores"]["held-out/gaussian/PSNR"]["5"]
    assert psnr == pytest.approx(20 * math.log10(255 / 5), abs=0.7)
    assert stored["environments"][0]["numpy"] == np.__version__
    noisy = stored["noisy input"]["held-out/gaussian/PSNR"]
    assert noisy["75"] == pytest.approx(20 * math.log10(255 / 75), abs=0.5)
    printed = capsys.readouterr().out
    assert all(
        f"| {row}" in printed for row in ("noisy input", "chi (Gaussian)", "max_entropy - chi")
    )
    assert torch.get_num_threads() == 1
    assert {path.name for path in (tmp_path / "out").glob("*.png")} == {"curves.png", "samples.png"}


@pytest.mark.usefixtures("no_plots")
def test_resumed_run_matches_uninterrupted_run(image_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    uninterrupted = run_denoise(image_directory, tmp_path / "uninterrupted")
    batches, sample_patches = [], denoise.sample_patches

    def interrupt_once(*arguments):
        batches.append(sample_patches(*arguments))
        if len(batches) == 10:
            raise KeyboardInterrupt
        return batches[-1]

    monkeypatch.setattr(denoise, "sample_patches", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        run_denoise(image_directory, tmp_path / "resumed")
    resumed = run_denoise(image_directory, tmp_path / "resumed")
    assert len(batches) == 13  # only the interrupted step was repeated
    assert torch.equal(batches[0], batches[6])  # both conditions saw the same batches
    assert [run["scores"] for run in resumed["runs"]] == [
        run["scores"] for run in uninterrupted["runs"]
    ]

    with pytest.raises(ValueError, match="steps was 6, now 7"):
        run_denoise(image_directory, tmp_path / "resumed", "--steps", "7")
    (image_directory / "cats" / "4.JPG").unlink()
    with pytest.raises(ValueError, match="train was"):
        run_denoise(image_directory, tmp_path / "resumed")
    assert results.load_results(tmp_path / "resumed" / "results.json") == resumed
    (tmp_path / "resumed" / "results.json").unlink()
    run_denoise(image_directory, tmp_path / "resumed")
    assert len(batches) == 25  # the checkpoints of other settings were not used


@pytest.mark.usefixtures("no_plots")
def test_tuned_recipe_changes_architecture_and_stored_settings(image_directory, tmp_path):
    options = ["--arms", "chi", "--blocks", "3"]
    stored = run_denoise(image_directory, tmp_path / "out", *options, "--recipe", "tuned")
    assert stored["settings"]["recipe"] == "tuned"
    [checkpoint] = tmp_path.glob("out/*/*.pt")
    network = inference.load_denoiser(checkpoint)
    assert (len(network.encode), len(network.coarse[1])) == (3, 2)
    with pytest.raises(ValueError, match="recipe was tuned"):
        run_denoise(image_directory, tmp_path / "out", *options)


def test_invalid_image_directory_error_names_the_path(image_directory, tmp_path):
    (tmp_path / "empty").mkdir()
    with pytest.raises(ValueError, match="empty' contains no images"):
        run_denoise(tmp_path / "empty", tmp_path / "out")
    (image_directory / "broken.png").write_text("not an image")
    with pytest.raises(ValueError, match=r"cannot read .*broken\.png"):
        run_denoise(image_directory, tmp_path / "out")


@pytest.mark.parametrize("option", ["--train", "--test"])
@pytest.mark.parametrize(
    "output_directory", ["photos", "photos/cats/run", "link/run", "elsewhere/run", None]
)
def test_output_directory_inside_input_directory_raises(
    option, output_directory, image_directory, tmp_path, monkeypatch
):
    (tmp_path / "link").symlink_to(image_directory)
    (tmp_path / "elsewhere").mkdir()
    (image_directory / "more").symlink_to(tmp_path / "elsewhere")
    monkeypatch.chdir(tmp_path if output_directory else image_directory)
    with pytest.raises(ValueError, match="plots would be read as input"):
        denoise.main(
            [
                option,
                str(image_directory),
                *(["--out", output_directory] if output_directory else []),
            ]
        )


@pytest.mark.usefixtures("no_plots")
def test_corrupt_checkpoint_error_names_the_file(image_directory, tmp_path):
    run_denoise(image_directory, tmp_path, "--arms", "chi")
    (tmp_path / "results.json").unlink()
    [checkpoint] = tmp_path.glob("*/*.pt")
    content = checkpoint.read_bytes()
    weights = torch.load(checkpoint)["network"]["head.bias"].numpy().tobytes()
    for corrupt_content in (b"", b"text", content[:-100], content.replace(weights, weights[::-1])):
        checkpoint.write_bytes(corrupt_content)
        with pytest.raises(ValueError, match=r"chi-.*\.pt' is corrupt"):
            run_denoise(image_directory, tmp_path, "--arms", "chi")
