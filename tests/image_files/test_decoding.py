"""Decoding of each file format, bit depth, dtype and color space."""

import io
import struct

import imagecodecs
import numpy as np
import PIL.Image
import PIL.ImageOps
import PIL.PngImagePlugin
import pytest
import tifffile

from normaug.image_files import read_image

RGBA = np.random.default_rng(0).integers(256, size=(20, 30, 4), dtype=np.uint8)
RGB, GRAY = RGBA[..., :3], RGBA[..., 0]


def scale_to_bit_depth(pixels, bit_depth, dtype=np.uint16):
    return np.rint(pixels * ((2**bit_depth - 1) / 255)).astype(dtype, order="C")


def read_array(path):
    return np.asarray(read_image(path))


@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("channel_count", [1, 2, 3, 4])
def test_16_bit_png_is_scaled_by_its_effective_bit_depth(tmp_path, bit_depth, channel_count):
    pixels = RGBA[..., :channel_count]
    values = scale_to_bit_depth(pixels, bit_depth)
    if channel_count in (2, 4):
        values[..., -1] = scale_to_bit_depth(pixels[..., -1], 16)
    (tmp_path / "image.png").write_bytes(imagecodecs.png_encode(values))
    assert np.array_equal(np.atleast_3d(read_array(tmp_path / "image.png")), pixels)


def test_scaling_covers_every_row_of_a_large_image(tmp_path):
    pixels = np.tile(RGB, (25, 11, 1))  # two full chunks and a partial one
    tifffile.imwrite(tmp_path / "image.tif", scale_to_bit_depth(pixels, 16), photometric="rgb")
    assert np.array_equal(read_array(tmp_path / "image.tif"), pixels)


TIFF_LAYOUTS = [
    {},
    {"byteorder": ">"},
    {"compression": "lzw", "predictor": True},
    {"compression": "zlib", "byteorder": ">"},
    {"tile": (16, 16)},
    {"bigtiff": True},
    {"planarconfig": "separate"},
    {"planarconfig": "separate", "compression": "zlib"},
]


@pytest.mark.parametrize("layout", TIFF_LAYOUTS, ids=str)
@pytest.mark.parametrize("pixels", [RGB, RGBA], ids=["RGB", "RGBA"])
def test_12_bit_color_tiff_is_decoded_in_every_layout(tmp_path, layout, pixels):
    values = scale_to_bit_depth(pixels, 12)
    values = np.moveaxis(values, 2, 0) if "planarconfig" in layout else values
    tifffile.imwrite(tmp_path / "image.tif", values, photometric="rgb", **layout)
    assert np.array_equal(read_array(tmp_path / "image.tif"), pixels)


@pytest.mark.parametrize("compression", [None, "lzw", "zlib", "packbits"])
@pytest.mark.parametrize("dtype", ["i2", "f4"])
def test_big_endian_grayscale_tiff_is_decoded(tmp_path, compression, dtype):
    values = (GRAY / 255 if dtype == "f4" else GRAY).astype(dtype)
    tifffile.imwrite(tmp_path / "gray.tif", values, byteorder=">", compression=compression)
    assert np.array_equal(read_array(tmp_path / "gray.tif"), GRAY)


@pytest.mark.parametrize(
    ("mode", "compression"),
    [
        *((mode, "tiff_lzw") for mode in "1 L LA P PA RGB RGBA CMYK YCbCr LAB".split()),
        *((mode, "jpeg") for mode in "L RGB CMYK YCbCr".split()),
        *(("1", compression) for compression in "raw tiff_ccitt group3 group4".split()),
    ],
)
def test_tiff_color_spaces_and_codecs_match_pillow(tmp_path, mode, compression):
    path = tmp_path / "image.tif"
    source = PIL.Image.fromarray(RGBA if mode in ("LA", "PA", "RGBA") else RGB)
    source.convert(mode).save(path, compression=compression)
    actual = read_image(path)
    with PIL.Image.open(path) as image:
        expected = np.asarray(image.convert("RGBA"), int)
    assert np.abs(np.asarray(actual.convert("RGBA")) - expected).max() <= 1


@pytest.mark.parametrize("factor", [1, 257])
def test_tiff_palette_may_have_8_or_16_bits(tmp_path, factor):
    palette = RGB.reshape(-1, 3)[:256]
    tifffile.imwrite(tmp_path / "palette.tif", GRAY, colormap=palette.T.astype("u2") * factor)
    assert np.array_equal(read_array(tmp_path / "palette.tif"), palette[GRAY])


@pytest.mark.parametrize(
    ("bit_depth", "values", "expected"),
    [
        (2, GRAY % 3, GRAY % 3 * 85),
        (4, GRAY % 3, GRAY % 3 * 17),
        (12, scale_to_bit_depth(RGB, 12), RGB),
    ],
    ids=["2", "4", "12"],
)
def test_packed_tiff_is_scaled_by_its_bit_depth(tmp_path, bit_depth, values, expected):
    # The oldest imagecodecs can unpack integers but not pack them, so rewrite the strip.
    path = tmp_path / "packed.tif"
    bits = (values[..., None] >> np.arange(bit_depth)[::-1]) & 1
    strip = np.packbits(bits.reshape(len(values), -1), axis=1).tobytes()
    tifffile.imwrite(path, values)
    with tifffile.TiffFile(path, mode="r+b") as file:
        page = file.pages.first
        page.tags["BitsPerSample"].overwrite((bit_depth,) * page.samplesperpixel)
        page.tags["StripByteCounts"].overwrite(len(strip))
        file.filehandle.seek(page.dataoffsets[0])
        file.filehandle.write(strip)
    assert np.array_equal(read_array(path), expected)


@pytest.mark.parametrize(("dtype", "max_value"), [("u1", 255), ("u2", 65535), ("f4", 1)])
@pytest.mark.parametrize("photometric", ["rgb", "minisblack", "miniswhite"])
@pytest.mark.parametrize("alpha_type", ["assocalpha", "unassalpha"])
def test_tiff_alpha_is_unpremultiplied_and_not_inverted(
    tmp_path, dtype, max_value, photometric, alpha_type
):
    colors = RGB if photometric == "rgb" else GRAY[..., None]
    alpha = 128 + RGBA[..., 3:] % 8  # a narrow range, which must not be stretched
    stored = 255 - colors if photometric == "miniswhite" else colors
    stored = stored * (alpha / 255 if alpha_type == "assocalpha" else 1)
    values = np.dstack([stored, alpha]) / 255 * max_value
    values = (values if dtype == "f4" else values.round()).astype(dtype)
    tifffile.imwrite(tmp_path / "a.tif", values, photometric=photometric, extrasamples=[alpha_type])
    assert (
        np.abs(read_array(tmp_path / "a.tif") - np.dstack([colors, alpha]).astype(int)).max() <= 1
    )


@pytest.mark.parametrize("dtype", "i1 i2 i4 i8 u2 u4 u8 f2 f4 f8".split())
@pytest.mark.parametrize(("pixels", "photometric"), [(GRAY, "minisblack"), (RGB, "rgb")])
def test_tiff_of_every_real_dtype_is_decoded(tmp_path, dtype, pixels, photometric):
    if dtype[0] == "f":
        values = pixels / 255
    else:  # span the full range of the dtype
        limits = np.iinfo(dtype)
        values = pixels.astype(object) * ((limits.max - limits.min) // 255) + limits.min
    tifffile.imwrite(tmp_path / "any.tif", values.astype(dtype), photometric=photometric)
    assert np.array_equal(read_array(tmp_path / "any.tif"), pixels)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("pixels", [GRAY, RGB, RGBA], ids=["L", "RGB", "RGBA"])
def test_tiff_orientation_matches_exif_transpose(tmp_path, orientation, pixels):
    image = PIL.Image.fromarray(pixels)
    image.getexif()[0x0112] = orientation
    expected = np.asarray(PIL.ImageOps.exif_transpose(image))
    options = {"photometric": "rgb" if pixels.ndim == 3 else "minisblack"}
    for values in (pixels, scale_to_bit_depth(pixels, 16), np.float32(pixels / 255)):
        tag = ("Orientation", "H", 1, orientation)
        tifffile.imwrite(tmp_path / "rotated.tif", values, extratags=[tag], **options)
        assert np.array_equal(read_array(tmp_path / "rotated.tif"), expected)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
def test_orientation_is_applied_despite_a_malformed_exif_tag(tmp_path, suffix):
    orientation = struct.pack("<HHII", 0x0112, 3, 1, 6)
    ascii_resolution = struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation + ascii_resolution + bytes(4)
    PIL.Image.fromarray(RGB).save(tmp_path / f"rotated.{suffix}", exif=exif)
    assert read_array(tmp_path / f"rotated.{suffix}").shape == (30, 20, 3)


@pytest.mark.parametrize("suffix", ["avif", "bmp", "gif", "jp2", "jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("fraction", [0.01, 0.5, 0.9])
def test_truncated_file_raises_value_error(tmp_path, suffix, fraction):
    if f".{suffix}" not in PIL.Image.registered_extensions():
        pytest.skip(f"Pillow has no codec for .{suffix}")
    path = tmp_path / f"truncated.{suffix}"
    PIL.Image.fromarray(RGB).save(path)
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(ValueError, match=r"^cannot read .*truncated\..*$"):
        read_image(path)


@pytest.mark.parametrize("signature", [b"", b"II*\0", b"MM\0*", b"II+\0"])
@pytest.mark.parametrize("offset", [0, 8, 132, 10**6])
def test_dicom_error_lists_the_supported_formats(tmp_path, signature, offset):
    preamble = (signature + struct.pack("<I", offset)).ljust(128, b"\0")
    (tmp_path / "scan.dcm").write_bytes(preamble + b"DICM\2\0\0\0UL\4\0" + bytes(500))
    with pytest.raises(ValueError, match="supported format: TIFF, PNG, JPEG"):
        read_image(tmp_path / "scan.dcm")


@pytest.mark.parametrize(
    "values", [GRAY, scale_to_bit_depth(GRAY, 16), GRAY / 255], ids=lambda x: x.dtype.name
)
def test_miniswhite_tiff_is_inverted(tmp_path, values):
    tifffile.imwrite(tmp_path / "negative.tif", values, photometric="miniswhite")
    assert np.array_equal(read_array(tmp_path / "negative.tif"), 255 - GRAY)


@pytest.mark.parametrize("planarconfig", ["contig", "separate"])
@pytest.mark.parametrize(("band_count", "expected"), [(2, GRAY), (3, RGB), (4, RGB)])
def test_extra_band_not_declared_as_alpha_is_not_decoded_as_alpha(
    tmp_path, planarconfig, band_count, expected
):
    values = scale_to_bit_depth(RGBA[..., :band_count], 12)
    values = np.moveaxis(values, 2, 0) if planarconfig == "separate" else values
    layout = {"photometric": "minisblack", "planarconfig": planarconfig, "compression": "zlib"}
    tifffile.imwrite(tmp_path / "bands.tif", values, extrasamples=[0] * (band_count - 1), **layout)
    assert np.array_equal(read_array(tmp_path / "bands.tif"), expected)


def test_png_transparency_key_must_match_every_channel(tmp_path):
    key = np.array([300, 20_000, 65_000], ">u2")
    encoded = imagecodecs.png_encode(np.uint16([[key, [300, 0, 0]]]))
    chunk = io.BytesIO()
    PIL.PngImagePlugin.putchunk(chunk, b"tRNS", key.tobytes())
    header_end = 33
    (tmp_path / "keyed.png").write_bytes(
        encoded[:header_end] + chunk.getvalue() + encoded[header_end:]
    )
    assert read_array(tmp_path / "keyed.png")[0, :, 3].tolist() == [0, 255]


def test_16_bit_grayscale_transparency_key_becomes_alpha(tmp_path):
    PIL.Image.fromarray(scale_to_bit_depth(GRAY, 16)).save(
        tmp_path / "keyed.png", transparency=7 * 257
    )
    assert np.array_equal(read_array(tmp_path / "keyed.png"), np.dstack([GRAY, 255 * (GRAY != 7)]))


@pytest.mark.parametrize(
    ("values", "layout", "length", "message"),
    [
        (np.zeros((8, 8, 7), "u2"), {"planarconfig": "contig"}, None, "7 bands"),
        (np.zeros((8, 8), "c8"), {}, None, "complex numbers"),
        (GRAY / 255, {"compression": "zlib"}, -200, "(deflate|zlib)"),
    ],
)
def test_unreadable_tiff_error_states_the_cause(tmp_path, values, layout, length, message):
    path = tmp_path / "unreadable.tif"
    tifffile.imwrite(path, values, photometric="minisblack", **layout)
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(ValueError, match=f"unreadable.tif.*{message}"):
        read_image(path)


def test_pillow_pixel_limit_applies_to_tiff(tmp_path, monkeypatch):
    tifffile.imwrite(tmp_path / "large.tif", GRAY / 255)
    monkeypatch.setattr(PIL.Image, "MAX_IMAGE_PIXELS", 299)
    with pytest.raises(ValueError, match="exceeds limit of 598"):
        read_image(tmp_path / "large.tif")
