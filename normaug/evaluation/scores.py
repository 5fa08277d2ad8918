"""Accumulates a score for each sigma over the batches: accuracy, a function or a metric object."""

import contextlib
import copy
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from normaug.core.validation import is_integer
from normaug.evaluation.accuracy import compare_with_labels, get_logits, has_single_logit
from normaug.evaluation.intervals import Interval, compute_interval, is_binary

ScoreFunction = Callable[..., Tensor | np.ndarray | Sequence[float] | float]

# After this many samples with a single output in [0, 1], the model is assumed to end in a sigmoid.
_SIGMOID_SAMPLE_COUNT = 256


class Metric(Protocol):
    """An object that accumulates a score, such as a torchmetrics metric."""

    def update(self, outputs: Any, targets: Any, /) -> object: ...

    def compute(self) -> object: ...


class ScoreSummary(NamedTuple):
    scores: tuple[float, ...]
    intervals: tuple[Interval, ...] | None
    sample_count: int


class Scorer(Protocol):
    name: str

    def add_batch(self, sigma_index: int, outputs: object, targets: object, images: Tensor) -> None:
        """Score the model's `outputs` for the batch `images` at one sigma."""

    def compute_summary(self) -> ScoreSummary: ...


def make_scorer(score: Any, ignore_index: object, sigma_count: int) -> Scorer:
    """Validate `score` and `ignore_index`, and return the scorer that they select."""
    if score is None:
        if ignore_index is None or is_integer(ignore_index):
            return _AccuracyScorer(ignore_index, sigma_count)
        raise TypeError(f"ignore_index must be one integer, such as 255, got {ignore_index!r}.")
    if ignore_index is not None:
        raise ValueError(
            "ignore_index applies only to the default accuracy, but score was given. Pass "
            "ignore_index to the metric's constructor, or mask the targets in the score function."
        )
    is_metric = all(callable(getattr(score, name, None)) for name in ("update", "compute"))
    if is_metric and isinstance(score, type):
        raise TypeError(f"score must be an instance, got a class. Pass {score.__name__}(...).")
    if is_metric:
        return _MetricScorer(score, sigma_count)
    if callable(score):
        return _FunctionScorer(score, sigma_count)
    raise TypeError(
        "score must be a function of (outputs, targets), or an object with update and compute "
        f"methods, got {score!r}. Omit it for accuracy."
    )


class _WeightedMeans:
    """The weighted mean over samples at each sigma."""

    def __init__(self, sigma_count: int) -> None:
        self._sums = [0.0] * sigma_count
        self.scores: list[list[Tensor]] = [[] for _ in range(sigma_count)]
        self._weights: list[Tensor] = []  # they are the same for every sigma

    def add_samples(self, sigma_index: int, scores: Tensor, weights: Tensor | None = None) -> None:
        weights = torch.ones_like(scores) if weights is None else weights
        self._sums[sigma_index] += float((scores * weights).sum())
        self.scores[sigma_index].append(scores)
        if sigma_index == 0:
            self._weights.append(weights)

    def compute_summary(self, is_proportion: bool) -> ScoreSummary:
        weights = torch.cat(self._weights)
        intervals = tuple(
            compute_interval(torch.cat(batches), weights, is_proportion) for batches in self.scores
        )
        return ScoreSummary(
            tuple(score_sum / float(weights.sum()) for score_sum in self._sums),
            None if all(math.isnan(lower) for lower, _ in intervals) else intervals,
            len(weights),
        )


class _AccuracyScorer:
    name = "accuracy"

    def __init__(self, ignore_index: int | None, sigma_count: int) -> None:
        self._ignore_index = ignore_index
        self._means = _WeightedMeans(sigma_count)
        self._may_be_probabilities = True
        self._sample_count = 0

    def add_batch(self, sigma_index: int, outputs: object, targets: object, images: Tensor) -> None:
        logits = get_logits(outputs)
        masks = compare_with_labels(logits, targets, self._ignore_index)
        assert isinstance(logits, Tensor)
        correct, labeled = (_average_per_sample(mask, len(images)) for mask in masks)
        has_labels = labeled > 0
        self._means.add_samples(sigma_index, (correct / labeled)[has_labels], labeled[has_labels])
        self._may_be_probabilities = (
            self._may_be_probabilities
            and has_single_logit(logits)
            and not ((logits < 0) | (logits > 1)).any()
            and not logits.isnan().all()
        )
        if sigma_index == 0:
            self._sample_count += len(images)
        if self._sample_count >= _SIGMOID_SAMPLE_COUNT:
            self._reject_probabilities()

    def compute_summary(self) -> ScoreSummary:
        if not any(map(len, self._means.scores[0])):
            raise ValueError(
                f"every label equals ignore_index={self._ignore_index}, so accuracy is undefined. "
                "Pass the value that marks unlabeled targets."
            )
        self._reject_probabilities()
        return self._means.compute_summary(is_proportion=True)

    def _reject_probabilities(self) -> None:
        if self._may_be_probabilities:
            raise ValueError(
                "Ambiguous outputs: model has one output channel, and all its values are in "
                "[0, 1]. As logits, they never predict class 0. If they are probabilities, pass "
                "lambda x: model(x) - 0.5 as the model. If they are logits, pass "
                "score=lambda outputs, targets: (outputs > 0).view_as(targets) == targets."
            )


class _FunctionScorer:
    name = "score"

    def __init__(self, function: ScoreFunction, sigma_count: int) -> None:
        self._function = function
        self._means = _WeightedMeans(sigma_count)
        self._has_batch_means = False
        self._sample_count = 0

    def add_batch(self, sigma_index: int, outputs: object, targets: object, images: Tensor) -> None:
        scores = _to_float64(self._function(outputs, targets))
        if scores.ndim == 0:  # a batch mean is one score with the weight of the whole batch
            self._has_batch_means |= len(images) > 1
            weight = scores.new_full((1,), len(images))
            self._means.add_samples(sigma_index, scores[None].clone(), weight)
        else:
            self._means.add_samples(sigma_index, _average_per_sample(scores, len(images)))
        if sigma_index == 0:
            self._sample_count += len(images)

    def compute_summary(self) -> ScoreSummary:
        is_proportion = all(is_binary(torch.cat(batches)) for batches in self._means.scores)
        summary = self._means.compute_summary(is_proportion)
        intervals = None if self._has_batch_means else summary.intervals
        return ScoreSummary(summary.scores, intervals, self._sample_count)


class _MetricScorer:
    def __init__(self, metric: Metric, sigma_count: int) -> None:
        self.name = type(metric).__name__
        self._metrics = [_copy_metric(metric) for _ in range(sigma_count)]
        for metric_copy in self._metrics:
            if hasattr(metric_copy, "reset"):
                metric_copy.reset()
        self._sample_count = 0

    def add_batch(self, sigma_index: int, outputs: object, targets: object, images: Tensor) -> None:
        metric = self._metrics[sigma_index]
        if isinstance(metric, nn.Module):
            metric.to(images.device)
        metric.update(get_logits(outputs), targets)
        if sigma_index == 0:
            if not self._sample_count:
                self._check_result_early(metric)
            self._sample_count += len(images)

    def compute_summary(self) -> ScoreSummary:
        scores = tuple(self._to_scalar(metric.compute()) for metric in self._metrics)
        return ScoreSummary(scores, None, self._sample_count)

    def _check_result_early(self, metric: Metric) -> None:
        """Raise after the first batch, not the last, if `metric` does not compute a scalar."""
        result: object = 0.0
        # A valid metric, such as AUROC or R2, may warn or raise with the samples of one batch.
        with warnings.catch_warnings(action="ignore"), contextlib.suppress(Exception):
            result = _copy_metric(metric).compute()
        self._to_scalar(result)

    def _to_scalar(self, result: Any) -> float:
        try:
            return float(_to_float64(result))
        except (TypeError, ValueError, RuntimeError):
            raise ValueError(
                f"score's {self.name}.compute() must return one number, got {result!r}. Pass one "
                "metric that averages over classes and samples, such as with average='macro'."
            ) from None


def _copy_metric(metric: Metric) -> Metric:
    # torchmetrics caches its last result with the autograd graph, on which `deepcopy` raises.
    owners = metric.modules() if isinstance(metric, nn.Module) else [metric]
    detached_tensors = {
        id(value): value.detach().clone()
        for owner in owners
        for value in getattr(owner, "__dict__", {}).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    return copy.deepcopy(metric, detached_tensors)


def _to_float64(values: object) -> Tensor:
    if isinstance(values, Tensor):
        values = values.cpu()  # before the conversion, since MPS has no float64
    return torch.as_tensor(values, dtype=torch.float64)


def _average_per_sample(scores: Tensor, sample_count: int) -> Tensor:
    if len(scores) != sample_count:
        raise ValueError(
            f"score must return a value for each of the batch's {sample_count} samples, "
            f"or their mean, got shape {tuple(scores.shape)}."
        )
    return _to_float64(scores).reshape(sample_count, -1).mean(1)
