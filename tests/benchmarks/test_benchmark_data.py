"""Dataset loading in the benchmarks."""

import numpy as np
import PIL.Image
import pytest
import tifffile
import torch
from harness.training import data

PIXELS = np.random.default_rng(0).integers(256, size=(10, 8, 9, 3), dtype=np.uint8)
LABELS = np.arange(10) % 2
SPLITS = {"x_train": PIXELS, "y_train": LABELS, "x_test": PIXELS[:4], "y_test": LABELS[:4]}


def make_directories(root, counts):
    """Create `counts[name]` images in each `root / name`, filled with the index of `name`."""
    for directory_index, (name, count) in enumerate(counts.items()):
        (root / name).mkdir(parents=True, exist_ok=True)
        for k in range(count):
            PIL.Image.new("L", (8, 8), directory_index).save(root / name / f"{k}.png")
    return root


def load_dataset(source):
    return data.load_labeled(str(source), None, 8)


def load_arrays(directory, **arrays):
    np.savez(directory / "set.npz", **{name: x for name, x in arrays.items() if x is not None})
    return load_dataset(directory / "set.npz")


def get_contents(dataset):
    """Return (directory index, label) for each image in `dataset`."""
    return list(zip(dataset.images[:, 0, 0, 0].tolist(), dataset.labels.tolist(), strict=True))


@pytest.mark.parametrize(
    "names",
    [
        "Train Test",
        "training testing",
        "TRAIN VAL",
        "train validation",
        "train dev",
        "seg_train seg_test",
        "training_set test_set",
        "TrainImages TestImages",
        "train2017 val2017",
    ],
)
def test_common_split_names_are_recognized(tmp_path, names):
    train, test = names.split()
    counts = {f"{train}/cat": 2, f"{train}/dog": 1, f"{test}/dog": 1, f"{test}/cat": 1}
    loaded = load_dataset(make_directories(tmp_path, counts))
    assert list(map(get_contents, loaded)) == [[(0, 0), (0, 0), (1, 1)], [(3, 0), (2, 1)]]


def test_loading_prints_used_and_unused_directories(tmp_path, capsys):
    counts = {"train/cat": 3, "train/dog": 2, "test/dog": 1, "val/cat": 1, "notes": 0}
    _, test = load_dataset(make_directories(tmp_path, counts))
    assert get_contents(test) == [
        (2, 1)
    ]  # class indices do not shift if the test set lacks a class
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[0] == "Not used: 'notes', 'val'"
    assert lines[1] == f"Training: 5 images of 1×8×8, from {str(tmp_path / 'train')!r}"
    assert lines[2] == f"Test: 1 images of 1×8×8, from {str(tmp_path / 'test')!r}"
    assert [lines[3], *lines[5:]] == ["2 classes training test", "'cat' 3 0", "'dog' 2 1"]


@pytest.mark.parametrize(
    "names",
    ["car train", "bullet_train car plane test_tube", "train/a train/b", "a/images b/images"],
)
def test_class_names_are_not_treated_as_splits(tmp_path, names):
    train, test = load_dataset(make_directories(tmp_path, dict.fromkeys(names.split(), 5)))
    expected = [(k, k) for k in range(len(names.split()))]
    assert get_contents(test) == expected
    assert get_contents(train) == sorted(expected * 4)


def test_single_image_class_is_not_held_out(tmp_path):
    train, test = load_dataset(make_directories(tmp_path, {"a": 4, "b": 1, "c": 5}))
    assert (train.labels.bincount().tolist(), test.labels.tolist()) == ([4, 1, 4], [2])


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("train/a train/b val/images", "val' has the classes 'images', but training has only 'a'"),
        ("train/a train/b test/a test/B", "has the classes 'B'"),
        ("train/a train/b test", r"0\.png' is not in a class directory"),
        ("train test", "not in a class directory"),
        ("a b .", "not in a class directory"),
        ("train/a train/b test/a testing/a", "'test', 'testing' for one split"),
        ("train/a train_extra/a test/a", "'train', 'train_extra' for one split"),
        ("val/a val/b test/a test/b", "no training split"),
        ("train/a train/b holdout/a holdout/b", "'holdout', which may be splits or classes"),
        ("train/steam train/diesel car", "may be splits or classes"),
        ("learn/a learn/b check/a check/b", "may be 'check', 'learn' or 'a', 'b'"),
        ("a/train a/test b/train b/test", "may be 'a', 'b' or 'test', 'train'"),
        ("only", "two or more classes"),
    ],
)
def test_ambiguous_directory_layout_raises(tmp_path, names, message):
    with pytest.raises(ValueError, match=message):
        load_dataset(make_directories(tmp_path, dict.fromkeys(names.split(), 5)))


def test_unknown_test_class_raises_before_decoding(tmp_path):
    make_directories(tmp_path, {"train/a": 1, "train/b": 1, "val/images": 1})
    (tmp_path / "train/a/0.png").write_text("corrupt")
    with pytest.raises(ValueError, match="has the classes 'images'"):
        load_dataset(tmp_path)


def test_search_follows_symlinks_and_skips_non_image_files(tmp_path, monkeypatch):
    make_directories(tmp_path, {".set/train/a": 1, "far/b": 1, "deep": 1, "excluded/b": 1})
    root = make_directories(tmp_path / ".set", {"train/.ipynb_checkpoints": 1, "train/a/.cache": 1})
    (root / "train/b").symlink_to(tmp_path / "far/b")
    (root / "train/b/more").symlink_to(tmp_path / "deep")
    (root / "test").symlink_to(tmp_path / "excluded")
    for ignored_name in ("._0.png", "notes.txt"):
        (root / "train/a" / ignored_name).write_text("not an image")
    monkeypatch.chdir(root)
    for source in (root, ".", "../.set"):
        assert list(map(get_contents, load_dataset(source))) == [[(0, 0), (1, 1), (2, 1)], [(3, 1)]]


@pytest.mark.parametrize(
    ("link", "target", "message"),
    [
        ("train/c", "gone", "broken link"),
        ("train/a/again", "train", "the same directory"),
        ("test", "train", "the same directory"),
    ],
)
def test_broken_or_duplicate_symlink_raises(tmp_path, link, target, message):
    make_directories(tmp_path, {"train/a": 5, "train/b": 5})
    (tmp_path / link).symlink_to(tmp_path / target)
    with pytest.raises(ValueError, match=message):
        load_dataset(tmp_path)


def test_supported_npz_layouts_load_the_same_data(tmp_path):
    np.savez(tmp_path / "Train.npz", x=np.moveaxis(PIXELS, -1, 1) / 255, y=LABELS + 1.0)
    np.savez(tmp_path / "val.npz", x_val=PIXELS[:4], y_val=LABELS[:4] + 1)
    names = np.array(["cat", "dog"])[LABELS]
    datasets = [
        load_dataset(tmp_path),
        load_arrays(tmp_path, **SPLITS),
        load_arrays(tmp_path, **SPLITS | {"y_train": LABELS[:, None], "names": names}),
        load_arrays(tmp_path, **SPLITS | {"y_train": names, "y_test": names[:4].astype("S")}),
        load_arrays(tmp_path, **SPLITS | {"y_train": LABELS > 0, "y_test": LABELS[:4] > 0}),
        load_arrays(tmp_path, X_train=PIXELS, Y_train=LABELS, X_val=PIXELS[:4], Y_val=LABELS[:4]),
    ]
    for train, test in datasets:
        assert np.array_equal(train.images.permute(0, 2, 3, 1), PIXELS)
        assert torch.equal(test.images, train.images[:4])
        assert (train.labels.tolist(), test.labels.tolist()) == ([0, 1] * 5, [0, 1] * 2)


def test_data_hash_matches_stored_results(tmp_path):
    pixels = (np.arange(20 * 8 * 9 * 3) % 251).astype(np.uint8).reshape(20, 8, 9, 3)
    train, test = load_arrays(tmp_path, x=pixels, y=np.arange(20) % 3 + 1)
    assert data.hash_tensors([*train, *test]) == "b77756fd0b37"  # from 0.1.0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y_test": None}, "x_test in .* has no labels"),
        ({"y_train": None}, "x_train in .* has no labels"),
        ({"y_test": None, "y_tset": LABELS[:4]}, "x_test in .* has no labels"),
        ({"y_test": None, "test_labels": LABELS[:4]}, "got .*'test_labels'"),
        ({"x_test": None, "x_tset": PIXELS[:4]}, "got .*'x_tset'"),
        ({"x_train": None, "y_train": None}, "no training split"),
        ({"x": PIXELS, "y": LABELS}, "expected either"),
        ({"y_train": np.arange(10) % 3 / 2}, "integers or strings .* 0.5"),
        ({"y_test": np.array([0, 1, np.nan, 1])}, "integers or strings"),
        ({"y_test": np.full(4, -1)}, "has the classes -1"),
        ({"y_test": LABELS[:4].astype(str)}, "has the classes '0', '1'"),
        ({"y_train": np.eye(2)[LABELS]}, "one-hot"),
        ({"y_train": LABELS.astype(object)}, r"astype\(str\)"),
        ({"y_train": LABELS * 0, "y_test": LABELS[:4] * 0}, "two or more classes"),
        ({"x_test": PIXELS[:4, :7]}, "3×8×9, but .* of 3×7×9"),
        ({"x_train": PIXELS.reshape(10, -1)}, "must be a numeric array"),
        ({"x_train": np.zeros((10, 8, 8, 8))}, "must be a numeric array"),
        ({"x_train": PIXELS / 255, "x_test": PIXELS[:4] * 1.0}, "differ in units"),
    ],
)
def test_invalid_npz_file_raises(tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        load_arrays(tmp_path, **SPLITS | changes)


@pytest.mark.parametrize("length", [0, 100, -30])
def test_truncated_npz_error_names_the_file(tmp_path, length):
    load_arrays(tmp_path, **SPLITS)
    (tmp_path / "cut.npz").write_bytes((tmp_path / "set.npz").read_bytes()[:length])
    with pytest.raises(ValueError, match=r"cannot read .*cut\.npz"):
        load_dataset(tmp_path / "cut.npz")


def test_unlabeled_images_load_only_without_classes(tmp_path):
    np.savez(tmp_path / "faces.npz", x=PIXELS)
    for source in (tmp_path / "faces.npz", make_directories(tmp_path / "flat", {".": 10})):
        assert len(data.load_images(str(source), None, 8)) == 8
        with pytest.raises(ValueError, match=r"no labels|not in a class directory"):
            load_dataset(source)


OUTLIER_CASES = {
    "floats, small outlier": (PIXELS / np.float32(255), 1.7),
    "floats, large outlier": (PIXELS / np.float32(255), 500),
    "floats, no-data value": (PIXELS / np.float32(255), -9999),
    "12 bits, small outlier": (np.rint(PIXELS * (4095 / 255)).astype(np.uint16), 5000),
    "12 bits, hot pixel": (np.rint(PIXELS * (4095 / 255)).astype(np.uint16), 65535),
}


@pytest.mark.parametrize(("values", "outlier"), OUTLIER_CASES.values(), ids=OUTLIER_CASES)
def test_outlier_does_not_change_the_scale(tmp_path, values, outlier):
    values = values.copy()
    values[0, 0, 0, 0] = outlier
    for k, image in enumerate(values):
        directory = tmp_path / ("test" if k < 4 else "train") / str(k % 2)
        directory.mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(directory / f"{k}.tif", image[:, :8], photometric="rgb")
    by_class = [0, 2, 1, 3, 4, 6, 8, 5, 7, 9]
    train, test = load_dataset(tmp_path)
    loaded = [torch.cat([test.images, train.images])[np.argsort(by_class)]]
    train_images, test_sets = data.load_denoising_sets(tmp_path / "train", [tmp_path / "test"])
    loaded += [torch.stack(test_sets["test"] + train_images)[np.argsort(by_class)]]
    train, test = load_arrays(
        tmp_path, x_train=values[4:], y_train=LABELS[4:], x_test=values[:4], y_test=LABELS[:4]
    )
    loaded += [torch.cat([test.images, train.images])[..., :8]]
    for images in loaded:
        assert np.array_equal(
            images.permute(0, 2, 3, 1).flatten()[1:], PIXELS[:, :, :8].ravel()[1:]
        )


def test_dark_split_uses_the_shared_scale(tmp_path, capsys):
    bright = np.rint(PIXELS[..., 0] * (4095 / 255)).astype(np.uint16)
    dark = bright[:4] // 20
    _, test = load_arrays(tmp_path, **SPLITS | {"x_train": bright, "x_test": dark})
    assert test.images.max() == 13
    assert "from the value range 0 to 4095" in capsys.readouterr().out
    for name, image in (("bright", bright[0]), ("dark", dark[0])):
        (tmp_path / name).mkdir()
        PIL.Image.fromarray(image).save(tmp_path / name / "0.png")
    _, test_sets = data.load_denoising_sets(tmp_path / "bright", [tmp_path / "dark"])
    assert torch.equal(test_sets["dark"][0], test.images[0])


@pytest.mark.parametrize("other", [PIXELS[1].astype(np.float32), PIXELS[1] * np.uint16(257)])
def test_files_in_different_units_raise(tmp_path, other):
    tifffile.imwrite(tmp_path / "a.tif", PIXELS[0] / 255, photometric="rgb")
    tifffile.imwrite(tmp_path / "b.tif", other, photometric="rgb")
    with pytest.raises(ValueError, match=r"differ in units: .*a\.tif.* and .*b\.tif"):
        data.read_images(data.list_image_files(tmp_path))


def test_denoising_test_images_are_excluded_from_training(tmp_path, capsys):
    make_directories(tmp_path, {"gray": 11, "gray/excluded": 2})
    train_images, test_sets = data.load_denoising_sets(
        tmp_path / "gray", [tmp_path / "gray/excluded"]
    )
    max_values = [int(image.max()) for image in train_images + test_sets["excluded"]]
    assert max_values == [0] * 11 + [1] * 2
    assert "Training: 11 grayscale images" in capsys.readouterr().out
    train_images, test_sets = data.load_denoising_sets(tmp_path / "gray", None)
    assert (len(train_images), len(test_sets["held-out"])) == (11, 2)


def test_denoising_test_images_use_the_training_color_mode(tmp_path):
    make_directories(tmp_path, {"gray": 11})

    (tmp_path / "red").mkdir()
    PIL.Image.new("RGB", (8, 8), "red").save(tmp_path / "red/0.png")
    train_images, test_sets = data.load_denoising_sets(tmp_path / "gray", [tmp_path / "red"])
    assert (train_images[0].shape, test_sets["red"][0][:, 0, 0].tolist()) == ((1, 8, 8), [76])
    _, test_sets = data.load_denoising_sets(tmp_path / "red", [tmp_path / "gray"])
    assert test_sets["gray"][0].shape == (3, 8, 8)


def test_denoising_test_image_below_min_size_raises(tmp_path):
    make_directories(tmp_path, {"gray": 1, "red": 1})
    with pytest.raises(ValueError, match=r"0\.png' has a side shorter than 11"):
        data.load_denoising_sets(tmp_path / "gray", [tmp_path / "red"], min_size=11)
