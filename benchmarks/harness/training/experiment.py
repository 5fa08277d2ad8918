"""Shared command-line options, and the loop over conditions, sigmas and seeds."""

import argparse
import contextlib
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import torch
from tqdm import tqdm

from harness import results as store
from harness.training import conditions
from harness.training.output_directory import DEFAULT_OUTPUT_DIRECTORY


class TrainingRun(NamedTuple):
    condition: str
    sigma: float
    seed: int

    def get_checkpoint_path(self, directory: Path) -> Path:
        return directory / f"{self.condition}-sigma{self.sigma}-seed{self.seed}.pt"


def parse_positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)


def parse_fraction(text: str) -> float:
    numerator, _, denominator = text.partition("/")
    value = float(numerator) / (float(denominator or 1) or math.nan)
    if not 0 < value <= 1:
        raise argparse.ArgumentTypeError(f"must be in (0, 1], such as 0.1 or 25/255, got {text!r}")
    return value


def parse_radius(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be finite and not negative, got {text!r}")
    return float(text)


def parse_device(text: str) -> torch.device:
    try:
        return torch.empty(0, device=text).device
    except (RuntimeError, AssertionError) as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not available: {error}") from error


def validate_condition(text: str) -> str:
    try:
        conditions.parse_condition(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error
    return text


def make_parser(
    description: str | None, default_conditions: Sequence[str], default_sigmas: str, step_count: int
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add(
        "--arms",
        nargs="+",
        dest="conditions",
        metavar="CONDITION",
        type=validate_condition,
        default=default_conditions,
        help=f"experimental conditions: {', '.join(conditions.CONDITION_NAMES)} or "
        "alpha=A,eta=E, each with optional ,sigma=S ,p=P ,grain=MIN-MAX ,noise_type=T-T and "
        ",monochrome; + joins two noise components in one condition "
        f"(default: {' '.join(default_conditions)})",
    )
    add(
        "--sigma",
        nargs="+",
        type=parse_fraction,
        default=[parse_fraction(text) for text in default_sigmas.split()],
        help=f"overall sigmas, for conditions that omit sigma= (default: {default_sigmas})",
    )
    add("--seeds", type=parse_positive_int, default=1, help="number of seeds (default: 1)")
    add(
        "--steps",
        type=parse_positive_int,
        default=step_count,
        help=f"training steps (default: {step_count})",
    )
    add("--device", type=parse_device, default="cpu", help="e.g. cuda (default: cpu)")
    # A step runs many small operations, and each blocks until all threads finish, including any
    # thread that another process has preempted. Hence the default of 1.
    add(
        "--threads",
        type=parse_positive_int,
        default=1,
        help="torch threads; more than 1 helps only on idle cores (default: 1)",
    )
    add(
        "--bfloat16",
        action="store_true",
        help="use bfloat16 autocast; slower without hardware support",
    )
    add(
        "--out",
        type=Path,
        dest="output_directory",
        metavar="DIRECTORY",
        help="directory to write to or resume from (default: a new one in runs/)",
    )
    return parser


def make_autocast(options: argparse.Namespace) -> torch.autocast:
    return torch.autocast(options.device.type, torch.bfloat16, options.bfloat16)


def get_first_run(name: str, options: argparse.Namespace) -> TrainingRun:
    """Return the run of condition `name` at the first sigma and seed, which the figures show."""
    return TrainingRun(name, conditions.compute_overall_sigma(name, options.sigma[0]), 0)


def find_first_checkpoint(directory: Path, preferred_conditions: Sequence[str]) -> Path:
    """Return the checkpoint of a completed run in the output `directory`.

    Try `preferred_conditions` in order, then any other condition.
    """
    results = store.load_results(directory / store.FILE_NAME)
    checkpoint_directory = _get_checkpoint_directory(directory, results["settings"])
    runs = [TrainingRun(run["arm"], run["sigma"], run["seed"]) for run in results["runs"]]
    preferred = [run for name in preferred_conditions for run in runs if run.condition == name]
    for run in preferred + runs:
        if run.get_checkpoint_path(checkpoint_directory).exists():
            return run.get_checkpoint_path(checkpoint_directory)
    raise ValueError(
        f"{str(directory)!r} has no checkpoint of a completed run; train with a new --out"
    )


def _get_checkpoint_directory(directory: Path, settings: dict[str, Any]) -> Path:
    # Include the settings hash, since checkpoints remain if the results file is deleted.
    return directory / f"checkpoints-{store.hash_settings(settings)}"


def run_experiment(
    options: argparse.Namespace,
    settings: dict[str, Any],
    execute_run: Callable[[TrainingRun], dict[str, Any]],
) -> store.Results:
    """Call `execute_run` for each run missing from the output directory; return all results.

    Add the common options to `settings`, and set `options.output_directory` and
    `options.checkpoint_directory`.
    """
    settings |= {"steps": options.steps, "bfloat16": options.bfloat16}
    settings |= {"device": options.device.type}
    default_name = f"{settings['benchmark']}-{store.hash_settings(settings)}"
    options.output_directory = options.output_directory or DEFAULT_OUTPUT_DIRECTORY / default_name
    results = store.update_results(options.output_directory, settings)
    options.checkpoint_directory = _get_checkpoint_directory(options.output_directory, settings)
    options.checkpoint_directory.mkdir(exist_ok=True)
    requested = dict.fromkeys(
        TrainingRun(name, conditions.compute_overall_sigma(name, sigma), seed)
        for seed in range(options.seeds)
        for sigma in options.sigma
        for name in options.conditions
    )
    missing = [run for run in requested if store.find_run(results, *run) is None]
    environment = store.get_environment(options.device) if missing else None
    with tqdm(
        desc="runs", total=len(requested), initial=len(requested) - len(missing)
    ) as progress_bar:
        for run in _iterate_with_lock(missing, options.checkpoint_directory):
            results = store.update_results(options.output_directory, settings)
            if store.find_run(results, *run) is None:  # another process may have completed it
                torch.manual_seed(run.seed)  # seeds the weight initialization
                record = {"arm": run.condition, "sigma": run.sigma, "seed": run.seed}
                record |= execute_run(run)
                results = store.update_results(
                    options.output_directory, settings, record, environment
                )
            progress_bar.update()
    return results


def _iterate_with_lock(
    runs: Sequence[TrainingRun], checkpoint_directory: Path
) -> Iterator[TrainingRun]:
    """Yield each of `runs` while holding its lock. Runs locked by another process come last."""
    locks = {
        run: filelock.FileLock(f"{run.get_checkpoint_path(checkpoint_directory)}.lock")
        for run in runs
    }
    locked_runs = []
    for run in runs:
        try:
            with locks[run].acquire(blocking=False):
                yield run
        except filelock.Timeout:
            locked_runs.append(run)
    for run in locked_runs:
        with locks[run]:
            yield run


@contextlib.contextmanager
def exit_on_user_error() -> Iterator[None]:
    """Exit with a one-line message, not a traceback, on invalid input files and on Ctrl-C."""
    try:
        yield
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted. Run the same command to resume.")
