"""The `normaug apply` command."""

import csv
import os
import shutil
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import PIL.Image
import pytest

from normaug import decoupled_noise
from normaug.apply import FileNoise
from normaug.apply.file_noise import derive_seed
from normaug.apply.file_writer import FileWriter
from normaug.apply.manifest import Manifest
from normaug.apply.paths import PathRules
from normaug.apply.workers import process_files
from normaug.cli import main

PHOTO = np.random.default_rng(0).integers(256, size=(20, 30, 3), dtype=np.uint8)


def save_image(path, values=PHOTO):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    PIL.Image.fromarray(values).save(path)


def read_pixels(path):
    with PIL.Image.open(path) as image:
        return np.asarray(image)


def read_tree(directory):
    """Return the content of each file in `directory`, except the manifest, by relative path."""
    return {
        path.relative_to(directory).as_posix(): path.read_bytes()
        for path in Path(directory).rglob("*")
        if path.is_file() and ".normaug" not in path.parts
    }


def read_levels(directory="out"):
    with open(f"{directory}/levels.csv", encoding="utf-8-sig", newline="") as file:
        return {row["path"]: float(row["level"]) for row in csv.DictReader(file)}


def run_apply(arguments="in out"):
    main(["apply", "--workers", "1", *arguments.split()])


@pytest.fixture(autouse=True)
def _create_dataset(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path in ("a.png", "cats/b.jpg", "cats/c.tif"):
        save_image(f"in/{path}")
    Path("in/notes.txt").write_text("BMI,P1\n")
    Path("in/cats/._b.jpg").write_text("resource fork")


@pytest.fixture
def get_errors(capsys):
    """Return a function that runs the command, expects it to fail, and returns its messages."""

    def run_and_get_errors(arguments="in out"):
        with pytest.raises(SystemExit, match=r"^normaug: ") as exit_info:
            run_apply(arguments)
        return capsys.readouterr().err + str(exit_info.value)

    return run_and_get_errors


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        ("", {}),
        (
            "--sigma 0.05,0.2 --monochrome",
            {"sigma": (0.05, 0.2), "norm": "chi", "monochrome": True},
        ),
        (
            "--sigma 25/255 --norms 1,2 --channels 0 2 --mean 0.1 --grain 2",
            {"sigma": 25 / 255, "norm": (1, 2), "channels": (0, 2), "mean": 0.1, "grain": 2},
        ),
        (
            "--noise-type shot rician --read-noise 0.5 --value-range 16,235",
            {"noise_type": ("shot", "rician"), "read_noise": 0.5, "value_range": (16, 235)},
        ),
    ],
)
def test_output_matches_decoupled_noise(capsys, arguments, options):
    run_apply(f"in out --seed 5 {arguments}")
    output = capsys.readouterr()
    assert "3 noisy, 1 copied, 0 already complete, 1 hidden" in output.out
    assert "4/4" in output.err
    tree, levels = read_tree("out"), read_levels()
    assert tree.keys() == {"a.png", "cats/b.png", "cats/c.tif", "notes.txt", "levels.csv"}
    assert tree["notes.txt"] == b"BMI,P1\n"
    assert list(levels) == ["./a.png", "./cats/b.png", "./cats/c.tif"]
    for path, output_path in zip(["a.png", "cats/b.jpg", "cats/c.tif"], levels, strict=True):
        expected, level = decoupled_noise(
            read_pixels(f"in/{path}"), seed=derive_seed(5, path), return_level=True, **options
        )
        np.testing.assert_array_equal(read_pixels(f"out/{output_path}"), expected)
        assert np.float32(levels[output_path]) == level


def test_output_is_independent_of_worker_count_and_subset():
    run_apply()
    shutil.copytree("in", "moved")
    run_apply("moved parallel --workers 2")
    assert read_tree("parallel") == read_tree("out")
    run_apply("in subset --exclude a.png --exclude *.tif")
    assert read_levels("subset") == {"./cats/b.png": read_levels()["./cats/b.png"]}
    assert read_tree("subset")["cats/b.png"] == read_tree("out")["cats/b.png"]


def test_levels_keep_every_path_as_text():
    names = ["=1+1.png", "-2.png", "@a.png", "1e5/007.png", 'a,"b";=c\n.png', "猫 é.png"]
    for name in names:
        save_image(f"in/{name}")
    run_apply()
    assert read_levels().keys() >= {f"./{name}" for name in names}
    assert Path("out/levels.csv").read_bytes().startswith(b'\xef\xbb\xbfpath,level\r\n"./-2.png",')


def test_each_unreadable_or_ambiguous_file_is_named_and_the_rest_is_written(get_errors):
    Path("in/empty.jpg").touch()
    Path("in/truncated.png").write_bytes(Path("in/a.png").read_bytes()[:500])
    Path("in/phone.heic").write_bytes(b"content")
    Path("in/IM0001").write_bytes(bytes(128) + b"DICM")
    shutil.copy("in/a.png", "in/no-suffix")
    Path("in/broken.png").symlink_to("missing")
    Path("in/cats/cycle").symlink_to("..")
    os.mkfifo("in/pipe.png")
    errors = get_errors()
    for name in "empty.jpg truncated.png phone.heic IM0001 no-suffix broken.png pipe.png".split():
        assert f"'{name}'" in errors
    assert "'cats/cycle': it is a symlink" in errors
    assert "8 failed" in errors
    assert len(read_levels()) == 3
    assert len(read_tree("out")) == 5


@pytest.mark.skipif(sys.platform != "linux", reason="other systems reject such a name")
def test_name_that_is_not_utf_8_is_reported(get_errors):
    shutil.copy("in/a.png", b"in/\xe9.png")
    assert "not valid UTF-8" in get_errors()
    assert len(read_levels()) == 3


def test_masks_are_copied_when_resumed_with_copy(get_errors):
    save_image("in/masks/a.bmp")
    assert "'masks/a.bmp': it may be a label" in get_errors()
    run_apply("in out --copy ./masks/")
    assert read_tree("out/masks") == read_tree("in/masks")
    assert len(read_levels()) == 3


@pytest.mark.parametrize("path", ["a.jpg", "A.bmp", "cats/b.png/d.png", "Levels.csv/d.png"])
def test_output_name_collision_writes_nothing(get_errors, path):
    save_image(f"in/{path}")
    errors = get_errors()
    assert f"'{path}'" in errors
    assert "would share an output name" in errors
    assert not Path("out").exists()


def test_append_suffix_separates_an_image_from_its_mask():
    save_image("in/a.jpg")
    run_apply("in out --append-suffix --copy a.png")
    assert "./a.jpg.png" in read_levels()
    assert read_tree("out")["a.png"] == read_tree("in")["a.png"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("in in", "overlap"),
        ("in in/cats/new", "overlap"),
        ("in/cats in", "overlap"),
        ("in link/new", "overlap"),
        ("in external/new", "overlap"),
        ("in unrelated", "not written by normaug apply"),
        ("in unrelated/a.png", "File exists"),
        ("missing out", "No such file.*missing"),
        ("in out --exclude *", "found no image"),
        ("in out --copy in/cats", "matches no file"),
        ("in out --sigma 25", "25 / 255"),
        ("in out --seed -1", "seed must be"),
        ("in out --workers 0", "--workers must be"),
    ],
)
def test_invalid_arguments_create_and_modify_no_files(tmp_path, arguments, message):
    save_image("unrelated/a.png")
    save_image("external/d.png")
    Path("link").symlink_to("in")
    Path("in/dogs").symlink_to("../external")
    expected = set(tmp_path.rglob("*")), read_tree(tmp_path)
    with pytest.raises(SystemExit, match=message):
        run_apply(arguments)
    assert (set(tmp_path.rglob("*")), read_tree(tmp_path)) == expected


@pytest.mark.parametrize("create_file", [os.link, os.symlink, shutil.copy])
@pytest.mark.parametrize("name", ["a.png", "levels.csv"])
def test_resume_never_replaces_a_foreign_file(get_errors, create_file, name):
    run_apply("in out --exclude a.png")
    Path("out", name).unlink(missing_ok=True)
    expected = read_tree("in")
    create_file(Path("in/a.png").resolve(), f"out/{name}")
    assert f"out/{name}'" in get_errors()
    assert read_tree("in") == expected
    assert Path("out", name).read_bytes() == expected["a.png"]


def test_resume_does_not_write_through_a_directory_symlink(get_errors):
    run_apply("in out --exclude cats")
    Path("out/cats").symlink_to("../in/cats")
    expected = read_tree("in")
    assert "contains a symlink" in get_errors()
    assert read_tree("in") == expected


def test_resume_writes_only_missing_files(capsys):
    run_apply()
    expected = read_tree("out")
    Path("out/a.png").unlink()
    run_apply()
    assert "1 noisy, 0 copied, 3 already complete" in capsys.readouterr().out
    assert read_tree("out") == expected


def test_resume_adopts_identical_files_without_a_record():
    run_apply("in complete")
    run_apply("in out --exclude cats")
    shutil.copytree("complete/cats", "out/cats")
    run_apply()
    assert read_tree("out") == read_tree("complete")


@pytest.mark.parametrize(
    "option", ["--seed 1", "--sigma 0.2", "--grain 2", "--value-range own", "--append-suffix"]
)
def test_resume_with_other_settings_modifies_nothing(get_errors, option):
    run_apply()
    expected = read_tree("out")
    name = option.split()[0].removeprefix("--").replace("-", "_")
    assert f"other settings ({name} was" in get_errors(f"in out {option}")
    assert read_tree("out") == expected


def test_settings_may_change_if_no_image_was_written(get_errors):
    save_image("scans/a.png", PHOTO[..., 0].astype(np.uint16))
    assert "pass --value-range" in get_errors("scans out")
    run_apply("scans out --value-range 0,4095")
    assert list(read_levels()) == ["./a.png"]


def test_mixed_bit_depths_resume_with_the_full_range(get_errors):
    save_image("in/scan.png", PHOTO[..., 0].astype(np.uint16))
    assert "--value-range full" in get_errors()
    run_apply("in out --value-range full")
    run_apply("in expected --value-range full")
    assert read_tree("out") == read_tree("expected")


def modify_last_byte(path):
    """Change the content of `path`, but neither its size nor its modification time."""
    stat, content = os.stat(path), Path(path).read_bytes()
    Path(path).write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


@pytest.mark.parametrize(
    ("modify", "path", "option", "cause"),
    [
        (modify_last_byte, "in/cats/c.tif", "", "the input 'cats/c.tif' has changed"),
        (modify_last_byte, "out/cats/c.tif", "", "its content has changed"),
        (os.remove, "in/cats/c.tif", "", "it no longer has an input"),
        (os.stat, "in/cats/c.tif", "--copy *.tif", "--copy has changed"),
    ],
)
def test_outdated_output_is_an_error_until_deleted(get_errors, modify, path, option, cause):
    run_apply()
    modify(path)
    for _ in range(2):
        errors = get_errors(f"in out {option}")
        assert f"c.tif' is outdated: {cause}" in errors
        assert "1 failed" in errors
        assert "./cats/c.tif" not in read_levels()
    Path("out/cats/c.tif").unlink()
    run_apply(f"in out {option}")
    run_apply(f"in expected {option}")
    assert read_tree("out") == read_tree("expected")


def test_concurrent_run_is_an_error(get_errors):
    with closing(Manifest(Path("out"))) as manifest:
        manifest.start_run({})
        assert "another normaug apply" in get_errors()


def test_tasks_are_submitted_lazily(tmp_path):
    tasks = iter([("a.png", None)] * 1000)
    writer = FileWriter(Path("in"), tmp_path / "out", FileNoise(), PathRules())
    with closing(process_files(writer, tasks, 1000, 1)) as results:
        next(results)
    assert len(list(tasks)) > 900


def test_killed_worker_is_an_error(get_errors, monkeypatch):
    monkeypatch.setattr("normaug.apply.workers._initialize_worker", sys.exit)
    assert "a worker process was killed" in get_errors()


def test_resume_after_sigkill_matches_an_uninterrupted_run(get_errors):
    for index in range(400):
        shutil.copy("in/a.png", f"in/{index}.png")
    command = [sys.executable, "-m", "normaug", "apply", "in", "out", "--workers", "2"]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    with subprocess.Popen(command, stderr=subprocess.PIPE, env=environment) as process:
        while process.poll() is None and len(list(Path("out").glob("*.png"))) < 20:
            time.sleep(0.002)
        process.kill()
        process.communicate(timeout=30)  # returns only after the workers have closed stderr
    assert 20 <= len(read_tree("out")) < 400
    assert "other settings" in get_errors("in out --seed 1")
    Path("out/.normaug/partial/.incomplete.partial").touch()
    run_apply()
    run_apply("in expected")
    assert read_tree("out") == read_tree("expected")
    assert not any(Path("out/.normaug/partial").iterdir())
