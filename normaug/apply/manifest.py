"""Records the settings and the completed files of an output directory, so that a run can resume."""

import hashlib
import json
import shutil
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from normaug.apply.levels import LEVELS_NAME, encode_levels
from normaug.image_files.writing import open_atomically

STATE_DIRECTORY = Path(".normaug")
TEMPORARY_DIRECTORY = STATE_DIRECTORY / "partial"


class Record(NamedTuple):
    """A completed file. Paths are relative, and digests are SHA-256."""

    output_path: str
    input_path: str
    input_digest: bytes
    output_digest: bytes
    level: float | None  # None for an unchanged copy


def hash_file(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


class Manifest:
    """The database in `output_directory`. A record is *current* once this run has verified it."""

    def __init__(self, output_directory: Path) -> None:
        self._directory = output_directory
        self._levels_path = output_directory / LEVELS_NAME
        state_directory = output_directory / STATE_DIRECTORY
        output_directory.mkdir(parents=True, exist_ok=True)
        if not state_directory.is_dir() and any(output_directory.glob("[!.]*")):
            raise ValueError(
                f"the output directory {str(output_directory)!r} contains files, and was not "
                "written by normaug apply; choose a new or empty directory"
            )
        state_directory.mkdir(exist_ok=True)
        self._database = sqlite3.connect(state_directory / "manifest.sqlite", timeout=0)

    def close(self) -> None:
        self._database.close()

    def start_run(self, settings: dict[str, Any]) -> None:
        """Lock the directory until `close`. Raise ValueError if it has other `settings`."""
        # An exclusive lock also lets the write-ahead log work without shared memory, as on NFS.
        self._database.executescript(
            """
            PRAGMA locking_mode = EXCLUSIVE;
            PRAGMA journal_mode = WAL;
            PRAGMA synchronous = NORMAL;
            CREATE TABLE IF NOT EXISTS properties (name TEXT PRIMARY KEY, value);
            CREATE TABLE IF NOT EXISTS records (
                output_path TEXT PRIMARY KEY, input_path TEXT, input_digest BLOB,
                output_digest BLOB, level REAL, is_current INTEGER
            ) WITHOUT ROWID;
            """
        )
        self._check_settings(json.loads(json.dumps(settings)))
        self._remove_levels()
        self._database.execute("UPDATE records SET is_current = 0")
        self._set_property("settings", json.dumps(settings))
        temporary_directory = self._directory / TEMPORARY_DIRECTORY
        if temporary_directory.exists():  # a killed run leaves incomplete files
            shutil.rmtree(temporary_directory)
        temporary_directory.mkdir()

    def get_record(self, output_path: str) -> Record | None:
        query = "SELECT * FROM records WHERE output_path = ?"
        row = self._database.execute(query, (output_path,)).fetchone()
        return Record(*row[:-1]) if row else None

    def add_records(self, records: Iterable[Record]) -> None:
        with self._database:
            self._database.executemany("REPLACE INTO records VALUES (?, ?, ?, ?, ?, 1)", records)

    def find_unverified_records(self) -> Iterator[Record]:
        """Yield the records of earlier runs that are not current."""
        rows = self._database.execute("SELECT * FROM records WHERE NOT is_current")
        return (Record(*row[:-1]) for row in rows)

    def write_levels(self) -> None:
        """Write `levels.csv` from the current records, sorted by path."""
        rows = self._database.execute(
            "SELECT output_path, level FROM records WHERE is_current AND level IS NOT NULL "
            "ORDER BY output_path"
        )
        self._remove_levels()  # raises if the user created the file during the run
        digest = hashlib.sha256()
        with open_atomically(self._levels_path, self._directory / TEMPORARY_DIRECTORY) as file:
            for line in encode_levels(rows):
                file.write(line)
                digest.update(line)
            # Commit before the rename, so that no kill leaves a file with an unknown digest.
            self._set_property("levels_digest", digest.digest())

    def _check_settings(self, settings: dict[str, Any]) -> None:
        stored = json.loads(self._get_property("settings") or "{}")
        changes = [
            f"{name} was {stored[name]}, now {settings.get(name)}"
            for name in stored
            if stored[name] != settings.get(name)
        ]
        # A run that finished without a noisy file, as for a missing --value-range, fixes nothing.
        query = "SELECT 1 FROM records WHERE level IS NOT NULL LIMIT 1"
        if changes and (self._database.execute(query).fetchone() or not self._levels_path.exists()):
            raise ValueError(
                f"{str(self._directory)!r} was written with other settings ({'; '.join(changes)}); "
                "restore them, or choose a new output directory"
            )

    def _remove_levels(self) -> None:
        """Delete the `levels.csv` of the last run. Raise ValueError if it has other content."""
        path = self._levels_path
        if path.is_symlink() or (
            path.exists() and hash_file(path) != self._get_property("levels_digest")
        ):
            raise ValueError(f"{str(path)!r} was modified or replaced; move or delete it")
        path.unlink(missing_ok=True)

    def _get_property(self, name: str) -> Any:
        query = "SELECT value FROM properties WHERE name = ?"
        row = self._database.execute(query, (name,)).fetchone()
        return row[0] if row else None

    def _set_property(self, name: str, value: str | bytes) -> None:
        with self._database:
            self._database.execute("REPLACE INTO properties VALUES (?, ?)", (name, value))
