"""Inference with `denoise.py --apply`."""

from pathlib import Path

import denoise
import imagecodecs
import numpy as np
import PIL.Image
import PIL.ImageCms
import pytest
import skimage
import tifffile
import torch
from harness.training import inference
from harness.training.networks import Denoiser
from torch import nn

STORED_CHECKPOINT = Path(__file__).parents[1] / "stored" / "denoiser-1.checkpoint"  # made by 0.1.0
CAT = PIL.Image.fromarray(skimage.data.chelsea()).crop((130, 80, 221, 150))


def run_denoise(*arguments):
    denoise.main([str(argument) for argument in arguments])


@pytest.mark.parametrize(("block_count", "coarse_block_count"), [(1, 1), (2, 2), (3, 1)])
def test_tiled_output_matches_untiled_output(block_count, coarse_block_count, monkeypatch):
    network = Denoiser(1, 8, block_count, coarse_block_count, bias=True).eval()
    for name, parameter in network.named_parameters():
        nn.init.normal_(parameter, std=0.02 if name.startswith("tail") else 0.1)
    untiled = np.asarray(inference.denoise_image(network, CAT), int)
    monkeypatch.setattr(inference, "TILE_SIZE", 16)
    assert np.abs(untiled - np.asarray(CAT)).mean() > 2
    assert np.abs(untiled - np.asarray(inference.denoise_image(network, CAT))).max() <= 1

    image = torch.rand(1, 1, 128, 128, requires_grad=True)
    network(image)[..., 60:64, 60:64].sum().backward()
    rows = image.grad.abs().sum((0, 1, 3)).nonzero()
    assert 60 - network.receptive_radius <= rows.min() < rows.max() < 64 + network.receptive_radius


@pytest.mark.parametrize("size", [(1, 1), (2, 7), (31, 18)])
@pytest.mark.parametrize("mode", ["L", "LA", "RGB", "RGBA"])
@pytest.mark.parametrize("channel_count", [1, 3])
def test_untrained_network_is_the_identity(channel_count, mode, size):
    image = PIL.Image.frombytes(mode, size, np.random.default_rng(0).bytes(4 * 31 * 18))
    network = Denoiser(channel_count, 4, 1, 1, bias=True)
    assert inference.denoise_image(network, image).tobytes() == image.tobytes()


@pytest.mark.parametrize("architecture", [(1, 4, 1, 1, True), (3, 6, 3, 2, False)])
def test_from_weights_infers_the_architecture(architecture):
    network = Denoiser(*architecture)
    nn.init.normal_(network.tail.weight)
    image = torch.rand(1, network.channel_count, 8, 8)
    assert torch.equal(Denoiser.from_weights(network.state_dict())(image), network(image))


@pytest.mark.usefixtures("no_plots")
@pytest.mark.parametrize("training_mode", ["L", "RGB"])
def test_trained_network_denoises_grayscale_and_rgb(training_mode, tmp_path):
    image_directory, astronaut = tmp_path / "photos", PIL.Image.fromarray(skimage.data.astronaut())
    image_directory.mkdir()
    astronaut.resize((128, 128)).convert(training_mode).save(image_directory / "astronaut.png")
    options = f"--train {image_directory} --steps 150 --width 16 --patch 16 --batch 8"
    options += f" --recipe plain --arms max_entropy --blocks 1 --out {tmp_path}/run"
    for mode, network in (("RGB", options.split()), ("L", ["--checkpoint", tmp_path / "run"])):
        clean = np.asarray(CAT.convert(mode), float)
        noisy = (clean + np.random.default_rng(0).normal(0, 25, clean.shape)).clip(0, 255)
        PIL.Image.fromarray(noisy.astype(np.uint8)).save(tmp_path / "noisy.png")
        run_denoise("--apply", tmp_path / "noisy.png", "-o", tmp_path / "clean.png", *network)
        with PIL.Image.open(tmp_path / "clean.png") as restored:
            assert np.std(np.asarray(restored) - clean) < 18


@pytest.mark.parametrize("name", ["gray.png", "rgb.png", "gray.pgm", "rgb.tif", "float.tif"])
@pytest.mark.parametrize("max_brightness", [0.04, 0.24])
def test_dark_high_bit_depth_image_keeps_its_brightness(name, max_brightness, tmp_path):
    source = tmp_path / name
    values = np.asarray(CAT if "rgb" in name else CAT.convert("L")) / 255 * max_brightness
    stored = np.float32(values) if name == "float.tif" else np.uint16(values * 65535)
    if source.suffix == ".tif":
        tifffile.imwrite(source, stored)
    elif source.suffix == ".png":
        source.write_bytes(imagecodecs.png_encode(stored))
    else:
        PIL.Image.fromarray(stored).save(source)
    run_denoise("--apply", source, "-o", tmp_path / "clean.png", "--checkpoint", STORED_CHECKPOINT)
    with PIL.Image.open(tmp_path / "clean.png") as restored:
        assert np.mean(restored) / 255 == pytest.approx(values.mean(), abs=0.01)


@pytest.mark.parametrize("weight", [float("nan"), float("inf"), 3e38])
def test_diverged_checkpoint_raises_and_writes_nothing(weight, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    checkpoint = torch.load(STORED_CHECKPOINT)
    checkpoint["network"]["head.weight"].fill_(weight)
    torch.save(checkpoint, "diverged.pt")
    CAT.save("photo.png")
    with pytest.raises(ValueError, match="returns NaN or infinity"):
        run_denoise("--apply", "photo.png", "-o", "clean.png", "--checkpoint", "diverged.pt")
    assert not Path("clean.png").exists()


@pytest.mark.parametrize("name", ["photo.jpg", "photo.tif"])
def test_0_1_0_checkpoint_applies_orientation_and_keeps_icc_profile(name, tmp_path):
    profile = PIL.ImageCms.ImageCmsProfile(PIL.ImageCms.createProfile("sRGB")).tobytes()
    exif = PIL.Image.Exif()
    exif[PIL.ExifTags.Base.Orientation] = 6
    CAT.save(tmp_path / name, exif=exif, icc_profile=profile)
    run_denoise(
        "--apply", tmp_path / name, "-o", tmp_path / "clean.png", "--checkpoint", STORED_CHECKPOINT
    )
    with PIL.Image.open(tmp_path / "clean.png") as restored:
        assert (restored.size, restored.info["icc_profile"]) == (CAT.size[::-1], profile)
        assert not restored.getexif()


@pytest.mark.parametrize(
    ("output_path", "checkpoint", "message"),
    [
        ("photo.png", STORED_CHECKPOINT, "is the input file"),
        ("missing/clean.png", STORED_CHECKPOINT, "directory does not exist"),
        ("clean.txt", STORED_CHECKPOINT, r"cannot write 'clean\.txt'"),
        ("clean.jpg", STORED_CHECKPOINT, r"cannot write 'clean\.jpg'.*RGBA"),
        ("clean.png", "photo.png", r"photo\.png' is corrupt or is not a checkpoint"),
        ("clean.png", "gan.pt", "not a denoiser's checkpoint"),
    ],
)
def test_invalid_arguments_raise_and_write_nothing(
    output_path, checkpoint, message, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    CAT.convert("RGBA").save("photo.png")
    torch.save({"G": {}, "log": {}}, "gan.pt")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(ValueError, match=message):
        run_denoise("--apply", "photo.png", "-o", output_path, "--checkpoint", checkpoint)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
