"""The `page` and `bands` arguments of `read_image`."""

import numpy as np
import PIL.Image
import pytest
import tifffile

from normaug.image_files import read_image

STACK = np.random.default_rng(0).integers(256, size=(2, 13, 20, 30), dtype=np.uint8)
BANDS_FIRST = STACK[0]
BANDS_LAST = np.moveaxis(BANDS_FIRST, 0, -1)


@pytest.mark.parametrize("suffix", ["tif", "gif", "png"])
@pytest.mark.parametrize("page", [0, 5, -1])
def test_page_selects_a_frame(tmp_path, suffix, page):
    path = tmp_path / f"stack.{suffix}"
    first_frame, *other_frames = map(PIL.Image.fromarray, BANDS_FIRST)
    first_frame.save(path, save_all=True, append_images=other_frames)
    assert np.array_equal(read_image(path, page=page).convert("L"), BANDS_FIRST[page])


def test_page_conflicts_with_bands_that_index_the_pages(tmp_path):
    tifffile.imwrite(tmp_path / "stack.tif", BANDS_FIRST)
    with pytest.raises(ValueError, match="omit page or bands"):
        read_image(tmp_path / "stack.tif", page=2, bands=[1])


def test_page_may_be_empty_or_differ_in_shape(tmp_path):
    pages = [np.zeros((20, 30), "u1"), BANDS_FIRST[0], BANDS_LAST[:9, :, :3]]
    for values in pages:
        tifffile.imwrite(tmp_path / "stack.tif", values, append=True)
    for index, values in enumerate(pages):
        assert np.array_equal(read_image(tmp_path / "stack.tif", page=index), values)


@pytest.mark.parametrize(
    ("values", "layout"),
    [
        (BANDS_LAST, {"photometric": "minisblack", "planarconfig": "contig"}),
        (BANDS_LAST, {"photometric": "rgb", "planarconfig": "contig"}),
        (BANDS_FIRST, {"photometric": "minisblack", "planarconfig": "separate"}),
        (BANDS_FIRST, {}),
        (BANDS_FIRST, {"metadata": None}),
        (BANDS_FIRST, {"imagej": True}),
    ],
)
@pytest.mark.parametrize("bands", [[-1, 2, 7], [11]])
def test_bands_are_selected_in_each_tiff_layout(tmp_path, values, layout, bands):
    tifffile.imwrite(tmp_path / "bands.tif", values, **layout)
    actual = np.atleast_3d(read_image(tmp_path / "bands.tif", bands=bands))
    assert np.array_equal(actual, BANDS_LAST[..., bands])


@pytest.mark.parametrize(("axes", "flavor"), [("ZCYX", "imagej"), ("ZCYX", "ome"), ("CZYX", "ome")])
def test_bands_select_the_channel_axis_of_a_hyperstack(tmp_path, axes, flavor):
    values = STACK if axes == "ZCYX" else STACK.swapaxes(0, 1)
    tifffile.imwrite(tmp_path / "stack.tif", values, metadata={"axes": axes}, **{flavor: True})
    for page, index in [(None, 0), (1, 1)]:
        actual = read_image(tmp_path / "stack.tif", page=page, bands=(3, 2, 1))
        assert np.array_equal(actual, np.dstack(STACK[index, [3, 2, 1]]))


@pytest.mark.parametrize(
    ("planarconfig", "arguments", "message"),
    [
        ("contig", {}, "13 bands.*--bands 3 2 1"),
        ("contig", {"bands": (0, 1, 13)}, "bands must be .* from 0 to 12"),
        ("contig", {"bands": (0, 1)}, "bands must be"),
        ("contig", {"bands": (0, 12, -1)}, "distinct"),
        ("contig", {"bands": (0.0, 1, 2)}, "bands must be"),
        (None, {"bands": (0, 1, 2)}, "bands is ambiguous"),
        (None, {"page": 20}, "page must be an index from 0 to 19"),
        (None, {"page": 1.0}, "page must be"),
    ],
)
def test_invalid_selection_raises_value_error(tmp_path, planarconfig, arguments, message):
    path = tmp_path / "bands.tif"
    tifffile.imwrite(path, BANDS_LAST, photometric="minisblack", planarconfig=planarconfig)
    with pytest.raises(ValueError, match=message):
        read_image(path, **arguments)
