"""Train a WGAN-GP with each latent prior, and evaluate it near the origin (Figures 4 to 6).

The architecture and hyperparameters follow the paper's Appendix B, with a width reduced for CPUs.
"""

import argparse
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from harness.training import data, experiment, plots, tables
from harness.training.conditions import DISTRIBUTIONS
from harness.training.experiment import TrainingRun
from harness.training.loop import TrainingLoop
from harness.training.output_directory import check_output_directory, get_image_directory
from torch import Tensor, nn
from torchvision.transforms.v2.functional import resize, rgb_to_grayscale
from torchvision.utils import make_grid

from normaug import distributions

LATENT_SIZE, BATCH_SIZE, CRITIC_STEP_COUNT, PENALTY_WEIGHT = 100, 64, 5, 10
RELATIVE_NORMS = (
    0.05,
    0.1,
    0.25,
    0.5,
    1.0,
)  # latent norms, relative to the Gaussian's typical norm


def make_generator(width: int) -> nn.Module:
    layers: list[nn.Module] = [nn.Unflatten(1, (LATENT_SIZE, 1, 1))]
    for in_channels, out_channels, stride in (
        (LATENT_SIZE, 4 * width, 1),
        (4 * width, 2 * width, 2),
        (2 * width, width, 2),
    ):
        layers += [nn.ConvTranspose2d(in_channels, out_channels, 4, stride, stride - 1)]
        layers += [nn.BatchNorm2d(out_channels), nn.ReLU()]
    return nn.Sequential(*layers, nn.ConvTranspose2d(width, 1, 4, 2, 1), nn.Tanh())


def make_critic(width: int) -> nn.Module:
    layers: list[nn.Module] = []
    for in_channels, out_channels in ((1, width), (width, 2 * width), (2 * width, 4 * width)):
        layers += [nn.Conv2d(in_channels, out_channels, 4, 2, 1)]
        layers += [nn.InstanceNorm2d(out_channels, affine=True), nn.LeakyReLU(0.2)]
    return nn.Sequential(*layers, nn.Conv2d(4 * width, 1, 4), nn.Flatten(0))


def train_gan(
    run: TrainingRun, real: Tensor, options: argparse.Namespace
) -> tuple[nn.Module, TrainingLoop]:
    """Train or resume `run` on `real`; return the generator and its training loop.

    The loop's `step_outputs` are the critic's Wasserstein estimates.
    """
    device = options.device
    prior = getattr(distributions, run.condition)(LATENT_SIZE, run.sigma)
    generator, critic = (
        make_network(options.width).to(device) for make_network in (make_generator, make_critic)
    )
    generator_optimizer, critic_optimizer = (
        torch.optim.Adam(network.parameters(), 1e-4, (0.5, 0.9), fused=True)
        for network in (generator, critic)
    )

    def run_step(index: int, rng: np.random.Generator) -> float:
        codes = prior.sample((CRITIC_STEP_COUNT + 1, BATCH_SIZE)).to(device)
        for code in codes[1:]:
            real_batch = real[rng.integers(len(real), size=BATCH_SIZE)].to(device)
            critic_optimizer.zero_grad()
            with experiment.make_autocast(options):
                with torch.no_grad():
                    fake = generator(code).float()
                interpolated = real_batch.lerp(
                    fake, torch.rand(BATCH_SIZE, 1, 1, 1).to(device)
                ).requires_grad_()
                (gradient,) = torch.autograd.grad(
                    critic(interpolated).sum(), interpolated, create_graph=True
                )
                estimate = critic(real_batch).float().mean() - critic(fake).float().mean()
            (
                PENALTY_WEIGHT * (gradient.flatten(1).norm(dim=1) - 1).square().mean() - estimate
            ).backward()
            critic_optimizer.step()
        generator_optimizer.zero_grad()
        with experiment.make_autocast(options):
            loss = -critic(generator(codes[0])).mean()
        loss.backward(inputs=list(generator.parameters()))
        generator_optimizer.step()
        return estimate.item()

    networks = {"G": generator, "C": critic}
    state = networks | {"G Adam": generator_optimizer, "C Adam": critic_optimizer}
    training = TrainingLoop(state, run.get_checkpoint_path(options.checkpoint_directory))
    training.run_steps(run_step, options.steps, run.seed)
    return generator.eval().cpu().requires_grad_(False), training


def sample_fixed_codes(code_count: int) -> Tensor:
    """Return `code_count` fixed latent codes with the Gaussian's typical norm."""
    normal = torch.randn(code_count, LATENT_SIZE, generator=torch.Generator().manual_seed(0))
    return nn.functional.normalize(normal) * LATENT_SIZE**0.5


def evaluate_generator(generator: nn.Module, real: Tensor) -> dict[str, dict[str, float]]:
    """Compare `generator` with `real` at each norm, by Fréchet and nearest-neighbor distance."""
    pixels = real[:10_000].flatten(1)
    basis = torch.linalg.eigh(pixels.T.cov()).eigenvectors[:, -64:]
    real_features = (pixels @ basis).double()
    scores: dict[str, dict[str, float]] = {"Frechet distance": {}, "nearest real image": {}}
    for relative_norm in RELATIVE_NORMS:
        images = generator(relative_norm * sample_fixed_codes(1000)).flatten(1)
        fake_features = (images @ basis).double()
        real_covariance, fake_covariance = real_features.T.cov(), fake_features.T.cov()
        trace_sqrt = (
            torch.linalg.eigvals(real_covariance @ fake_covariance).real.clamp_min(0).sqrt().sum()
        )
        frechet = (
            (real_features.mean(0) - fake_features.mean(0)).square().sum()
            + (real_covariance + fake_covariance).trace()
            - 2 * trace_sqrt
        )
        scores["Frechet distance"][f"{relative_norm:g}"] = round(float(frechet), 3)
        nearest = torch.cdist(images, pixels).amin(1).mean()
        scores["nearest real image"][f"{relative_norm:g}"] = round(float(nearest), 3)
    return scores


def plot_results(real: Tensor, options: argparse.Namespace) -> None:
    """Plot samples, interpolations through the origin and the training curve for each prior."""
    figure, panels = plots.make_figure(3, len(options.conditions), 4.0, 2.7)
    for condition, (samples, path, curve) in zip(options.conditions, panels.T, strict=True):
        run = experiment.get_first_run(condition, options)
        # The run is complete, so this only loads its checkpoint.
        generator, training = train_gan(run, real, options)
        torch.manual_seed(0)
        codes = getattr(distributions, condition)(LATENT_SIZE, run.sigma).sample((77,))
        line = (sample_fixed_codes(7)[:, None] * torch.linspace(-1, 1, 11)[:, None]).flatten(0, 1)
        for panel, z, title in ((samples, codes, "samples"), (path, line, "through the origin")):
            grid = make_grid(generator(z), 11, pad_value=1)[0].numpy()
            panel.imshow(grid, cmap="gray", vmin=-1, vmax=1)
            panel.set(title=f"{condition}: {title}", xticks=[], yticks=[])
        window = max(options.steps // 100, 1)
        curve.plot(np.convolve(training.step_outputs, np.ones(window) / window, "valid"))
        curve.set(xlabel="generator step", ylabel="Wasserstein estimate")
        curve.sharey(panels[2, 0])
        curve.grid(alpha=0.3)
    plots.save_figure(figure, options.output_directory / "wgan.png")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = experiment.make_parser(__doc__, DISTRIBUTIONS, "1", step_count=3000)
    data.add_source_options(parser)
    parser.add_argument(
        "--width",
        type=experiment.parse_positive_int,
        default=16,
        help="base channel count (default: 16)",
    )
    options = parser.parse_args(arguments)
    if not set(options.conditions) <= set(DISTRIBUTIONS):
        parser.error(f"a prior must be one of {', '.join(DISTRIBUTIONS)}")
    torch.set_num_threads(options.threads)
    check_output_directory(options.output_directory, [get_image_directory(options.data)])
    images = data.load_images(options.data, options.root, 32)
    real = resize(rgb_to_grayscale(images[:, :3]), [32, 32]) / 127.5 - 1

    def execute_run(run: TrainingRun) -> dict[str, Any]:
        generator, training = train_gan(run, real, options)
        final_estimates = training.step_outputs[-max(options.steps // 10, 1) :]
        critic = {
            "critic": {"final Wasserstein estimate": round(float(np.mean(final_estimates)), 3)}
        }
        return training.get_elapsed_times() | {
            "scores": evaluate_generator(generator, real) | critic
        }

    settings = {"benchmark": "wgan", "data": data.hash_tensors([images]), "width": options.width}
    results = experiment.run_experiment(options, settings, execute_run)
    plot_results(real, options)
    print("\nColumns are latent norms relative to the Gaussian's typical norm. Lower is better.\n")
    print(tables.format_all_tables(results))
    print(f"Saved in {options.output_directory}: wgan.png and results.json")


if __name__ == "__main__":
    with experiment.exit_on_user_error():
        main()
