"""Decoding a file as a `StoredImage`, and encoding it without loss."""

import io

import imagecodecs
import numpy as np
import PIL.Image
import PIL.ImageCms
import pytest
import tifffile

from normaug.image_files.lossless import encode_png, encode_tiff
from normaug.image_files.stored_image import decode_stored_image

ORIENTATION_TAG = 274
SRGB_PROFILE = PIL.ImageCms.ImageCmsProfile(PIL.ImageCms.createProfile("sRGB")).tobytes()


def make_values(channel_count, dtype="u1"):
    values = np.random.default_rng(0).integers(2**16, size=(12, 20, channel_count))
    return (values / 2**16 if np.dtype(dtype).kind == "f" else values).astype(dtype).squeeze()


def save_with_pillow(image, format_name, **options):
    file = io.BytesIO()
    image.save(file, format_name, **options)
    return file.getvalue()


def save_with_tifffile(values, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, values, **options)
    return file.getvalue()


def decode_content(content):
    return decode_stored_image(content, "input")


RGB_IMAGE = PIL.Image.fromarray(make_values(3))
TWO_FRAMES = {"save_all": True, "append_images": [RGB_IMAGE.rotate(180)]}


@pytest.mark.parametrize("dtype", ["u1", "u2"])
@pytest.mark.parametrize("channel_count", [1, 2, 3, 4])
def test_png_round_trip_keeps_values_and_dtype(channel_count, dtype):
    values = make_values(channel_count, dtype)
    image = decode_content(imagecodecs.png_encode(values))
    assert image.alpha_indices == {2: [1], 4: [3]}.get(channel_count, [])
    np.testing.assert_array_equal(imagecodecs.png_decode(encode_png(image)), values, strict=True)


@pytest.mark.parametrize("dtype", ["u1", "u2", "i2", "i4", "f2", "f4", "f8"])
@pytest.mark.parametrize(
    ("channel_count", "options", "alpha_indices"),
    [
        (1, {}, []),
        (3, {"photometric": "rgb", "byteorder": ">"}, []),
        (3, {"photometric": "rgb", "planarconfig": "separate"}, []),
        (4, {"photometric": "rgb", "extrasamples": [0]}, []),
        (5, {"photometric": "rgb", "extrasamples": [2, 0]}, [3]),
        (3, {"photometric": "minisblack", "planarconfig": "contig"}, []),
        (13, {"photometric": "minisblack", "planarconfig": "separate"}, []),
    ],
)
def test_tiff_round_trip_keeps_values_and_layout(channel_count, options, alpha_indices, dtype):
    values = make_values(channel_count, dtype)
    if options.get("planarconfig") == "separate":
        values = np.moveaxis(values, 2, 0)
    content = save_with_tifffile(values, **options)
    image = decode_content(content)
    assert image.alpha_indices == alpha_indices
    with (
        tifffile.TiffFile(io.BytesIO(content)) as expected,
        tifffile.TiffFile(io.BytesIO(encode_tiff(image))) as actual,
    ):
        np.testing.assert_array_equal(actual.asarray(), values, strict=True)
        assert actual.pages[0].photometric == expected.pages[0].photometric
        assert actual.pages[0].extrasamples == expected.pages[0].extrasamples


@pytest.mark.parametrize("format_name", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_orientation_and_profile_are_kept_and_pixels_are_not_rotated(format_name):
    exif = PIL.Image.Exif()
    exif[ORIENTATION_TAG] = 6
    content = save_with_pillow(RGB_IMAGE, format_name, exif=exif, icc_profile=SRGB_PROFILE)
    image = decode_content(content)
    assert image.values.shape == (12, 20, 3)
    for encode in (encode_png, encode_tiff):
        with PIL.Image.open(io.BytesIO(encode(image))) as output:
            assert output.getexif()[ORIENTATION_TAG] == 6
            assert output.info["icc_profile"] == SRGB_PROFILE


def test_cmyk_becomes_rgb_without_its_profile():
    profile = SRGB_PROFILE[:16] + b"CMYK" + SRGB_PROFILE[20:]
    content = save_with_pillow(RGB_IMAGE.convert("CMYK"), "JPEG", icc_profile=profile)
    with PIL.Image.open(io.BytesIO(encode_png(decode_content(content)))) as output:
        assert (output.mode, output.info.get("icc_profile")) == ("RGB", None)


@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_transparent_color_becomes_alpha(dtype):
    values = make_values(1, dtype)
    content = save_with_pillow(PIL.Image.fromarray(values), "PNG", transparency=int(values[0, 0]))
    alpha = decode_content(content).values[..., 1]
    np.testing.assert_array_equal(alpha, (values != values[0, 0]) * np.iinfo(dtype).max)


@pytest.mark.parametrize(("mode", "compression"), [("P", None), ("1", None), ("1", "group4")])
def test_indexed_tiff_is_expanded_and_oriented_once(mode, compression):
    source = RGB_IMAGE.convert(mode)
    options = {"compression": compression, "tiffinfo": {ORIENTATION_TAG: 3}}
    image = decode_content(save_with_pillow(source, "TIFF", **options))
    assert image.is_indexed
    with PIL.Image.open(io.BytesIO(encode_tiff(image))) as output:
        expected = source.convert("RGB" if mode == "P" else "L").rotate(180)
        np.testing.assert_array_equal(np.asarray(output), np.asarray(expected))


def test_16_bit_pgm_is_uint16():
    values = make_values(1, "u2")
    image = decode_content(b"P5 20 12 65535\n" + values.astype(">u2").tobytes())
    np.testing.assert_array_equal(image.values[..., 0], values, strict=True)


def test_thumbnails_do_not_count_as_frames():
    file = io.BytesIO()
    with tifffile.TiffWriter(file) as writer:
        writer.write(make_values(3)[::2, ::2], subfiletype=1)
        writer.write(make_values(3))
    np.testing.assert_array_equal(decode_content(file.getvalue()).values, make_values(3))
    assert decode_content(save_with_pillow(RGB_IMAGE, "MPO", **TWO_FRAMES)).values.shape[2] == 3


STACK = np.zeros((5, 16, 16), "u1")
INVALID_FILES = {
    "gif": (save_with_pillow(RGB_IMAGE, "GIF", **TWO_FRAMES), "2 frames"),
    "apng": (save_with_pillow(RGB_IMAGE, "PNG", **TWO_FRAMES), "2 frames"),
    "stack": (save_with_tifffile(STACK), "5 frames"),
    "one-entry stack": (save_with_tifffile(STACK, imagej=True, truncate=True), "5 frames"),
    "volume": (save_with_tifffile(STACK, volumetric=True, tile=(16, 16)), "5 frames"),
    "16-bit ppm": (b"P6 1 1 65535\n" + bytes(6), "maximum value 65535"),
    "12-bit pgm": (b"P5 1 1 4095\n" + bytes(2), "maximum value 4095"),
    "sgi": (save_with_pillow(RGB_IMAGE, "SGI"), "format SGI is unsupported"),
    "truncated": (save_with_pillow(RGB_IMAGE, "JPEG")[:-50], "truncated"),
    "premultiplied with a band": (
        save_with_tifffile(make_values(5), photometric="rgb", extrasamples=[1, 0]),
        "drop its extra bands",
    ),
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_file_that_would_lose_data_raises(name):
    content, message = INVALID_FILES[name]
    with pytest.raises(ValueError, match=f"cannot read 'input'.*{message}"):
        decode_content(content)


def test_png_rejects_floats():
    with pytest.raises(ValueError, match=r"PNG cannot store .* float32"):
        encode_png(decode_content(save_with_tifffile(make_values(1, "f4"))))
