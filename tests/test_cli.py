"""The `normaug preview` command."""

import numpy as np
import PIL.Image
import pytest
import tifffile

from normaug import sorted_samples
from normaug.cli import main
from normaug.image_files import read_image
from normaug.preview import DEFAULT_SIZE as TILE_SIZE

RANDOM_IMAGE = np.random.default_rng(0).integers(256, size=(20, 30, 3), dtype=np.uint8)


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_failed_write_keeps_the_old_preview(tmp_path, suffix):
    resource = pytest.importorskip("resource")
    source, output = tmp_path / "photo.png", tmp_path / f"grid.{suffix}"
    PIL.Image.fromarray(RANDOM_IMAGE).save(source)
    arguments = ["preview", str(source), "-o", str(output)]
    main(arguments)
    expected = {path: path.read_bytes() for path in tmp_path.iterdir()}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(SystemExit, match=r"cannot write .*grid.*too large"):
            main(arguments)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == expected


def test_command_output_matches_sorted_samples(tmp_path):
    values = RANDOM_IMAGE.astype(np.int16) - 100
    tifffile.imwrite(tmp_path / "scan.tif", values, photometric="rgb")
    options = (
        "--sigma 25/255 0.1,0.2 --norms chi fixed --count 3 --seed 5 --channels 0 2 --monochrome "
        "--value-range=-100,200,-50,150,0,100 --mean 0.1 --grain 2"
    )
    main(["preview", str(tmp_path / "scan.tif"), "-o", str(tmp_path / "out.png"), *options.split()])
    expected = sorted_samples(
        values,
        [25 / 255, (0.1, 0.2)],
        ["chi", "fixed"],
        3,
        5,
        channels=(0, 2),
        monochrome=True,
        value_range=((-100, -50, 0), (200, 150, 100)),
        mean=0.1,
        grain=2,
    )
    assert read_image(tmp_path / "out.png").tobytes() == expected.tobytes()


def test_command_selects_noise_types_size_page_and_bands(tmp_path):
    source, output = tmp_path / "stack.tif", tmp_path / "out.png"
    stack = np.random.default_rng(0).integers(4096, size=(3, 20, 30, 13), dtype="u2")
    tifffile.imwrite(source, stack, photometric="minisblack", planarconfig="contig")
    options = "--noise-type shot rician --read-noise 1/2 --size 64 --page 2 --bands 3 2 1 --seed 0"
    main(["preview", str(source), "-o", str(output), *options.split()])
    expected = sorted_samples(
        stack[2], seed=0, noise_type=("shot", "rician"), read_noise=0.5, size=64, bands=(3, 2, 1)
    )
    # Compare below the title, which names the page only for a file.
    box = (0, 32, expected.width, expected.height)
    assert read_image(output).crop(box).tobytes() == expected.crop(box).tobytes()


def make_step_image(dtype, left_value, right_value):
    return PIL.Image.fromarray(
        np.repeat(np.array([[left_value, right_value]] * 32, dtype), 16, axis=1)
    )


STEP_IMAGE = make_step_image("u1", 0, 255)
IMAGES_BY_FILENAME = {
    "one-bit.png": STEP_IMAGE.convert("1"),
    "palette.gif": STEP_IMAGE.convert("P"),
    "alpha.png": STEP_IMAGE.convert("LA"),
    "cmyk.jpg": STEP_IMAGE.convert("CMYK"),
    "16-bit.png": make_step_image("u2", 300, 65000),
    "12-bit.tif": make_step_image("u2", 300, 4000),
    "signed.tif": make_step_image("i4", -1000, 3000),
    "small-range.tif": make_step_image("i2", 0, 2),
    "float.tif": make_step_image("f4", -0.01, 1.02),
    "float-bytes.tif": make_step_image("f4", 0, 256),
    "normalized.tif": make_step_image("f4", 0, 3),
}


@pytest.mark.parametrize("filename", IMAGES_BY_FILENAME)
def test_every_image_mode_is_previewed_at_full_contrast(tmp_path, filename):
    input_path, output_path = tmp_path / filename, tmp_path / "grid.png"
    IMAGES_BY_FILENAME[filename].save(input_path)
    options = "--sigma 5/255 --norms 1,2 --count 1".split()
    main(["preview", str(input_path), "-o", str(output_path), *options])
    # The center of the only noisy tile, inside the title and the padding.
    pixels = np.asarray(read_image(output_path), float)[:, TILE_SIZE + 6 :]
    tile = pixels[52 : TILE_SIZE + 12, 26 : TILE_SIZE - 14]
    assert tile[:, :40].mean() < 40
    assert tile[:, -40:].mean() > 215


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.png -o grid.png", "missing.png.*No such file"),
        ("truncated.png -o grid.png", "truncated.png.*is truncated"),
        ("text.png -o grid.png", "text.png.*not an image"),
        ("huge.ppm -o grid.png", "huge.ppm.*exceeds limit"),
        ("photo.png -o grid.png --count 1000000", "count must be"),
        ("photo.png -o grid.png --sigma 25", "25 / 255"),
        ("photo.png -o grid.png --sigma 0.1,0.2,0.3", "sigma must be"),
        ("photo.png -o grid.png --value-range 5", "value_range must be"),
        ("photo.png -o grid.png --page 1", "page must be an index from 0 to 0"),
        ("photo.png -o grid.png --bands 0 1", "bands must be"),
        ("photo.png -o grid.png --size 0", "size must be"),
        ("photo.png -o grid.png --noise-type poisson", "noise_type.*shot"),
        ("photo.png -o grid.png --read-noise 0.5", "read_noise"),
        ("photo.png -o ./photo.png", "is the input"),
        ("photo.png -o link.png", "is the input"),
        ("photo.png -o missing/grid.png", "cannot write"),
        ("photo.png -o grid.txt", "cannot write.*png"),
    ],
)
def test_error_exits_with_one_line_and_modifies_no_files(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    PIL.Image.fromarray(np.random.default_rng(0).integers(256, size=(64, 64), dtype="u1")).save(
        "photo.png"
    )
    (tmp_path / "link.png").symlink_to("photo.png")
    (tmp_path / "truncated.png").write_bytes((tmp_path / "photo.png").read_bytes()[:2000])
    (tmp_path / "text.png").write_text("hello")
    (tmp_path / "huge.ppm").write_text("P6 50000 50000 255\n")
    expected_files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(SystemExit, match=f"^normaug: .*{message}.*$"):
        main(["preview", *arguments.split()])
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == expected_files
