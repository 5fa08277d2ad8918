"""The noise, seed and label detection for one file."""

import io

import imagecodecs
import numpy as np
import PIL.Image
import pytest
import tifffile

from normaug import decoupled_noise
from normaug.apply import FileNoise
from normaug.apply.file_noise import derive_seed

PHOTO = np.random.default_rng(0).integers(100, 156, size=(64, 80, 3), dtype=np.uint8)
MASK = np.kron(np.arange(4, dtype=np.uint8).reshape(2, 2), np.ones((32, 40), np.uint8))


def encode_values(values, path):
    if path.endswith(".png"):
        return imagecodecs.png_encode(values)
    file = io.BytesIO()
    tifffile.imwrite(file, values, photometric="rgb")
    return file.getvalue()


def add_file_noise(values, path="a.png", **options):
    noisy = FileNoise(**options).convert_file(path, encode_values(values, path))
    decode = imagecodecs.png_decode if path.endswith(".png") else imagecodecs.tiff_decode
    return decode(noisy.content), noisy.level


def test_seed_is_the_documented_hash_of_the_normalized_path():
    # The first 16 digits of: printf '7:test/\xc3\xa9.jpg' | sha256sum
    assert (
        derive_seed(7, "test/\u00e9.jpg")
        == derive_seed(7, "test/e\u0301.jpg")
        == 0x99821F23A94A4992
    )


@pytest.mark.parametrize(
    ("path", "values", "value_range", "width"),
    [
        ("a.png", PHOTO, None, 255),
        ("a.png", PHOTO, "full", 255),
        ("a.png", PHOTO.astype(np.uint16) * 257, "full", 65535),
        ("a.png", PHOTO.astype(np.uint16) * 16, (0, 4095), 4095),
        ("a.tif", PHOTO.astype(np.int16), "full", 65535),
        ("a.tif", PHOTO / np.float32(255), None, 1),
    ],
)
def test_level_is_the_rms_of_the_noise(path, values, value_range, width):
    noisy, level = add_file_noise(values, path, sigma=(0.03, 0.08), value_range=value_range)
    assert noisy.dtype == values.dtype
    assert 0.03 < level < 0.08
    assert np.sqrt(np.mean((noisy - values.astype(float)) ** 2)) / width == pytest.approx(
        level, rel=0.005
    )


def test_alpha_is_unchanged_and_does_not_affect_the_noise():
    noisy, _ = add_file_noise(np.dstack([PHOTO, PHOTO[..., 0]]))
    np.testing.assert_array_equal(noisy[..., 3], PHOTO[..., 0])
    np.testing.assert_array_equal(
        noisy[..., :3], decoupled_noise(PHOTO, seed=derive_seed(0, "a.png"))
    )


@pytest.mark.parametrize(
    ("path", "values", "options", "message"),
    [
        ("a.png", PHOTO.astype(np.uint16), {}, "'a.png'.*--value-range full"),
        ("a.png", PHOTO, {"value_range": (0, 4095)}, "exceeds its 8-bit range"),
        ("a.tif", PHOTO.astype(np.float32), {}, "float values from 100 to 155"),
        ("a.png", np.dstack([PHOTO, MASK]), {"channels": [3]}, "channels"),
        ("/data/a.png", PHOTO, {}, "must be relative"),
    ],
)
def test_ambiguous_range_or_invalid_argument_raises(path, values, options, message):
    with pytest.raises(ValueError, match=message):
        add_file_noise(values, path, **options)


@pytest.mark.parametrize(
    ("path", "image", "cause"),
    [
        ("masks/1.png", PIL.Image.fromarray(PHOTO), "word 'masks'"),
        ("a_gtFine_color.png", PIL.Image.fromarray(PHOTO), "word 'gt'"),
        ("SegmentationClass/1.png", PIL.Image.fromarray(PHOTO), "word 'Segmentation'"),
        ("1.png", PIL.Image.fromarray(PHOTO).quantize(), "palette"),
        ("1.png", PIL.Image.fromarray(PHOTO).convert("1"), "fewer than 8 bits"),
        ("1.png", PIL.Image.fromarray(MASK), "constant regions"),
        ("1.png", PIL.Image.fromarray(MASK * 60).convert("RGB"), "constant regions"),
    ],
)
def test_possible_label_raises_unless_declared_as_an_image(path, image, cause):
    file = io.BytesIO()
    image.save(file, "PNG")
    with pytest.raises(ValueError, match=f"may be a label.*{cause}"):
        FileNoise(images=["other"]).convert_file(path, file.getvalue())
    noisy = FileNoise(0.01, "fixed", images=[path]).convert_file(path, file.getvalue())
    expected = np.asarray(image.convert("L" if image.mode in ("1", "L") else "RGB"), float)
    assert 1 < (imagecodecs.png_decode(noisy.content) - expected).std() < 3


@pytest.mark.parametrize(
    ("path", "values"),
    [
        ("unlabeled/length.png", PHOTO),
        ("low-light.png", PHOTO[..., 0] % 4),
        ("black-background.png", np.pad(np.arange(256, dtype="u1").reshape(16, 16), 100)),
        (
            "small-digit.png",
            np.pad(np.arange(1, 21, dtype="u1").reshape(20, 1), [(4, 4), (13, 14)]),
        ),
    ],
)
def test_image_with_few_values_is_not_a_label(path, values):
    assert not np.array_equal(add_file_noise(values, path, norm="fixed")[0], values)
