"""The layout, labels and input conversion of `sorted_samples`."""

import numpy as np
import PIL.Image
import pytest
import tifffile
import torch
from scipy import stats

from normaug import normalized, sorted_samples
from normaug.image_files import read_image
from normaug.preview import DEFAULT_SIZE as TILE_SIZE

CONSTANT_IMAGE = np.full((TILE_SIZE, TILE_SIZE, 3), 128, np.uint8)
RANDOM_IMAGE = np.random.default_rng(0).integers(256, size=(20, 30, 3), dtype=np.uint8)


def crop_tiles(grid, tile_count, panel_index=0, panel_count=1):
    """Return the centers of the first `tile_count` noisy square tiles of panel `panel_index`."""
    top = panel_index * grid.height // panel_count + 32
    pixels = np.asarray(grid, float)[top + 20 : top + TILE_SIZE - 20]
    return [
        pixels[:, 26 + k * (TILE_SIZE + 6) :][:, : TILE_SIZE - 40] for k in range(1, tile_count + 1)
    ]


@pytest.mark.parametrize("size", [28, 2000])
def test_resizing_preserves_the_noise_level(size):
    grid = sorted_samples(np.full((size, size), 128, np.uint8), 0.1, ["fixed"], 1, seed=0)
    assert crop_tiles(grid, 1)[0].std() == pytest.approx(25.5, rel=0.08)


def render_single_tile(image, **options):
    return crop_tiles(sorted_samples(image, 0.05, ["fixed"], 1, seed=0, **options), 1)[0]


@pytest.fixture
def return_panels(monkeypatch):
    """Make `sorted_samples` return its panels unrendered, to expose titles and captions."""
    monkeypatch.setattr("normaug.preview.samples.render_grid", lambda clean, panels, size: panels)


def test_rows_show_evenly_spaced_level_quantiles():
    grid = sorted_samples(CONSTANT_IMAGE, [0.03, 0.06, (0.02, 0.1)], count=4, seed=0)
    probabilities = np.array([1, 3, 5, 7]) / 8
    unit_levels = [3**0.5 * probabilities, stats.halfnorm.ppf(probabilities), np.ones(4)]
    rows = [sigma * levels for sigma in (0.03, 0.06) for levels in unit_levels] + [
        0.02 + 0.08 * probabilities
    ]
    for index, levels in enumerate(rows):
        actual = [tile.std() / 255 for tile in crop_tiles(grid, 4, index, len(rows))]
        assert actual == pytest.approx(levels, rel=0.02, abs=3e-4)


@pytest.mark.usefixtures("return_panels")
@pytest.mark.parametrize(
    ("options", "n"), [({}, 3), ({"monochrome": True}, 1), ({"channels": [0, 2]}, 2)]
)
def test_captions_state_the_probability_and_level(options, n):
    (panel,) = sorted_samples(CONSTANT_IMAGE[:1, :1], 0.1, "chi", 2, **options)
    low, high = 0.1 * stats.chi(n).ppf([0.25, 0.75]) / n**0.5
    assert panel.captions == [f"25%: level {low:.3f}", f"75%: level {high:.3f}"]


@pytest.mark.usefixtures("return_panels")
def test_titles_list_nondefault_options_and_nonstandard_ranges():
    def get_title(image, **options):
        return sorted_samples(image, [(0.05, 0.1)], **options)[0].title

    assert (
        get_title(RANDOM_IMAGE)
        == get_title(RANDOM_IMAGE / 255)
        == "chi (Gaussian), sigma 0.05 to 0.1"
    )
    assert get_title(RANDOM_IMAGE.astype("u2") * 16).endswith("0.1 of the range 0 to 4095")
    assert get_title(RANDOM_IMAGE.astype("u2") * 16, value_range="own").endswith("range 0 to 4080")
    assert "range 0 to 510," in get_title(RANDOM_IMAGE * [1, 2, 3], value_range="own", channels=[1])
    options = {"mean": 0.02, "grain": 2.5, "channels": [0, 2], "monochrome": True}
    assert get_title(RANDOM_IMAGE, **options).endswith(
        "mean 0.02, grain 2.5, channels 0 2, monochrome"
    )


@pytest.mark.usefixtures("return_panels")
@pytest.mark.parametrize("empty_count", [0, 1, 37])
@pytest.mark.parametrize("background_max", [0, 20])
def test_stack_preview_skips_empty_pages(tmp_path, empty_count, background_max):
    stack = np.random.default_rng(0).integers(background_max + 1, size=(40, 20, 30), dtype="u2")
    stack[empty_count:] = RANDOM_IMAGE[..., 0].astype("u2") * 16
    tifffile.imwrite(tmp_path / "stack.tif", stack, imagej=True)
    (panel,) = sorted_samples(tmp_path / "stack.tif", 0, ["chi"], 1)
    assert panel.title.endswith(f"range 0 to 4095, page index {empty_count} of 40")
    assert np.abs(np.asarray(panel.samples[0], int) - RANDOM_IMAGE[..., 0]).max() <= 1


@pytest.mark.usefixtures("return_panels")
@pytest.mark.parametrize(
    ("shape", "expected_size"),
    [((10, 4000), (TILE_SIZE, 1)), ((9000, 1), (1, TILE_SIZE)), ((1, 1), (1, 1))],
)
def test_extreme_aspect_ratio_keeps_one_pixel(shape, expected_size):
    (panel,) = sorted_samples(np.zeros(shape, np.uint8), norms=["max_entropy"], count=1)
    assert panel.samples[0].size == expected_size


def test_grain_correlates_adjacent_pixels_at_the_same_level():
    def compute_autocorrelation(tile):
        return np.corrcoef(tile[1:].ravel(), tile[:-1].ravel())[0, 1]

    white_noise, correlated = (
        render_single_tile(CONSTANT_IMAGE),
        render_single_tile(CONSTANT_IMAGE, grain=4),
    )
    assert compute_autocorrelation(white_noise) < 0.05
    assert compute_autocorrelation(correlated) > 0.8
    assert correlated.std() == pytest.approx(white_noise.std(), rel=0.06)


def test_each_row_starts_with_the_clean_image():
    grid = np.asarray(sorted_samples(RANDOM_IMAGE, count=9, size=30))
    for panel in np.split(grid, 3):
        assert np.array_equal(panel[32:52, 6:36], RANDOM_IMAGE)


@pytest.mark.parametrize(("length", "expected_length"), [(1000, 300), (300, 300), (70, 280)])
def test_size_limits_the_tile_and_preserves_the_level(length, expected_length):
    image = np.full((length, length), 128, np.uint8)
    grid = np.asarray(sorted_samples(image, 0.1, ["fixed"], 1, seed=0, size=300), float)
    assert grid.shape == (expected_length + 54, 2 * expected_length + 18, 3)
    assert grid[32:-22, -6 - expected_length : -6].std() == pytest.approx(25.5, rel=0.06)


@pytest.mark.usefixtures("return_panels")
@pytest.mark.parametrize("read_noise", [0, 0.5])
def test_noise_types_are_side_by_side_at_the_same_level(read_noise):
    # The tolerance is over 5 standard errors for each type: a false-alarm rate under 1e-5.
    clean, level = 80 / 255, 0.08
    expected = {
        "speckle": level * clean,
        "additive": level,
        "shot": level * (clean + read_noise**2) ** 0.5,
        "rician": stats.rice(clean / level, scale=level).std(),
        "impulse": level * (clean**2 + (1 - clean) ** 2) ** 0.5,
    }
    image = np.full((400, 400, 3), 80, np.uint8)
    options = {"noise_type": list(expected), "read_noise": read_noise, "size": 400}
    (panel,) = sorted_samples(image, level, seed=0, **options)
    assert panel.title == "fixed, sigma 0.08" + ", read noise 0.5" * bool(read_noise)
    actual = [np.std(sample) / 255 for sample in panel.samples]
    assert dict(zip(panel.captions, actual, strict=True)) == pytest.approx(expected, rel=0.04)


@pytest.mark.usefixtures("return_panels")
def test_several_noise_types_have_a_row_for_each_quantile():
    panels = sorted_samples(CONSTANT_IMAGE, 0.1, ["max_entropy"], noise_type=["additive", "shot"])
    levels = 0.1 * 3**0.5 * np.array([1, 3, 5]) / 6
    for panel, percentage, level in zip(panels, (17, 50, 83), levels, strict=True):
        assert panel.title == f"max_entropy, sigma 0.1, {percentage}%: level {level:.3f}"
        assert np.std(panel.samples[0]) / 255 == pytest.approx(level, rel=0.03)


@pytest.mark.usefixtures("return_panels")
def test_title_names_a_single_noise_type():
    (panel,) = sorted_samples(RANDOM_IMAGE, norms=["chi"], noise_type="shot", monochrome=0.4)
    assert panel.title == "shot, chi, sigma 0.1, monochrome with probability 0.4"
    assert len(panel.samples) == 8


@pytest.mark.usefixtures("return_panels")
def test_channels_and_value_range_refer_to_all_bands():
    def get_pixels(image, **options):
        (panel,) = sorted_samples(image, 0.1, ["fixed"], 1, 0, **options)
        return panel.samples[0].tobytes()

    bands, maxes = [7, 3, 12], 100 * np.arange(1, 14)
    image = np.random.default_rng(0).random((20, 30, 13)) * maxes
    colors = image[..., bands]
    assert get_pixels(torch.tensor(image).permute(2, 0, 1), bands=bands) == get_pixels(colors)
    expected = get_pixels(colors, channels=[1, 2], value_range=([0] * 3, maxes[bands]))
    for value_range in (([0] * 13, maxes), ([0] * 3, maxes[bands])):
        options = {"channels": [0, 3, -1], "value_range": value_range}
        assert get_pixels(image, bands=bands, **options) == expected
    expected = get_pixels(image[..., 0], value_range=(image.min(), image.max()))
    assert get_pixels(image, bands=[0], value_range="own") == expected


def test_mean_offsets_the_values():
    assert render_single_tile(CONSTANT_IMAGE, mean=0.2).mean() == pytest.approx(128 + 51, abs=0.5)


def test_monochrome_adds_the_same_noise_to_each_channel():
    assert not np.ptp(render_single_tile(CONSTANT_IMAGE, monochrome=True), axis=2).any()


def test_only_selected_channels_receive_noise():
    assert render_single_tile(CONSTANT_IMAGE, channels=[-2]).std((0, 1)) == pytest.approx(
        [0, 12.75, 0], abs=0.3
    )


def test_value_range_rescales_the_image():
    assert render_single_tile(CONSTANT_IMAGE, value_range=(64, 384)).mean() == pytest.approx(
        51, abs=0.5
    )


def test_alpha_channel_receives_no_noise():
    transparent = np.dstack([CONSTANT_IMAGE, np.zeros((TILE_SIZE, TILE_SIZE), np.uint8)])
    assert np.unique(render_single_tile(transparent)).tolist() == [200]


def test_level_quantiles_may_exceed_one():
    *_, last_tile = crop_tiles(sorted_samples(CONSTANT_IMAGE, 1, ["gamma_distance"], 4, seed=0), 4)
    assert np.isin(last_tile, (0, 255)).mean() == pytest.approx(
        2 * stats.norm.sf(0.5 / 1.534), abs=0.02
    )


def test_equivalent_inputs_give_identical_grids_for_a_fixed_seed():
    tensor = torch.tensor(RANDOM_IMAGE).permute(2, 0, 1)
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    cases = [
        (RANDOM_IMAGE / 255, None),
        (RANDOM_IMAGE.astype("u2") * 257, None),
        (tensor, None),
        (tensor.bfloat16(), None),
        (PIL.Image.fromarray(RANDOM_IMAGE), None),
        (PIL.Image.fromarray(RANDOM_IMAGE), (0, 255)),
        (RANDOM_IMAGE.astype("u2") * 5, (0, 1275)),
        (RANDOM_IMAGE.astype("u2") * 257, "own"),
        ((tensor / 255 - mean) / std, normalized(mean, std)),
    ]
    expected = sorted_samples(RANDOM_IMAGE, seed=1)
    for image, value_range in cases:
        assert sorted_samples(image, seed=1, value_range=value_range) == expected
    assert sorted_samples(RANDOM_IMAGE, seed=2) != expected


def test_input_image_is_not_resized_in_place():
    image = PIL.Image.new("RGB", (400, 300))
    sorted_samples(image, count=1)
    assert image.size == (400, 300)


def test_masked_values_render_as_zero_and_do_not_affect_the_range():
    values = RANDOM_IMAGE / 255
    masked = np.ma.masked_greater(np.where(values > 0.5, 3 * values, values), 1)
    assert sorted_samples(masked, seed=0) == sorted_samples(values * (values <= 0.5), seed=0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"count": 0}, "count"),
        ({"size": 0}, "size must be"),
        ({"size": 64.0}, "size must be"),
        ({"size": 100_000}, "size must be an integer from 1 to 3344 for a grid of 24"),
        ({"page": 0}, "page requires image to be a path"),
        ({"noise_type": ["shot", "poisson"]}, "noise_type"),
        ({"read_noise": 0.5}, "read_noise"),
        ({"bands": [1]}, "bands must be .* from 0 to 0"),
        ({"image": torch.zeros(13, 8, 8)}, r"bands=\(3, 2, 1\)"),
        ({"image": torch.zeros(13, 8, 8), "bands": [0], "channels": [1]}, "none of bands"),
        ({"image": np.zeros((13, 64, 64)), "bands": [0]}, "bands is ambiguous"),
        ({"image": torch.zeros(64, 64, 13), "bands": [0]}, "bands is ambiguous"),
        ({"norms": []}, "norms"),
        ({"sigma": []}, "sigma must contain"),
        ({"sigma": [0.1, (0.1, 25)]}, "25 / 255"),
        ({"sigma": [(0.1, 0.2)], "norms": ["max_entropy"]}, "is a range"),
        ({"mean": -10}, "mean is a fraction"),
        ({"grain": 0.5}, "grain must be"),
        ({"channels": [1]}, "channels must be from 0 to 0"),
        ({"value_range": "own"}, "constant image"),
        ({"value_range": ((0, 0), (1, 2))}, "for 2 channels"),
        ({"norms": ["normal"]}, "norm must name"),
        ({"image": torch.zeros(2, 3, 8, 8)}, "one image"),
        ({"image": PIL.Image.new("L", (0, 8))}, "one image"),
        ({"image": torch.zeros(8, 8, 3)}, r"\(C, H, W\)"),
    ],
)
def test_invalid_argument_raises_value_error(arguments, message):
    with pytest.raises(ValueError, match=message):
        sorted_samples(**{"image": torch.zeros(8, 8)} | arguments)


def make_step_image(dtype, left_value, right_value):
    return PIL.Image.fromarray(
        np.repeat(np.array([[left_value, right_value]] * 32, dtype), 16, axis=1)
    )


@pytest.mark.parametrize(
    ("source", "name"),
    [
        (make_step_image("u1", 0, 255), "rotated.jpg"),
        (make_step_image("u2", 300, 65000), "rotated.png"),
    ],
)
def test_exif_rotation_is_applied_once(tmp_path, source, name):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    source.save(tmp_path / name, exif=exif)
    with PIL.Image.open(tmp_path / name) as unrotated:
        for image in (unrotated, read_image(tmp_path / name)):
            (tile,) = crop_tiles(sorted_samples(image, 0, ["chi"], 1), 1)
            assert tile[:40].mean() < 10 < 245 < tile[-40:].mean()
