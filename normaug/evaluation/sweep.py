"""Evaluates a model over a range of noise levels."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, IterableDataset
from tqdm import tqdm

from normaug.core import validation
from normaug.core.options import Options
from normaug.core.range_validation import is_outside_unit_range
from normaug.core.validation import Clip, Numbers, RangeArgument
from normaug.evaluation.batches import SampleSeedGenerator, unpack_batch
from normaug.evaluation.curve import NoiseCurve
from normaug.evaluation.model_state import use_eval_mode
from normaug.evaluation.scores import Metric, ScoreFunction, make_scorer
from normaug.functional import decoupled_noise
from normaug.kernels.noise_types import NOISE_TYPES

Batch = TypeVar("Batch")

DEFAULT_SIGMAS = (0.0, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.5)


def noise_curve(
    model: Callable[[Tensor], object],
    loader: Iterable[Batch],
    sigmas: Numbers = DEFAULT_SIGMAS,
    *,
    noise_type: str = "additive",
    read_noise: float = 0.0,
    score: ScoreFunction | Metric | None = None,
    ignore_index: int | None = None,
    normalize: Callable[[Tensor], Tensor] | None = None,
    unpack: Callable[[Batch], tuple[Tensor, object]] | None = None,
    value_range: RangeArgument = None,
    clip: Clip = "auto",
    channels: Sequence[int] | None = None,
    channel_axis: int | None = None,
    device: torch.device | str | None = None,
    seed: int = 0,
    progress: bool = True,
) -> NoiseCurve:
    """Compute a model's accuracy, or another score, at each `sigma` of test noise.

    An image's noise is independent of the batch size, order and device. The model runs in eval mode
    without gradients. Its state and torch's random state are restored afterwards.

    Args:
        model: An `nn.Module`, or any callable that runs modules, taking a batch of images.
        loader: An iterable of batches, which is read once. A batch is `(images, targets)`, a
            mapping with keys such as "image" and "label", or a tensor of images that are also the
            targets.
        sigmas: The standard deviations of the noise, as fractions of the value range. For other
            types than `"additive"`, those of a value at the maximum of the range.
        noise_type: One of the types of `decoupled_noise`. The default is Gaussian noise.
        read_noise: For `"shot"`, the standard deviation of a Gaussian term, in multiples of sigma.
        score: A function of a batch's outputs and targets that returns per-sample scores or their
            mean; or a metric object with `update(outputs, targets)` and `compute()`, which is
            copied for each sigma. The default is accuracy, from one logit or one for each class.
        ignore_index: A label that the default accuracy excludes, such as 255.
        normalize: A function applied to each batch after the noise, such as `Normalize`.
        unpack: A function that converts a batch of any other form to `(images, targets)`.
        value_range: As in `decoupled_noise`. If `loader` yields normalized images, pass
            `normaug.normalized(mean, std)`.
        clip: As in `decoupled_noise`. Published scores of denoisers use False.
        channels: The indices of the channels that get noise. The default is all.
        channel_axis: As in `decoupled_noise`, such as -4 for volumes.
        device: The device to run on. The default is that of the model's parameters, or else of the
            batch.
        seed: The seed of the noise.
        progress: Whether to show a progress bar.

    Returns:
        A `NoiseCurve` with the score at each of `sigmas`, and its confidence interval.

    Example:
        >>> import torch
        >>> from normaug import noise_curve
        >>> images = torch.tensor([0.45, 0.55]).repeat(50).view(100, 1, 1, 1)
        >>> loader = [(images, torch.tensor([0, 1]).repeat(50))]
        >>> def model(x):
        ...     return torch.cat([1 - x, x], dim=1).flatten(1)
        >>> clean, noisy = noise_curve(model, loader, [0, 0.2], progress=False).scores
        >>> clean, noisy < 0.8
        (1.0, True)
    """
    sigma_values = tuple(map(validation.check_sigma, validation.to_finite_floats(sigmas)))
    if not sigma_values:
        raise ValueError(f"sigmas must be one or more finite numbers, got {sigmas!r}.")
    if isinstance(loader, Dataset) and not isinstance(loader, IterableDataset):
        raise TypeError("loader must yield batches. Use DataLoader(dataset, batch_size=64).")
    options = Options(noise_type=noise_type, read_noise=read_noise)
    if not isinstance(options.noise_type, str):
        raise ValueError(
            f"noise_type must be one name, got {noise_type!r}. Compute a curve for each type."
        )
    scorer = make_scorer(score, ignore_index, len(sigma_values))
    seed_generator, value_range = (
        SampleSeedGenerator(validation.check_seed(seed)),
        validation.check_value_range(value_range),
    )
    add_test_noise = partial(
        decoupled_noise,
        # Either way the values get independent noise, with exactly the parameter sigma.
        norm="chi" if NOISE_TYPES[options.noise_type].has_exact_norm else "fixed",
        noise_type=options.noise_type,
        read_noise=options.read_noise,
        clip=clip,
        value_range=value_range,
        channels=channels,
        channel_axis=channel_axis,
    )
    if device is None and isinstance(model, nn.Module):
        device = next((tensor.device for tensor in (*model.parameters(), *model.buffers())), None)
    rng_device = torch.device("cpu" if device is None else device)
    accelerators = [] if rng_device.type == "cpu" else [rng_device]
    fork_rng = torch.random.fork_rng(accelerators, device_type=rng_device.type)
    sample_count, has_range = 0, True

    with torch.no_grad(), use_eval_mode(model) as call_model, fork_rng:
        torch.default_generator.manual_seed(seed)  # for the loader's shuffling and random crops
        for batch in tqdm(loader, "noise curve", leave=False, disable=not progress):
            raw_images, targets = (unpack or unpack_batch)(batch)
            images = _check_images(raw_images)
            clean = images.detach().cpu()  # noise for a given seed depends on the device
            images = images.to(device)
            if value_range is None and clean.is_floating_point() and is_outside_unit_range(clean):
                has_range = False
            if normalize and (not has_range or _is_centered_twice(images, value_range, normalize)):
                raise ValueError(
                    f"normalize was given, but the loader's images, from {clean.min():.3g} to "
                    f"{clean.max():.3g}, appear normalized already. Omit normalize, or remove "
                    "Normalize from the loader. For unnormalized data, pass its value_range."
                )
            if isinstance(targets, Tensor):
                targets = targets.to(images.device)
            batch_seeds = seed_generator.generate_batch_seeds(clean)
            for index, sigma in enumerate(sigma_values):
                noisy = add_test_noise(clean, sigma, sample_ndim=clean.ndim - 1, seed=batch_seeds)
                noisy = noisy.to(images.device)
                outputs = call_model(noisy if normalize is None else normalize(noisy))
                scorer.add_batch(index, outputs, targets, images)
            sample_count += len(clean)
        if not sample_count:
            raise ValueError("loader yielded no samples. A generator can be read only once.")
        summary = scorer.compute_summary()  # a metric may draw random numbers too

    return NoiseCurve(
        sigmas=sigma_values,
        scores=summary.scores,
        score_name=scorer.name,
        count=summary.sample_count,
        has_range=has_range,
        intervals=summary.intervals,
        noise_type=options.noise_type,
        read_noise=options.read_noise,
    )


def _check_images(images: object) -> Tensor:
    if isinstance(images, Tensor) and images.ndim >= 2:
        return images.as_subclass(Tensor)
    description = (
        f"shape {tuple(images.shape)}" if isinstance(images, Tensor) else type(images).__name__
    )
    raise TypeError(
        f"images must be one tensor (N, ...), got {description}. Convert them with unpack=."
    )


def _is_centered_twice(images: Tensor, value_range: Any, normalize: Callable[..., Tensor]) -> bool:
    """Return whether `value_range` spans 0, yet `normalize` expects a non-negative range."""
    bounds = images.aminmax() if value_range == "own" else value_range or (0, 1)
    if torch.as_tensor(bounds[0]).min() >= 0:
        return False
    values = 0, 1, torch.as_tensor(bounds[1]).max().item()
    at_zero, at_one, at_max = (normalize(torch.full_like(images, x)).sum() for x in values)
    # True if the mean that `normalize` subtracts is in (0, 1) or exceeds the range's maximum.
    return bool(at_zero < 0 and (at_one > 0 or at_max < 0))
