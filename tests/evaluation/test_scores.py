"""Tests of `noise_curve`'s scores: single logits, `ignore_index` and metric objects."""

import pytest
import torch
from torch import nn

from normaug import noise_curve

IMAGES = torch.rand(23, 3, 6, 6, generator=torch.Generator().manual_seed(0))
MASKS = IMAGES.argmax(1)
SIGMAS = (0, 0.1, 0.4)


def make_batches(images, targets, batch_size=5):
    return list(zip(images.split(batch_size), targets.split(batch_size), strict=True))


def compute_noisy_images(sigma):
    batches = []
    noise_curve(batches.append, [IMAGES], [sigma], score=lambda *_: 0)
    return batches[0]


@pytest.fixture
def torchmetrics():
    return pytest.importorskip("torchmetrics")


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.float32])
@pytest.mark.parametrize(
    ("logit_index", "label_index"),
    [
        (..., ...),
        ((..., None), ...),
        (..., (..., None)),
        ((..., None), (..., None)),
    ],
)
def test_single_logit_classification_thresholds_at_zero(logit_index, label_index, dtype):
    labels = IMAGES[:, 0, 0, 0] > 0.3
    loader = make_batches(IMAGES, labels[label_index].to(dtype))
    curve = noise_curve(lambda x: (x[:, 0, 0, 0] - 0.5)[logit_index], loader, [0])
    assert curve.scores == (((IMAGES[:, 0, 0, 0] > 0.5) == labels).sum().item() / 23,)


def test_single_logit_segmentation_matches_two_logits():
    masks = (IMAGES[:, :1] > IMAGES[:, 1:2]).long()
    masks[:, :, 0] = 255
    options = {"loader": make_batches(IMAGES, masks), "sigmas": SIGMAS, "ignore_index": 255}
    curve = noise_curve(lambda x: x[:, :1] - x[:, 1:2], **options)
    assert curve == noise_curve(lambda x: x[:, [1, 0]], **options)
    assert curve.scores[0] == 1 > curve.scores[1]
    assert noise_curve(lambda x: x[:, :1] * torch.nan, **options).scores == (0, 0, 0)


def test_single_probability_raises():
    images, labels = torch.tensor([[0.8], [0.2]]), torch.tensor([1, 0])
    loader = make_batches(images, labels, 1)
    with pytest.raises(ValueError, match=r"model\(x\) - 0.5"):
        noise_curve(nn.Identity(), loader)
    batches = iter(loader * 200)
    with pytest.raises(ValueError, match="Ambiguous outputs"):
        noise_curve(nn.Identity(), batches, [0])
    assert list(batches)  # it raised before the last batch
    # The first logit alone is in [0, 1].
    assert noise_curve(lambda x: x - 0.5, loader, [0]).scores == (1,)


@pytest.mark.parametrize(
    ("ignore_index", "dtype"), [(255, torch.uint8), (-100, torch.int64), (0, torch.float32)]
)
def test_ignore_index_gives_accuracy_over_labeled_pixels(ignore_index, dtype):
    masks = MASKS.clone()
    masks[:5] = masks[10:, :4] = ignore_index  # the whole first batch, and parts of others
    is_labeled = masks != ignore_index
    loader = make_batches(IMAGES, masks.to(dtype))
    curve = noise_curve(nn.Identity(), loader, [0.3], ignore_index=ignore_index)
    expected = (compute_noisy_images(0.3).argmax(1) == masks)[is_labeled].double().mean()
    assert curve.scores == pytest.approx([expected.item()])
    assert curve.count == 18


def test_ignored_samples_are_excluded_from_count_and_interval():
    images, labels = IMAGES[:, :, 0, 0], MASKS[:, 0, 0].clone()
    labels[:8] = -1
    actual = noise_curve(nn.Identity(), make_batches(images, labels), ignore_index=-1)
    assert actual == noise_curve(nn.Identity(), [(images[8:], labels[8:])])


class MaxError:
    """A metric with neither `reset` nor `__call__`."""

    def __init__(self):
        self.errors = []

    def update(self, outputs, targets):
        self.errors.append((outputs - targets).abs().max())

    def compute(self):
        return max(self.errors)


def test_metric_is_copied_for_each_sigma():
    metric = MaxError()
    curve = noise_curve(nn.Identity(), IMAGES.split(5), [0.1, 0], score=metric)
    assert curve.scores == ((compute_noisy_images(0.1) - IMAGES).abs().max().item(), 0)
    assert (curve.score_name, curve.count, curve.intervals) == ("MaxError", 23, None)
    assert metric.errors == []


def test_metric_class_raises():
    with pytest.raises(TypeError, match=r"Pass MaxError\(\.\.\.\)"):
        noise_curve(nn.Identity(), [IMAGES], score=MaxError)


@pytest.mark.parametrize("name", ["jaccard", "mean_iou"])
def test_torchmetrics_iou_matches_direct_computation(torchmetrics, name):
    if name == "jaccard":
        metric, model = torchmetrics.JaccardIndex("multiclass", num_classes=3), torch.clone
    else:
        metric = pytest.importorskip("torchmetrics.segmentation").MeanIoU(3, input_format="index")
        model = lambda x: x.argmax(1)  # noqa: E731
    expected = [metric.clone()(model(compute_noisy_images(x)), MASKS).item() for x in SIGMAS]
    metric.update(model(1 - IMAGES), MASKS)
    result_before = metric.compute()
    loader = make_batches(IMAGES, MASKS)
    curve = noise_curve(lambda x: {"out": model(x)}, loader, SIGMAS, score=metric)
    assert curve.scores == pytest.approx(expected)
    assert (metric.update_count, metric.compute()) == (1, result_before)


def test_metric_that_was_used_in_training_is_copied(torchmetrics):
    metric = torchmetrics.MeanSquaredError()
    metric(IMAGES.clone().requires_grad_(), 1 - IMAGES)
    assert noise_curve(nn.Identity(), [IMAGES], [0], score=metric).scores == (0,)


def test_metric_may_be_undefined_on_first_batch(torchmetrics):
    batches = IMAGES[:, 0, 0, :1].split(1)
    assert noise_curve(nn.Identity(), batches, [0], score=torchmetrics.R2Score()).scores == (1,)


def test_metric_with_several_results_raises_on_first_batch(torchmetrics):
    per_class = torchmetrics.JaccardIndex("multiclass", num_classes=3, average="none")
    for metric in (per_class, torchmetrics.MetricCollection([per_class])):
        batches = iter(make_batches(IMAGES, MASKS))
        with pytest.raises(ValueError, match="must return one number"):
            noise_curve(nn.Identity(), batches, score=metric)
        assert len(list(batches)) == 4


def test_metric_copy_moves_to_model_device():
    class DeviceMetric(nn.Linear):
        def update(self, outputs, targets):
            self.is_on_device = self.weight.device == outputs.device

        def compute(self):
            return self.is_on_device

    metric = DeviceMetric(1, 1)
    assert noise_curve(torch.neg, [IMAGES], [0], score=metric, device="meta").scores == (1,)
    assert metric.weight.is_cpu
