"""The `normaug` command-line interface."""

import argparse
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numba

from normaug.apply import FileNoise
from normaug.apply.paths import PathRules
from normaug.apply.run import write_noisy_copy
from normaug.core.validation import NormArgument, RangeArgument, SigmaArgument
from normaug.image_files.decoding import silence_decoders
from normaug.image_files.writing import encode_image, write_atomically
from normaug.kernels.noise_types import NOISE_TYPES
from normaug.preview import DEFAULT_COUNT, DEFAULT_SIZE, MAX_COUNT, sorted_samples
from normaug.sampling.parameters import NAMES


def parse_fraction(text: str) -> float:
    """Parse `text` such as "0.1" or "25/255". A zero denominator gives NaN, rejected later."""
    numerator, _, denominator = text.partition("/")
    return float(numerator) / (float(denominator or 1) or float("nan"))


def parse_sigma(text: str) -> SigmaArgument:
    """Parse `text` as one fraction or as a range "LOW,HIGH"."""
    return tuple(map(parse_fraction, text.split(","))) if "," in text else parse_fraction(text)


def parse_value_range(text: str) -> RangeArgument:
    """Parse `text` as "own" or as one or more comma-separated pairs "MIN,MAX"."""
    if text == "own":
        return "own"
    bounds = [float(bound) for bound in text.split(",")]
    return bounds[::2], bounds[1::2]


def parse_distribution(text: str) -> NormArgument:
    """Parse `text` as the name of a norm distribution or as "ALPHA,ETA"."""
    return tuple(map(float, text.split(","))) if "," in text else text


def parse_dataset_range(text: str) -> RangeArgument | str:
    """Parse `text` as "full", or as in `parse_value_range`."""
    return text if text == "full" else parse_value_range(text)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "normaug", description="Noise augmentation with a configurable norm distribution."
    )
    add_parser = parser.add_subparsers(dest="command", required=True).add_parser
    _add_preview_parser(add_parser)
    _add_apply_parser(add_parser)
    return parser


def _add_shared_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the noise options that have the same syntax and meaning in every command."""
    add_argument = parser.add_argument
    add_argument(
        "--read-noise",
        type=parse_fraction,
        default=0.0,
        help="standard deviation of the Gaussian term of shot noise, as a multiple of the level "
        "(default: 0)",
    )
    add_argument(
        "--channels",
        type=int,
        nargs="+",
        help="indices of the channels that receive noise (default: all except alpha)",
    )
    add_argument("--monochrome", action="store_true", help="add the same noise to each channel")
    add_argument(
        "--mean",
        type=parse_fraction,
        default=0.0,
        help="mean of the noise, in the units of --sigma (default: 0)",
    )
    add_argument(
        "--grain",
        type=float,
        default=1.0,
        help="correlation length of the noise in pixels (default: 1)",
    )


def _add_preview_parser(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    preview_parser = add_parser(
        "preview",
        help="render noisy copies of an image, sorted by noise level",
        description="Render a grid of noisy copies of an image, with a row for each sigma and norm "
        "distribution, at evenly spaced quantiles of the level (the RMS of a sample's noise). "
        "Each row starts with the clean image. Several noise types are shown side by side.",
        epilog="example: normaug preview photo.jpg -o grid.png --sigma 10/255 25/255",
    )
    add_argument = preview_parser.add_argument
    add_argument("image", type=Path, help="input file: a TIFF or any format that Pillow reads")
    add_argument("-o", "--out", type=Path, required=True, help="output file, such as grid.png")
    add_argument(
        "--sigma",
        type=parse_sigma,
        nargs="+",
        default=0.1,
        help="standard deviations of the noise as fractions of the value range, such as 0.1, "
        "25/255 or a range LOW,HIGH (default: 0.1)",
    )
    add_argument(
        "--norms",
        type=parse_distribution,
        nargs="+",
        metavar="NORM",
        help=f"norm distributions: {', '.join(NAMES)} or ALPHA,ETA "
        "(default: the first three; fixed for several noise types; chi for a range of sigma)",
    )
    add_argument(
        "--count",
        type=int,
        help=f"number of quantiles for each sigma and distribution, from 1 to {MAX_COUNT} "
        f"(default: {DEFAULT_COUNT}; for several noise types 3, or 1 if the level is constant)",
    )
    add_argument(
        "--noise-type",
        nargs="+",
        default="additive",
        metavar="TYPE",
        help=f"noise types to show side by side: {', '.join(NOISE_TYPES)} (default: additive)",
    )
    add_argument(
        "--value-range",
        type=parse_value_range,
        metavar="MIN,MAX",
        help="bounds of the input, such as 0,4095; one pair per channel; or own for the image's "
        "min-max range. For a negative minimum, write --value-range=-1024,3071 (default: inferred)",
    )
    _add_shared_arguments(preview_parser)
    add_argument(
        "--size",
        type=int,
        default=DEFAULT_SIZE,
        help=f"maximum width and height of a tile in pixels (default: {DEFAULT_SIZE})",
    )
    add_argument(
        "--page",
        type=int,
        help="zero-based index of a page of a stack or a frame of an animation "
        "(default: the first nonempty page)",
    )
    add_argument(
        "--bands",
        type=int,
        nargs="+",
        metavar="INDEX",
        help="zero-based indices of three bands to display as RGB, or of one to display as gray",
    )
    add_argument("--seed", type=int, help="random seed (default: different on each run)")
    preview_parser.set_defaults(run_command=_run_preview)


def _add_apply_parser(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    apply_parser = add_parser(
        "apply",
        help="write a noisy copy of a data set",
        description="Write a lossless noisy copy of each image in a directory tree, and its level "
        "to levels.csv. TIFF stays TIFF, other images become PNG, and other files are copied. "
        "Repeat the command to resume it. A PATTERN is a glob for a file or directory, relative "
        "to INPUT_DIRECTORY, in which * also matches /. Options that take one may be repeated.",
        epilog="example: normaug apply test test-noisy --sigma 25/255 --norm chi --copy masks",
    )
    add_argument = apply_parser.add_argument
    add_argument("input_directory", type=Path, metavar="INPUT_DIRECTORY", help="the data set")
    add_argument(
        "output_directory",
        type=Path,
        metavar="OUTPUT_DIRECTORY",
        help="a new or empty directory, or that of the run to resume",
    )
    add_argument(
        "--sigma",
        type=parse_sigma,
        default=0.1,
        help="standard deviation of the noise as a fraction of the value range, such as 0.1, "
        "25/255 or a range LOW,HIGH (default: 0.1)",
    )
    add_argument(
        "--norm",
        "--norms",
        type=parse_distribution,
        help=f"norm distribution: {', '.join(NAMES)} or ALPHA,ETA "
        "(default: max_entropy; chi for a range of sigma)",
    )
    add_argument(
        "--noise-type",
        nargs="+",
        default="additive",
        metavar="TYPE",
        help=f"noise types, of which each file draws one: {', '.join(NOISE_TYPES)} "
        "(default: additive)",
    )
    add_argument(
        "--value-range",
        type=parse_dataset_range,
        metavar="MIN,MAX",
        help="bounds of the input, such as 0,4095; one pair per channel; own for each image's "
        "min-max range; or full for that of its bit depth. For a negative minimum, write "
        "--value-range=-1024,3071 (default: 0,255 for 8 bits and 0,1 for floats)",
    )
    _add_shared_arguments(apply_parser)
    add_argument(
        "--seed", type=int, default=0, help="random seed, combined with each path (default: 0)"
    )
    for flag, description in [
        ("--copy", "files to copy unchanged, such as segmentation masks"),
        ("--images", "images that get noise even if they resemble masks"),
        ("--exclude", "files to omit; hidden files are always omitted"),
    ]:
        add_argument(flag, action="append", default=[], metavar="PATTERN", help=description)
    add_argument("--append-suffix", action="store_true", help="write a.jpg as a.jpg.png, not a.png")
    add_argument(
        "--workers",
        type=int,
        # Unlike os.cpu_count, this respects the CPU affinity that a job scheduler sets.
        default=numba.config.NUMBA_DEFAULT_NUM_THREADS,  # type: ignore[attr-defined]
        help="number of processes (default: one per available core)",
    )
    apply_parser.set_defaults(run_command=_run_apply)


def _get_noise_arguments(options: argparse.Namespace) -> dict[str, Any]:
    names = "noise_type read_noise value_range channels monochrome mean grain seed".split()
    return {name: getattr(options, name) for name in names}


def _run_preview(options: argparse.Namespace) -> None:
    preview = sorted_samples(
        options.image,
        options.sigma,
        options.norms,
        options.count,
        size=options.size,
        page=options.page,
        bands=options.bands,
        **_get_noise_arguments(options),
    )
    if options.out.exists() and options.out.samefile(options.image):
        raise ValueError(f"--out {str(options.out)!r} is the input file; use a different path")
    write_atomically(options.out, encode_image(preview, options.out))
    print(f"Wrote {options.out}")


def _run_apply(options: argparse.Namespace) -> None:
    if options.workers < 1:
        raise ValueError(f"--workers must be at least 1, got {options.workers}")
    counts = write_noisy_copy(
        options.input_directory,
        options.output_directory,
        FileNoise(
            options.sigma, options.norm, images=options.images, **_get_noise_arguments(options)
        ),
        PathRules(options.copy, options.exclude, options.append_suffix),
        options.workers,
    )
    print(
        f"{options.output_directory}: {counts['noisy']} noisy, {counts['copied']} copied, "
        f"{counts['verified']} already complete, {counts['excluded']} hidden or excluded"
    )
    if counts["failed"]:
        raise ValueError(f"{counts['failed']} failed; each is named above")


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command in `arguments` (default: `sys.argv`). Errors exit with a one-line message."""
    options = make_parser().parse_args(arguments)
    silence_decoders()
    try:
        options.run_command(options)
    except (OSError, TypeError, ValueError) as error:
        sys.exit(f"normaug: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
