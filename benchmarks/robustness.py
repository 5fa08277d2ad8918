"""Train a classifier under each noise condition; test it on corrupted and adversarial images."""

import argparse
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from harness.training import batches, conditions, data, evaluation, experiment, plots, tables
from harness.training.attack import run_pgd_attack
from harness.training.classifiers import BUILTIN_MODELS, ClassificationTask, make_recipe
from harness.training.data import LabeledImages
from harness.training.experiment import TrainingRun
from harness.training.loop import train_network
from harness.training.output_directory import check_output_directory, get_image_directory
from torch import Tensor, nn
from torch.nn import functional

from normaug.image_files import read_image

ATTACK_STEP_COUNT = 20
MAX_DEFAULT_SIZE = 256  # limits memory use, since the whole dataset is loaded


def parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = experiment.make_parser(__doc__, conditions.CONDITION_NAMES, "0.15 0.4", step_count=250)
    add = parser.add_argument
    data.add_source_options(parser)
    add(
        "--size",
        type=experiment.parse_positive_int,
        help="size to resize image files to (default: 32 for small and residual, otherwise "
        f"their median size, up to {MAX_DEFAULT_SIZE})",
    )
    add(
        "--model",
        default="small",
        help="small, residual, or any torchvision or timm model; timm/NAME selects timm if "
        "both have the name (default: small)",
    )
    add("--pretrained", action="store_true", help="start from the library's weights")
    add(
        "--lr",
        type=experiment.parse_fraction,
        help="peak learning rate of a library model (default: 0.001, or 0.0001 if pretrained)",
    )
    add("--flip", action="store_true", help="apply random horizontal flips in training")
    add("--trivial-augment", action="store_true", help="apply TrivialAugment before the noise")
    add(
        "--validate",
        action="store_true",
        help="evaluate on 20%% of the training images, to tune settings without the test set",
    )
    add(
        "--per-severity",
        type=experiment.parse_positive_int,
        help="test images at each severity (default: all)",
    )
    add("--corrupted", type=Path, help="also test on this CIFAR-10-C directory")
    add(
        "--radii",
        type=experiment.parse_radius,
        nargs="*",
        default=[0.5, 1.0, 2.0],
        help="L2 radii of the attack, on images in [0, 1]; empty skips it (default: 0.5 1 2)",
    )
    add(
        "--attacked",
        type=experiment.parse_positive_int,
        default=100,
        help="test images to attack (default: 100)",
    )
    options = parser.parse_args(arguments)
    if options.validate and options.corrupted:
        parser.error("--corrupted cannot be combined with --validate: CIFAR-10-C has test images")
    return options


def get_default_size(options: argparse.Namespace) -> int:
    """Return 32, or for a library model the median shorter side of about 100 image files."""
    directory = get_image_directory(options.data)
    if directory is None or options.model in BUILTIN_MODELS:
        return 32
    files = data.list_image_files(directory)
    sample = files[:: max(len(files) // 100, 1)]
    sides = [min(read_image(file, MAX_DEFAULT_SIZE).size) for file in sample]
    return min(statistics.median_low(sides), MAX_DEFAULT_SIZE)


def split_validation_set(examples: LabeledImages) -> tuple[LabeledImages, LabeledImages]:
    """Split `examples` into 80% for training and 20% for validation, stratified by class."""
    is_held_out = torch.zeros(len(examples.labels), dtype=torch.bool)
    is_held_out[examples.labels.argsort(stable=True)[4::5]] = True
    if not is_held_out.any():
        raise ValueError("--validate needs at least 5 training images")
    return examples.select_subset(~is_held_out), examples.select_subset(is_held_out)


def train_classifier(
    run: TrainingRun, examples: LabeledImages, task: ClassificationTask, options: argparse.Namespace
) -> tuple[nn.Module, dict[str, float]]:
    """Train or resume `run` on `examples`; return the network and the elapsed times."""
    recipe = make_recipe(options.model, options.pretrained, task, options.lr)

    def compute_loss(step: int, rng: np.random.Generator) -> Tensor:
        if recipe.uses_epochs:
            images, labels = batches.get_epoch_batch(
                examples, recipe.batch_size, run.seed, step, rng
            )
        else:
            images, labels = batches.sample_random_batch(examples, recipe.batch_size, rng)
        if options.flip:
            images = batches.flip_randomly(images, rng)
        if options.trivial_augment:
            images = batches.apply_trivial_augment(images)
        clean = images.to(task.device) / 255
        noisy = conditions.add_training_noise(clean, run.condition, run.sigma, rng).clamp(0, 1)
        with experiment.make_autocast(options):
            return functional.cross_entropy(
                recipe.network(noisy),
                labels.to(task.device),
                label_smoothing=recipe.label_smoothing,
            )

    times = train_network(
        recipe.network,
        recipe.optimizers,
        compute_loss,
        options.steps,
        run.seed,
        run.get_checkpoint_path(options.checkpoint_directory),
        warmup_step_count=recipe.warmup_step_count,
        decay_fraction=recipe.decay_fraction,
    )
    return recipe.network, times


def evaluate_classifier(
    network: nn.Module,
    test: LabeledImages,
    suites: Sequence[evaluation.GeneratedCorruptions | evaluation.PublishedCorruptions],
    options: argparse.Namespace,
) -> evaluation.ScoreGroups:
    """Return the accuracy of `network` on `test`: clean, under `suites` and under PGD attack."""

    @torch.no_grad()
    def predict_classes(images: Tensor) -> Tensor:
        with experiment.make_autocast(options):
            return network(images.to(options.device) / 255).argmax(1).cpu()

    summary = {"clean": evaluation.compute_accuracy(predict_classes, test)}
    groups = {"summary": summary}
    for suite in suites:
        scores = suite.compute_scores(predict_classes)
        summary |= scores.pop("summary")
        groups |= scores
    targets = evaluation.shuffle_examples(test).select_subset(
        torch.arange(len(test.labels))[: options.attacked]
    )
    for radius in options.radii:
        summary[f"PGD {radius:g}"] = compute_adversarial_accuracy(
            network, targets, radius, options.device
        )
    return groups


def compute_adversarial_accuracy(
    network: nn.Module, targets: LabeledImages, radius: float, device: torch.device
) -> float:
    """Return the accuracy on `targets` under PGD, in float32 since rounding masks gradients."""
    correct_count = 0
    for indices in torch.arange(len(targets.labels)).split(evaluation.BATCH_SIZE):
        images, labels = (tensor.to(device) for tensor in targets.select_subset(indices))
        attacked = run_pgd_attack(network, images / 255, labels, radius, ATTACK_STEP_COUNT)
        with torch.no_grad():
            correct_count += int((network(attacked).argmax(1) == labels).sum())
    return round(100 * correct_count / len(targets.labels), 3)


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse_arguments(arguments)
    torch.set_num_threads(options.threads)
    check_output_directory(options.output_directory, [get_image_directory(options.data)])
    size = options.size or get_default_size(options)
    examples, test = data.load_labeled(options.data, options.root, size)
    class_count = int(max(examples.labels.max(), test.labels.max())) + 1
    if options.validate:
        examples, test = split_validation_set(examples)
        print(f"Validating: {len(test.labels):,} training images replace the test set")
    _, channel_count, height, width = examples.images.shape
    if min(height, width) < 8:
        raise ValueError(f"{options.data!r} needs images of 8×8 or more")
    task = ClassificationTask(
        channel_count, height, width, class_count, options.device, options.bfloat16
    )
    # Validate --model before writing files.
    make_recipe(options.model, options.pretrained, task, options.lr)
    generated = evaluation.GeneratedCorruptions(test, options.per_severity)
    settings = {
        "benchmark": "robustness",
        "data": data.hash_tensors([*examples, *test]),
        "severities": generated.noise_source,
        "radii": options.radii,
        "attacked": options.attacked,
    }
    # Omit default values, so existing output directories stay valid when an option is added.
    names = ("model", "pretrained", "lr", "flip", "trivial_augment", "validate", "per_severity")
    for name in names:
        if getattr(options, name) not in ("small", False, None):
            settings[name] = getattr(options, name)
    suites: list[evaluation.GeneratedCorruptions | evaluation.PublishedCorruptions] = [generated]
    if options.corrupted:
        published = evaluation.PublishedCorruptions(options.corrupted, test, class_count)
        suites.append(published)
        settings["corrupted"] = data.hash_tensors(
            published.get_examples(name).images for name in published.arrays
        )

    def execute_run(run: TrainingRun) -> dict[str, Any]:
        network, times = train_classifier(run, examples, task, options)
        return times | {"scores": evaluate_classifier(network, test, suites, options)}

    results = experiment.run_experiment(options, settings, execute_run)
    tables.save_tables(results, options.output_directory)
    plots.plot_trade_off(results, options.output_directory / "trade-off.png")
    print(
        "\nAccuracy in %. `corrupted` is the mean over four noises and five severities, and `all` "
        "adds\nblur, JPEG, contrast and pixelation. `PGD` is an attack of that radius.\n"
    )
    print(tables.format_all_tables(results, ["summary"]))
    print(f"Saved in {options.output_directory}: trade-off.png, tables.md and results.json")


if __name__ == "__main__":
    with experiment.exit_on_user_error():
        main()
