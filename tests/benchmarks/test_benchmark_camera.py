"""The denoiser for real cameras: its test pairs, training patches and recipe."""

import denoise
import numpy as np
import PIL.Image
import pytest
import skimage
import torch
from harness import results
from harness.training import camera, conditions, data

CAT = skimage.data.chelsea()[100:140, 150:200] // 2


def save_images(directory, offsets_by_name):
    for name, offset in offsets_by_name.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        PIL.Image.fromarray(CAT + offset).save(directory / name)
    return directory


@pytest.mark.parametrize(
    "names",
    [
        ("noisy/a.png", "clean/a.png", "noisy/x/b_real.png", "clean/x/b_real.tif"),
        ("a_real.png", "a_mean.PNG", "a_1_Real.png", "a_1_Mean.png"),
        ("a-noisy.png", "a-clean.png", "x/a_noisy.png", "x/a_clean.png"),
    ],
)
def test_pairs_are_matched_by_name(names, tmp_path, capsys):
    save_images(tmp_path / "set", dict(zip(names, (1, 0, 11, 10), strict=True)) | {"ours.png": 50})
    pairs = data.load_pair_sets([tmp_path / "set"])["set"]
    assert [(noisy - clean).unique().tolist() for noisy, clean in pairs] == [[1], [1]]
    assert "Not used: 'ours.png'" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a.png", "b.png"], "has no pairs"),
        (["a_real.png", "a_mean.png", "b_real.png"], "b_real.png' is a noisy image with no count"),
        (["noisy/a.png", "noisy/a.tif", "clean/a.png"], "are both the noisy image"),
    ],
)
def test_unmatched_pairs_raise(names, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        data.load_pair_sets([save_images(tmp_path, dict.fromkeys(names, 0))])


def test_pair_with_two_sizes_raises(tmp_path):
    PIL.Image.fromarray(CAT[1:]).save(save_images(tmp_path, {"a_real.png": 0}) / "a_mean.png")
    with pytest.raises(ValueError, match=r"has shape \(3, 40, 50\), but its clean image"):
        data.load_pair_sets([tmp_path])


def test_pairs_are_scored_beside_the_noisy_input(tmp_path, capsys):
    pairs = save_images(tmp_path / "camera", {"a_real.png": 5, "a_mean.png": 0})
    condition = "max_entropy,sigma=0.02,grain=1-2,noise_type=shot"
    options = f"--recipe camera --steps 2 --width 4 --batch 2 --arms {condition}"
    denoise.main([*options.split(), "--pairs", str(pairs), "--out", str(tmp_path / "out")])
    stored = results.load_results(tmp_path / "out" / "results.json")
    expected_psnr = 20 * np.log10(255 / 5)
    assert stored["noisy input"]["pairs/PSNR"] == {"camera": pytest.approx(expected_psnr)}
    # After 2 steps the network is still close to the identity.
    assert stored["runs"][0]["scores"]["pairs/PSNR"]["camera"] == pytest.approx(expected_psnr, 0.01)
    assert "6 color images" in capsys.readouterr().out


def test_training_on_a_test_pair_raises(tmp_path):
    pairs = save_images(tmp_path / "camera", {"a_real.png": 5, "a_mean.png": 0})
    train = save_images(tmp_path / "train", {"other.png": 9, "copy.png": 0})
    with pytest.raises(ValueError, match="--train contains an image of the pairs 'camera'"):
        denoise.main(["--train", str(train), "--pairs", str(pairs), "--out", str(tmp_path / "out")])


def test_zoom_divides_the_slope_of_a_ramp_by_up_to_max_zoom():
    ramps = torch.linspace(0, 1, 33).expand(200, 1, 33, 33)
    zoomed = camera.vary_clean_patches(ramps, np.random.default_rng(0))
    zooms = (ramps[:, 0, 0, 28] - 0.5) / (zoomed[:, 0, 0, 28] - 0.5)
    assert 0.98 < zooms.min() < 1.1
    assert 3.6 < zooms.max() < 4.1


@pytest.mark.parametrize("channel_count", [1, 3])
def test_half_of_the_noisy_patches_are_compressed_and_all_are_rounded(channel_count):
    noisy = 1.2 * torch.rand(400, channel_count, 8, 8)
    encoded = 255 * camera.encode_noisy_patches(noisy, np.random.default_rng(0))
    torch.testing.assert_close(encoded, encoded.round().clamp(0, 255))
    is_compressed = (encoded - 255 * noisy.clamp(0, 1)).abs().amax((1, 2, 3)) > 0.51
    assert is_compressed.double().mean() == pytest.approx(0.5, abs=0.125)  # 5 standard errors


def test_camera_grain_has_the_given_total_sigma():
    name = "chi,sigma=0.02,camera_grain"
    noise = conditions.add_training_noise(
        torch.zeros(20, 3, 64, 64), name, 1, np.random.default_rng(0)
    )
    assert noise.std() == pytest.approx(0.02, rel=0.02)
    assert conditions.compute_overall_sigma(name, 1) == pytest.approx(0.02, rel=0.01)
    with pytest.raises(ValueError, match="follows only NAME,sigma=S"):
        conditions.parse_condition("chi,camera_grain")


def test_apply_defaults_to_the_camera_recipe_unless_overridden():
    arguments = ["--apply", "photo.jpg", "-o", "clean.png"]
    options = denoise.parse_arguments(arguments)
    assert (options.recipe, options.conditions[0]) == ("camera", denoise.CAMERA_CONDITION)
    options = denoise.parse_arguments([*arguments, "--recipe", "plain", "--steps", "7"])
    assert (options.recipe, options.steps) == ("plain", 7)
    assert denoise.parse_arguments([]).recipe == "plain"
