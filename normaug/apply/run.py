"""Runs `normaug apply`: indexes the input, processes each file, and writes the levels."""

import sqlite3
import sys
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor
from contextlib import closing
from pathlib import Path

from tqdm import tqdm

from normaug.apply.file_noise import FileNoise
from normaug.apply.file_writer import FileWriter
from normaug.apply.inputs import InputIndex
from normaug.apply.manifest import Manifest
from normaug.apply.paths import PathRules
from normaug.apply.workers import process_files


def write_noisy_copy(
    input_directory: Path,
    output_directory: Path,
    noise: FileNoise,
    rules: PathRules,
    worker_count: int,
) -> Counter[str]:
    """Write or resume a noisy copy of `input_directory`. Print progress and errors to stderr.

    Returns:
        The number of entries for each `FileResult.status`, and for "excluded".

    Raises:
        ValueError, OSError: For an error that is not specific to one file.
    """
    counts: Counter[str] = Counter()

    def report_error(message: str) -> None:
        counts["failed"] += 1
        tqdm.write(f"normaug: {message}", file=sys.stderr)

    try:
        with closing(InputIndex(rules, report_error)) as index:
            index.scan_directory(input_directory, output_directory)
            counts["excluded"] = index.excluded_count
            with closing(Manifest(output_directory)) as manifest:
                manifest.start_run(noise.get_settings() | {"append_suffix": rules.append_suffix})
                writer = FileWriter(input_directory, output_directory.resolve(), noise, rules)
                tasks = ((path, manifest.get_record(rules.get_output_path(path))) for path in index)
                with tqdm(total=index.file_count, unit="file") as progress:
                    for results in process_files(writer, tasks, index.file_count, worker_count):
                        manifest.add_records(result.record for result in results if result.record)
                        for result in results:
                            if result.record:
                                counts[result.status] += 1
                            else:
                                report_error(result.error)
                        progress.update(len(results))
                for path in _find_orphans(manifest, index, output_directory):
                    report_error(f"{str(path)!r} is outdated: it no longer has an input; delete it")
                manifest.write_levels()
    except sqlite3.Error as error:
        is_locked = error.sqlite_errorcode == sqlite3.SQLITE_BUSY
        cause = "another normaug apply is writing to it" if is_locked else error
        raise OSError(
            f"cannot update the manifest of {str(output_directory)!r}: {cause}"
        ) from error
    except BrokenExecutor as error:
        raise OSError(
            "a worker process was killed, possibly for lack of memory; "
            "repeat the command with fewer --workers to resume"
        ) from error
    return counts


def _find_orphans(manifest: Manifest, index: InputIndex, output_directory: Path) -> Iterator[Path]:
    """Yield the existing outputs of earlier runs that no file in `index` maps to."""
    for record in manifest.find_unverified_records():
        path = output_directory / record.output_path
        if not index.has_output(record.output_path) and path.exists():
            yield path
