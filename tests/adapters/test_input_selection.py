"""Tests of which items in a sample get noise."""

import collections
import copy
import dataclasses
import itertools
import types

import numpy as np
import PIL.Image
import pytest
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

from normaug import DecoupledNoise, decoupled_noise
from normaug.adapters import input_selection

Pair = collections.namedtuple("Pair", ["first", "second"])
DepthAndImage = collections.namedtuple("DepthAndImage", ["depth", "image"])


@dataclasses.dataclass(frozen=True)
class Record:
    label: object
    image: object


class BatchFeature(collections.UserDict):
    """Mimics the output of a Hugging Face processor."""


def expect_noise(item):
    """Record that `item` is expected to get noise, and return it."""
    EXPECTED_NOISY_ITEMS.append(item)
    return item


EXPECTED_NOISY_ITEMS = []


def make_tensor(*shape):
    return torch.full(shape or (3, 8, 8), 0.5)


def make_array(*shape):
    return np.full(shape or (8, 8, 3), 0.5, np.float32)


def make_pil_image(mode="RGB"):
    return PIL.Image.new(mode, (8, 8), "grey")


def flatten_sample(sample):
    if dataclasses.is_dataclass(sample):
        sample = vars(sample)
    if isinstance(sample, collections.abc.Mapping):
        sample = list(sample.values())
    if isinstance(sample, (list, tuple, collections.deque)):
        return [leaf for item in sample for leaf in flatten_sample(item)]
    return [sample]


MASK = tv_tensors.Mask(torch.ones(8, 8))
BOXES = tv_tensors.BoundingBoxes([[0, 0, 4, 4]], format="XYXY", canvas_size=(8, 8))
POSE = torch.eye(4)
UNAMBIGUOUS_CASES = [
    ({"mask": make_array(), "image": expect_noise(make_array())}, None),
    ({"boxes": make_array(2, 4), "img": expect_noise(make_array(8, 8))}, None),
    ({"label": make_tensor(), "Image": expect_noise(make_tensor()), "name": "cat"}, None),
    ({"mask": make_pil_image("L"), "image": expect_noise(make_pil_image())}, None),
    (
        {
            "images": [expect_noise(make_pil_image()), expect_noise(make_pil_image())],
            "masks": [make_pil_image(), make_pil_image()],
        },
        None,
    ),
    (
        {
            "image": expect_noise(make_tensor()),
            "GT_boxes": make_tensor(2, 4),
            "mask2": make_tensor(),
        },
        None,
    ),
    ({"image": {"data": expect_noise(make_tensor()), "affine": POSE}}, None),
    ({"image": expect_noise(make_tensor()), "gt": {"image": make_tensor()}}, None),
    (
        {
            "target": {"image": make_tensor()},
            "in": {"depth": make_tensor(), "image": expect_noise(make_tensor())},
        },
        None,
    ),
    ({"frames": [{"rgb": expect_noise(make_tensor()), "depth": make_tensor()}]}, None),
    ({"frames": [{"left": expect_noise(make_tensor()), "id": "a"} for _ in range(3)]}, None),
    ({"rgb": expect_noise(make_tensor()), "meta": {"frame": POSE}}, None),
    ({"rgb": expect_noise(make_tensor()), "mask": make_tensor()}, None),
    ({"scan": expect_noise(make_array(8, 8)), "masks": make_array()}, None),
    ({"rgb": expect_noise(make_tensor()), "video": "a.mp4", "frames": []}, None),
    (
        {
            "x": expect_noise(make_tensor()),
            "y": make_tensor(8),
            "valid": make_tensor() > 0,
            "video": "a.mp4",
        },
        None,
    ),
    ({"frame": 3, "data": expect_noise(make_tensor())}, None),
    (
        BatchFeature(pixel_mask=make_tensor(), pixel_values=expect_noise(make_tensor(1, 3, 8, 8))),
        None,
    ),
    (
        BatchFeature(
            pixel_values=[expect_noise(make_array()), expect_noise(make_array())],
            input_ids=make_array(2, 5),
        ),
        None,
    ),
    (collections.OrderedDict(mask=make_tensor(), image=expect_noise(make_tensor())), None),
    (types.MappingProxyType({"mask": make_tensor(), "image": expect_noise(make_tensor())}), None),
    (Record(make_tensor(), expect_noise(make_tensor())), None),
    (DepthAndImage(make_tensor(), expect_noise(make_tensor())), None),
    ((expect_noise(make_tensor()), make_tensor(8, 8)), None),
    ((expect_noise(make_tensor()), make_tensor()), None),
    ((expect_noise(make_tensor()), {"mask": make_pil_image("L"), "video": "cats.mp4"}, 7), None),
    ((expect_noise(make_pil_image("L")), make_tensor(1, 8, 8)), None),
    ([expect_noise(make_tensor(2, 3, 8, 8)), make_tensor(2, 8, 8).long()], None),
    ([expect_noise(make_tensor(2, 3, 8, 8)), make_tensor(2)], None),
    ([expect_noise(make_array()), {"boxes": make_tensor(2, 4), "matrix": POSE}], None),
    ((expect_noise(make_array()), make_tensor(2), 3, MASK, BOXES), None),
    ((7, {"image": expect_noise(make_tensor())}), None),
    (collections.deque([expect_noise(make_tensor()), "cat"]), None),
    (
        [
            {"mask": make_tensor(), "image": expect_noise(make_tensor())},
            {"image": expect_noise(make_tensor())},
        ],
        None,
    ),
    (
        (
            make_tensor(),
            expect_noise(tv_tensors.Image(make_tensor())),
            make_pil_image(),
            MASK,
            BOXES,
        ),
        None,
    ),
    (
        {
            "a": expect_noise(tv_tensors.Image(make_tensor())),
            "b": [expect_noise(tv_tensors.Video(make_tensor()[None]))],
        },
        None,
    ),
    (
        {
            "left": expect_noise(make_tensor()),
            "image": make_tensor(),
            "right": expect_noise(make_pil_image()),
        },
        ("left", "right"),
    ),
    (
        (
            make_tensor(),
            expect_noise(make_pil_image()),
            [expect_noise(make_array()), expect_noise(make_array())],
        ),
        (1, -1),
    ),
    (({"scan": expect_noise(make_tensor()), "depth": make_tensor()}, make_tensor()), "scan"),
    (DepthAndImage(expect_noise(make_tensor()), make_tensor()), 0),
    (expect_noise(make_tensor()), [0]),
]


@pytest.mark.parametrize(("sample", "keys"), UNAMBIGUOUS_CASES)
def test_only_selected_images_change(sample, keys):
    before = flatten_sample(sample)
    output = DecoupledNoise(norm="fixed", keys=keys)(sample)
    assert type(output) is type(sample)
    assert all(old is current for old, current in zip(before, flatten_sample(sample), strict=True))
    for old, new in zip(before, flatten_sample(output), strict=True):
        if any(old is item for item in EXPECTED_NOISY_ITEMS):
            assert type(new) is type(old)
            assert not np.array_equal(new, old)
        else:
            assert new is old


@pytest.mark.parametrize(
    ("sample", "keys", "message"),
    [
        ((make_tensor(), make_pil_image("L")), None, r"later item .* sample\[0\], sample\[1\]"),
        ((make_pil_image(), make_pil_image("L")), None, "later item"),
        ((make_tensor(), make_tensor(), 1), None, "later item"),
        ((POSE, {"image": make_tensor()}), None, "later item"),
        (v2.FiveCrop(4)(make_tensor()), None, "later item"),
        (v2.TenCrop(4)(make_pil_image()), None, "later item"),
        ((make_tensor(8, 8), make_tensor()), None, "may be the mask"),
        ((make_tensor(2, 4), make_array()), None, "may be the mask"),
        ([make_array(), make_array(8, 8)], None, "a list may hold"),
        (((make_tensor(), make_tensor()), 3), None, "item of a sequence"),
        ({"frames": [(make_tensor(), make_tensor())]}, None, "item of a sequence"),
        (("a.jpg", make_tensor()), None, "item of a sequence"),
        ((None, make_tensor()), None, "item of a sequence"),
        ([make_tensor(100).byte(), make_pil_image("L")], None, "item of a sequence"),
        (("a.jpg", {"normals": make_tensor()}), None, r"sample\[0\] is not an image"),
        ({"x": make_tensor(), "y": make_tensor(8, 8)}, None, r"sample\['x'\], sample\['y'\]"),
        ({"image": make_tensor(), "image2": make_tensor()}, None, "several items"),
        ({"image": make_tensor(), "right": make_tensor()}, None, "several items"),
        ({"image": make_tensor(), "target_image": make_tensor()}, None, "several items"),
        ({"image": make_tensor(), "clean": {"image": make_tensor()}}, None, "several items"),
        (({"image": make_tensor()}, {"image": make_tensor()}), None, "several items"),
        ({"rgb": make_tensor(), "frame": POSE}, None, "several items"),
        ({"frames": [{"rgb": make_tensor(), "normals": make_tensor()}]}, None, "several items"),
        (Pair(make_tensor(), make_tensor()), None, "several items"),
        ({"image": "cat.jpg", "normals": make_tensor()}, None, r"\['image'\] is not an image"),
        ({"image": None, "normals": make_tensor()}, None, "is not an image"),
        ({"pixel_values": [[1]], "normals": make_tensor()}, None, "is not an image"),
        ({"t1": {"data": make_tensor(), "affine": POSE}}, "t1", "different numbers of axes"),
        (
            {"image": make_pil_image(), "depth": tv_tensors.Image(make_tensor())},
            None,
            "not under the image key",
        ),
        (({"boxes": make_tensor(2, 4)}, make_tensor(8, 8)), None, "may be a label"),
        ({"image": {"mask": make_tensor()}}, None, "found no"),
        ({"file": "cat.jpg", "gt_mask": make_tensor()}, None, "found no"),
        (BatchFeature(pixel_values=[[[0.5]]]), None, "found no"),
        ((MASK, BOXES, 3), None, "found no"),
        (MASK, None, "found no"),
        (types.SimpleNamespace(image=make_tensor()), None, "found no"),
        ("cat.jpg", None, "found no"),
        (make_tensor(5), None, "at least 2 axes"),
        ({"image": make_tensor()}, ("image", "right"), "no image under 'right'"),
        ({"image": make_tensor(), "mask": MASK}, "mask", "no image under 'mask'"),
        ((make_tensor(), 3), 2, "no image under 2"),
        (make_tensor(), "image", "no image under 'image'"),
    ],
)
def test_ambiguous_sample_raises_error_that_names_keys(sample, keys, message):
    with pytest.raises(ValueError, match=message) as exception_info:
        DecoupledNoise(keys=keys)(sample)
    assert "keys=" in str(exception_info.value)


def test_each_image_gets_independent_noise():
    left, right = DecoupledNoise(norm="fixed", keys=(0, 1))(make_tensor(), make_tensor())
    assert not torch.equal(left, right)


def test_vector_is_selected_when_sample_ndim_is_1():
    vector, label = DecoupledNoise(sample_ndim=1)(make_tensor(16), torch.tensor(3))
    assert vector.std() > 0
    assert label == 3


@pytest.mark.parametrize("length", range(4))
def test_selection_does_not_depend_on_list_length(length):
    noise, images = DecoupledNoise(norm="fixed"), [make_tensor() for _ in range(length)]
    for sample in (images, (images, [{"boxes": make_tensor(2, 4)}] * length), {"views": images}):
        with pytest.raises(ValueError, match="keys="):
            noise(sample)
    outputs = noise({"images": images, "masks": images})["images"]
    outputs += DecoupledNoise(norm="fixed", keys="views")({"views": images})["views"]
    outputs += [row["rgb"] for row in noise({"frames": [{"rgb": x} for x in images]})["frames"]]
    assert [bool(output.std() > 0) for output in outputs] == [True] * 3 * length


@pytest.mark.parametrize(
    "image", [make_array(), make_array(8, 8), make_tensor(1, 8, 8), make_pil_image("L")]
)
@pytest.mark.parametrize("masks", [make_array(2, 8, 8), make_array(0, 8, 8), make_array(0), []])
def test_selection_does_not_depend_on_grayscale_or_instance_count(image, masks):
    noise = DecoupledNoise(norm="fixed")
    for sample in ((image, masks), (image, {"masks": masks}), {"scan": image, "masks": masks}):
        noisy_image, *target = flatten_sample(noise(sample))
        assert not np.array_equal(noisy_image, image)
        assert all(leaf is masks for leaf in target)


class LazyRow(collections.abc.MutableMapping):
    """Like the rows of Hugging Face datasets, it cannot be constructed from a dict."""

    def __init__(self, table, formatter):
        self.table, self.formatter = table, formatter

    def __getitem__(self, key):
        return self.formatter(self.table[key])

    def __iter__(self):
        return iter(self.table)

    def __len__(self):
        return len(self.table)

    __setitem__ = __delitem__ = None


@pytest.mark.parametrize(
    "column", [make_pil_image(), [make_pil_image(), make_pil_image("L")]], ids=["row", "batch"]
)
def test_mapping_that_cannot_be_constructed_becomes_dict(column):
    output = DecoupledNoise(norm="fixed")(LazyRow({"image": column, "label": 3}, copy.copy))
    assert (type(output), output["label"]) == (dict, 3)
    assert all(np.std(image) > 0 for image in flatten_sample(output["image"]))


@pytest.mark.parametrize(
    "make_sample",
    [
        lambda x: (x, {"boxes": x[0], "gt_masks": x, "id": 3}),
        lambda x: [x, x.long()],
        lambda x: {"scan": x, "mask": x, "name": "a"},
        lambda x: {"images": [x], "masks": []},
        lambda x: DepthAndImage(image=x, depth=x),
    ],
)
def test_selection_traces_in_one_graph(make_sample):
    torch.compiler.reset()
    noise = torch.compile(DecoupledNoise(norm="fixed"), fullgraph=True, backend="eager")
    sample = make_sample(make_tensor())
    pairs = zip(flatten_sample(sample), flatten_sample(noise(sample)), strict=True)
    assert sum(not np.array_equal(before, after) for before, after in pairs) == 1


@pytest.mark.parametrize("shape", [(64, 28, 28), (500, 8, 8), (200, 128, 64), (9, 64, 64)])
@pytest.mark.parametrize("options", [{"grain": 3}, {"monochrome": True}, {"channels": [0]}])
def test_grayscale_stack_raises_if_option_needs_channel_axis(shape, options):
    with pytest.raises(ValueError, match=r"channel_axis=.*sample_ndim=2"):
        decoupled_noise(make_array(*shape), **options)
    assert decoupled_noise(make_array(*shape), channel_axis=-1, **options).std() > 0


def test_grayscale_tensor_stack_raises_with_monochrome():
    with pytest.raises(ValueError, match=r"channel_axis=-3.*sample_ndim=2"):
        decoupled_noise(make_tensor(64, 28, 28), monochrome=True)


def test_unambiguous_shapes_need_no_channel_axis():
    assert decoupled_noise(make_array(64, 28, 28), grain=3, sample_ndim=2).std() > 0
    assert decoupled_noise(make_tensor(64, 28, 28), grain=3).std() > 0
    for image in (make_array(32, 32, 13), make_tensor(13, 32, 32), make_tensor(2, 64, 28, 28)):
        assert decoupled_noise(image, grain=3, monochrome=True).std() > 0


def test_shortcut_agrees_with_the_full_selection():
    image = torch.rand(3, 4, 4)
    images = [image, image[0], tv_tensors.Image(image), image.numpy(), PIL.Image.new("L", (4, 4))]
    labels = [3, "a.jpg", None, [], torch.arange(4), image > 0.5, tv_tensors.Mask(image[0])]
    leaves = images + labels
    nested = [[leaf] for leaf in leaves] + [Record(leaf, 0) for leaf in leaves]
    nested += [{key: leaf} for key in ("boxes", "image", "normals") for leaf in leaves]
    match_count = 0
    for first, other, min_ndim in itertools.product(leaves, leaves + nested, (1, 2)):
        for sample in ((first, other), {"image": first, "other": other}, (first, 0, other)):
            key = input_selection.find_only_image(sample, min_ndim)
            if key is not None:
                [(path, _)] = input_selection.select_images(sample, None, min_ndim)
                assert path == (key,)
                match_count += 1
    assert match_count > 1000
