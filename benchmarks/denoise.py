"""Train a small denoising autoencoder under each noise condition, and test it across levels.

With --apply, denoise an image file instead.
"""

import argparse
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from harness import results as store
from harness.training import camera, conditions, data, experiment, inference, metrics, plots, tables
from harness.training.corruptions import add_test_noise
from harness.training.denoiser_scores import PAIRS_GROUP, score_pairs, score_synthetic_noise
from harness.training.denoisers import RECIPES
from harness.training.experiment import TrainingRun
from harness.training.loop import train_network
from harness.training.networks import Denoiser
from harness.training.output_directory import check_output_directory
from harness.training.patches import sample_patches
from torch import Tensor, nn

CAMERA_CONDITION = "gamma_distance,sigma=0.023,camera_grain"  # see docs/photographs.md
# Only the first condition is trained. The others select among the runs of an existing directory.
APPLY_DEFAULTS = {
    "recipe": "camera",
    "conditions": (CAMERA_CONDITION, *conditions.DISTRIBUTIONS),
    "blocks": 2,
    "steps": 3000,
}


class DenoisingData(NamedTuple):
    images: list[Tensor]  # for training
    test_sets: dict[str, list[Tensor]]
    pair_sets: dict[str, list[data.ImagePair]]


def parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = experiment.make_parser(__doc__, conditions.DISTRIBUTIONS, "31.75/255", step_count=1000)
    add = parser.add_argument
    add("--train", type=Path, help="image directory (default: scikit-image's samples)")
    add("--test", type=Path, nargs="+", help="directories (default: every tenth training image)")
    add(
        "--pairs",
        type=Path,
        nargs="+",
        default=[],
        help="test directories of real photographs: noisy/NAME and clean/NAME, NAME_noisy and "
        "NAME_clean, or NAME_real and NAME_mean",
    )
    add(
        "--recipe",
        choices=RECIPES,
        default="plain",
        help="tuned improves the loss, initialization and momentum; camera also trains on enlarged "
        "patches and JPEG inputs (default: plain)",
    )
    add("--bias-free", action="store_true", help="use a network without bias terms")
    add(
        "--width",
        type=experiment.parse_positive_int,
        default=32,
        help="features at the first level (default: 32)",
    )
    add(
        "--blocks",
        type=experiment.parse_positive_int,
        default=1,
        help="residual blocks per stage (default: 1)",
    )
    add(
        "--batch",
        type=experiment.parse_positive_int,
        default=16,
        help="patches per step (default: 16)",
    )
    add(
        "--patch",
        type=experiment.parse_positive_int,
        default=48,
        help="patch size in pixels (default: 48)",
    )
    add(
        "--lr",
        type=experiment.parse_fraction,
        default=0.01,
        help="peak learning rate (default: 0.01)",
    )
    add = parser.add_argument_group("denoising an image").add_argument
    add("--apply", type=Path, metavar="IMAGE", help="a grayscale or color image of any size")
    add("-o", type=Path, dest="output_path", metavar="FILE", help="output image path")
    add(
        "--checkpoint",
        type=Path,
        help="a .pt file, or the --out directory of a run (default: a denoiser for camera noise, "
        "trained first if necessary; the options above override its recipe)",
    )
    if parser.parse_args(arguments).apply:
        parser.set_defaults(**APPLY_DEFAULTS)
    options = parser.parse_args(arguments)
    if "none" in options.conditions:
        parser.error("--arms none is invalid: a denoiser needs noisy training inputs")
    if bool(options.apply) != bool(options.output_path):
        parser.error("--apply and -o require each other: --apply photo.jpg -o clean.png")
    if options.checkpoint and not options.apply:
        parser.error("--checkpoint requires --apply; to resume training, pass --out")
    return options


def train_denoiser(
    run: TrainingRun, images: list[Tensor], options: argparse.Namespace
) -> tuple[Denoiser, dict[str, float]]:
    """Train or resume `run` on `images`; return the network and the elapsed times."""
    recipe = RECIPES[options.recipe]
    network = recipe.build_network(
        len(images[0]), options.width, options.blocks, not options.bias_free
    )
    network.to(options.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    dtype = torch.bfloat16 if options.bfloat16 else torch.float32
    optimizers = recipe.build_optimizers(network, options.lr, dtype)

    def compute_loss(step: int, rng: np.random.Generator) -> Tensor:
        clean = sample_patches(images, options.batch, options.patch, rng).to(options.device) / 255
        if recipe.imitates_camera:
            clean = camera.vary_clean_patches(clean, rng)
        noisy = conditions.add_training_noise(clean, run.condition, run.sigma, rng)
        if recipe.imitates_camera:
            noisy = camera.encode_noisy_patches(noisy, rng)
        with experiment.make_autocast(options):
            return recipe.loss(network(noisy), clean)

    return network, train_network(
        network,
        optimizers,
        compute_loss,
        options.steps,
        run.seed,
        run.get_checkpoint_path(options.checkpoint_directory),
    )


@torch.no_grad()
def restore_image(network: nn.Module, options: argparse.Namespace, noisy: Tensor) -> Tensor:
    """Return the output of `network` on `noisy`, rounded to 8 bits as in the published protocol."""
    with experiment.make_autocast(options):
        restored = network(noisy[None].to(options.device))[0]
    return (restored.clamp(0, 1) * 255).round().cpu() / 255


def add_noisy_input_scores(
    results: store.Results, datasets: DenoisingData, directory: Path
) -> store.Results:
    """Add the scores of the noisy input to `results`, unless they cover every tested level."""

    def get_cell_keys(scores: dict[str, dict[str, float]]) -> set[tuple[str, str]]:
        return {(group, column) for group, row in scores.items() for column in row}

    known = get_cell_keys(results.get(tables.NOISY_INPUT, {}))
    if all(get_cell_keys(run["scores"]) <= known for run in results["runs"]):
        return results
    sigmas = [run["sigma"] for run in results["runs"]]
    scores = score_synthetic_noise(nn.Identity(), datasets.test_sets, sigmas)
    scores |= score_pairs(nn.Identity(), datasets.pair_sets)
    with store.make_lock(directory):
        results = store.load_results(directory / store.FILE_NAME) | {tables.NOISY_INPUT: scores}
        store.save_results(directory / store.FILE_NAME, results)
    return results


def save_samples(image: Tensor, options: argparse.Namespace) -> None:
    """Save clean, noisy and denoised crops of `image`, using the existing seed-0 checkpoints."""
    top, left = (max(length - 192, 0) // 2 for length in image.shape[1:])
    clean = image[:, top : top + 192, left : left + 192] / 255
    noisy = [add_test_noise(clean, "gaussian", level / 255) for level in (5, 25, 75)]
    columns = {"clean": [clean] * len(noisy), "noisy": noisy}
    for condition in options.conditions:
        run = experiment.get_first_run(condition, options)
        checkpoint = run.get_checkpoint_path(options.checkpoint_directory)
        if checkpoint.exists():
            network = inference.load_denoiser(checkpoint).to(options.device)
            columns[tables.format_label(condition)] = [
                restore_image(network, options, image) for image in noisy
            ]
    plots.plot_image_grid(
        columns, ["sigma 5", "sigma 25", "sigma 75"], options.output_directory / "samples.png"
    )


def load_datasets(options: argparse.Namespace) -> DenoisingData:
    check_output_directory(
        options.output_directory, [options.train, *(options.test or []), *options.pairs]
    )
    needs_held_out_set = not (options.test or options.pairs or options.apply)
    images, test_sets = data.load_denoising_sets(
        options.train,
        None if needs_held_out_set else options.test or [],
        min_size=metrics.SSIM_WINDOW,
        prefer_color=RECIPES[options.recipe].imitates_camera,
    )
    pair_sets = data.load_pair_sets(options.pairs, min_size=metrics.SSIM_WINDOW)
    training_hashes = {data.hash_tensors([image]) for image in images} if pair_sets else set()
    for name, pairs in pair_sets.items():
        if any(data.hash_tensors([image]) in training_hashes for pair in pairs for image in pair):
            raise ValueError(f"--train contains an image of the pairs {name!r}; remove it")
    return DenoisingData(images, test_sets, pair_sets)


def run_conditions(options: argparse.Namespace, datasets: DenoisingData) -> store.Results:
    """Train and score each run that `options` select and the output directory lacks."""
    images, test_sets, pair_sets = datasets
    names = ("bias_free", "width", "blocks", "batch", "patch", "lr")
    settings = {
        "benchmark": "denoise",
        "train": data.hash_tensors(images),
        "test": {name: data.hash_tensors(test_images) for name, test_images in test_sets.items()},
        **{name: getattr(options, name) for name in names},
    }
    # Omit default values, so existing output directories stay valid when an option is added.
    if options.recipe != "plain":
        settings["recipe"] = options.recipe
    if pair_sets:
        settings["pairs"] = {
            name: data.hash_tensors(image for pair in pairs for image in pair)
            for name, pairs in pair_sets.items()
        }

    def execute_run(run: TrainingRun) -> dict[str, Any]:
        network, times = train_denoiser(run, images, options)
        restore = functools.partial(restore_image, network, options)
        scores = score_synthetic_noise(restore, test_sets, [run.sigma])
        with experiment.make_autocast(options):
            scores |= score_pairs(functools.partial(inference.denoise_pixels, network), pair_sets)
        return times | {"scores": scores}

    return experiment.run_experiment(options, settings, execute_run)


def compare_conditions(options: argparse.Namespace) -> None:
    datasets = load_datasets(options)
    results = run_conditions(options, datasets)
    directory = options.output_directory
    results = add_noisy_input_scores(results, datasets, directory)
    tables.save_tables(results, directory)
    print("\nEach row is a network trained under one noise condition.")
    print("Cells are PSNR in dB (higher is better).\n")
    if datasets.test_sets:
        plots.plot_denoising_curves(results, directory / "curves.png")
        save_samples(next(iter(datasets.test_sets.values()))[0], options)
        print("By the sigma of the Gaussian test noise in gray levels:\n")
        groups = [f"{name}/gaussian/PSNR" for name in datasets.test_sets]
        print(tables.format_all_tables(results, groups))
    if datasets.pair_sets:
        print(tables.format_all_tables(results, [f"{PAIRS_GROUP}/PSNR"]))
    plot_names = "curves.png, samples.png, " if datasets.test_sets else ""
    print(f"Saved in {directory}: {plot_names}tables.md and results.json")


def find_checkpoint(options: argparse.Namespace) -> Path:
    """Return the checkpoint for --apply, training first if `options` select no existing one."""
    if options.checkpoint and not options.checkpoint.is_dir():
        return options.checkpoint
    if options.checkpoint:
        return experiment.find_first_checkpoint(options.checkpoint, options.conditions)
    results_path = options.output_directory and options.output_directory / store.FILE_NAME
    if not (
        results_path and results_path.exists() and store.load_results(results_path).get("runs")
    ):
        options.conditions = options.conditions[:1]
        print("Loading the denoiser. The first use trains it, which takes several minutes.")
        run_conditions(options, load_datasets(options))
    return experiment.find_first_checkpoint(options.output_directory, options.conditions)


def denoise_file(options: argparse.Namespace) -> None:
    image = inference.read_input_image(options.apply)
    inference.check_output_path(options.output_path, options.apply, image)
    checkpoint = find_checkpoint(options)
    network = inference.load_denoiser(checkpoint).to(options.device)
    with experiment.make_autocast(options):
        restored = inference.denoise_image(network, image)
    inference.save_image(restored, options.output_path)
    print(f"Saved {options.output_path}, denoised by {checkpoint}")


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse_arguments(arguments)
    torch.set_num_threads(options.threads)
    if options.apply:
        denoise_file(options)
    else:
        compare_conditions(options)


if __name__ == "__main__":
    with experiment.exit_on_user_error():
        main()
