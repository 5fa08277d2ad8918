"""Inference of the value range in `scale_to_bytes`."""

import numpy as np
import pytest

from normaug.image_files import scale_to_bytes

RGBA = np.random.default_rng(0).integers(256, size=(20, 30, 4), dtype=np.uint8)
RGB, GRAY = RGBA[..., :3], RGBA[..., 0]


def scale_to_bit_depth(pixels, bit_depth, dtype=np.uint16):
    return np.rint(pixels * ((2**bit_depth - 1) / 255)).astype(dtype, order="C")


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (np.int16([0, 1, 2]), [0, 128, 255]),
        (np.int16([0, 10, 50]), [0, 51, 255]),
        (np.int16([0, 100, 200]), [0, 100, 200]),
        (np.int16([-1000, 0, 3000]), [0, 64, 255]),
        (np.int16([-32768, 0, 1, 2]), [0, 0, 128, 255]),
        (np.uint16([30000, 30100, 30500]), [0, 51, 255]),
        (np.int64([0, 1, 5]) + 10**12, [0, 51, 255]),
        (np.array([False, True]), [0, 255]),
        (np.array([0.0, 0.04, 0.2]), [0, 10, 51]),  # an underexposed image is not stretched
        (np.array([0.0, 2e-9, 1e-8]), [0, 51, 255]),
        (np.array([-0.05, 0.2, 1.05]), [0, 51, 255]),
        (np.array([-0.05, -0.03, 0.05]), [0, 51, 255]),
        (np.array([-1.0, -0.6, 1.0]), [0, 51, 255]),
        (np.array([-9999.0, 0.0, 1.0]), [0, 0, 255]),
        (np.array([np.nan, -np.inf, 0.2, 0.6, np.inf]), [0, 0, 51, 153, 255]),
        (np.array([np.nan]), [0]),
        (np.array([0.2, 0.2]), [51, 51]),
        (np.array([-5.0, -5.0]), [0, 0]),
    ],
    ids=str,
)
def test_inferred_range_maps_values_to_expected_bytes(values, expected):
    assert scale_to_bytes(values).tolist() == expected


@pytest.mark.parametrize("sentinel", [-9999, 9999, np.finfo("f4").min, np.nan])
@pytest.mark.parametrize("row_fraction", [0.001, 0.7])
@pytest.mark.parametrize(("range_min", "range_max"), [(0, 1), (-40, 310)])
def test_no_data_sentinels_do_not_affect_the_range(sentinel, row_fraction, range_min, range_max):
    pixels = np.tile(GRAY, (60, 40))  # larger than SAMPLE_SIZE
    values = (range_min + pixels / 255 * (range_max - range_min)).astype("f4")
    sentinel_row_count = int(row_fraction * len(values))
    values[:sentinel_row_count] = sentinel
    assert np.array_equal(scale_to_bytes(values)[sentinel_row_count:], pixels[sentinel_row_count:])


@pytest.mark.parametrize("range_min", [0, -1024])
def test_distinct_hot_pixels_do_not_affect_the_range(range_min):
    values = np.append(np.arange(4096), np.linspace(20_000, 60_000, 30)).astype(int) + range_min
    assert scale_to_bytes(values)[[0, 2048, 4095, -1]].tolist() == [0, 128, 255, 255]


def test_single_nonzero_pixel_determines_the_range():
    values = np.zeros((2000, 2000), np.uint16)
    values[3, 5] = 2048
    assert scale_to_bytes(values)[3, 5] == 128


@pytest.mark.parametrize("dtype", ["u2", "i4", "f4"])
@pytest.mark.parametrize("bright_fraction", [0.005, 0.01, 0.03])
def test_range_is_narrowed_if_most_values_are_low(dtype, bright_fraction):
    rng = np.random.default_rng(0)
    values = rng.gamma(4, 200, 200_000)
    bright_count = int(bright_fraction * values.size)
    values[:bright_count] = rng.uniform(4096, 65535, bright_count)
    values = (values / 65535 if dtype == "f4" else values).astype(dtype)
    assert 50 < np.median(scale_to_bytes(values)) < 150


def test_sparse_line_art_is_not_saturated():
    pixels = np.pad(GRAY, 100)
    assert np.array_equal(scale_to_bytes(scale_to_bit_depth(pixels, 16)), pixels)
