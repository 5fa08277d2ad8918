"""Lists the input files in a temporary database, so that memory does not depend on their count."""

import os
import sqlite3
from collections.abc import Callable, Iterator
from pathlib import Path

from normaug.apply.levels import LEVELS_NAME
from normaug.apply.paths import PathRules, matches_any, normalize_path


def check_disjoint(input_path: Path, output_directory: Path) -> None:
    """Raise ValueError if either path is, or contains, the other."""
    paths = [Path(os.path.realpath(path)) for path in (input_path, output_directory)]
    for outer, inner in (paths, paths[::-1]):
        # `samefile` also detects another spelling on a case-insensitive file system.
        ancestors = [path for path in (inner, *inner.parents) if path.exists()]
        if outer.exists() and any(map(outer.samefile, ancestors)):
            raise ValueError(
                f"the input {str(input_path)!r} and the output directory "
                f"{str(output_directory)!r} overlap; choose a separate output directory"
            )


def _make_key(output_path: str) -> str:
    """Return a key that is equal for paths that any common file system treats as equal."""
    return normalize_path(output_path).casefold()


class InputIndex:
    """The relative POSIX paths of the files in a data set.

    `report_error` receives a message for each entry that cannot be listed, and each collision.
    """

    def __init__(self, rules: PathRules, report_error: Callable[[str], None]) -> None:
        self._rules, self._report_error = rules, report_error
        self.file_count = self.excluded_count = 0
        self._database = sqlite3.connect("")  # on disk, and deleted when it is closed
        self._database.executescript(
            "CREATE TABLE files (path TEXT, output_key TEXT);"
            "CREATE INDEX files_by_key ON files (output_key, path);"
        )

    def close(self) -> None:
        self._database.close()

    def __iter__(self) -> Iterator[str]:
        return (path for (path,) in self._database.execute("SELECT path FROM files"))

    def has_output(self, output_path: str) -> bool:
        """Return whether an indexed file is written to `output_path`."""
        query = "SELECT path FROM files WHERE output_key = ?"
        rows = self._database.execute(query, (_make_key(output_path),))
        return any(self._rules.get_output_path(path) == output_path for (path,) in rows)

    def scan_directory(self, input_directory: Path, output_directory: Path) -> None:
        """Index `input_directory`. Raise ValueError if it cannot be copied as a whole."""
        check_disjoint(input_directory, output_directory)
        for path in self._find_files(input_directory, "", output_directory):
            output_key = _make_key(self._rules.get_output_path(path))
            self._database.execute("INSERT INTO files VALUES (?, ?)", (path, output_key))
            self.file_count += 1
        for pattern in self._rules.copy:
            if not any(matches_any(path, [pattern]) for path in self):
                raise ValueError(
                    f"--copy {pattern!r} matches no file; "
                    "patterns match paths relative to the input directory"
                )
        if not any(map(self._rules.gets_noise, self)):
            raise ValueError(f"found no image to add noise to in {str(input_directory)!r}")
        self._check_collisions()

    def _find_files(self, directory: Path, prefix: str, output_directory: Path) -> Iterator[str]:
        """Yield `prefix` plus the relative path of each file in `directory`, following symlinks."""
        # Unlike os.walk, os.scandir does not hold a directory's listing in memory.
        with os.scandir(directory) as entries:
            for entry in entries:
                path = prefix + entry.name
                if self._rules.is_excluded(path):
                    self.excluded_count += 1
                    continue
                try:
                    path.encode()
                    if entry.is_symlink():
                        check_disjoint(Path(entry), output_directory)
                    if entry.is_file():
                        yield path
                    elif not entry.is_dir():
                        raise OSError("it is a broken symlink or a special file")
                    elif entry.is_symlink() and any(map(Path(entry).samefile, Path(entry).parents)):
                        raise OSError("it is a symlink to a directory that contains it")
                    else:
                        yield from self._find_files(Path(entry), f"{path}/", output_directory)
                except UnicodeEncodeError:
                    self._report_error(f"cannot read {path!r}: its name is not valid UTF-8")
                except OSError as error:
                    self._report_error(f"cannot read {path!r}: {error.strerror or error}")

    def _check_collisions(self) -> None:
        """Report each output path that is needed twice, as a file or directory, and raise."""
        # The keys under the directory "a" sort between "a/" and "a0".
        collisions = self._database.execute(
            """
            SELECT a.path, b.path FROM files a JOIN files b
                ON b.output_key = a.output_key AND b.path > a.path
            UNION ALL SELECT a.path, b.path FROM files a JOIN files b
                ON b.output_key > a.output_key || '/' AND b.output_key < a.output_key || '0'
            UNION ALL SELECT path, 'the table of levels' FROM files
                WHERE output_key = :levels OR output_key GLOB :levels || '/*'
            """,
            {"levels": LEVELS_NAME},
        )
        collision_count = 0
        for path, other_path in collisions:
            self._report_error(f"{path!r} and {other_path!r} would share an output name")
            collision_count += 1
        if collision_count:
            raise ValueError(
                "nothing was written, because output names collide (ignoring case); rename the "
                "inputs, or pass --exclude PATTERN, or --append-suffix to write a.jpg as a.jpg.png"
            )
