"""Writes or verifies the output of one input file. It never replaces an existing file."""

import hashlib
import io
import os
import shutil
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple

from normaug.apply.ambiguity import check_is_not_image
from normaug.apply.file_noise import FileNoise
from normaug.apply.manifest import TEMPORARY_DIRECTORY, Record, hash_file
from normaug.apply.paths import PathRules, matches_any
from normaug.image_files.decoding import translate_decoder_errors
from normaug.image_files.writing import open_atomically


class FileResult(NamedTuple):
    status: Literal["noisy", "copied", "verified", "failed"]
    record: Record | None = None
    error: str = ""


class FileWriter(NamedTuple):
    """The arguments that all files of a run share."""

    input_directory: Path
    output_directory: Path  # absolute, with symlinks resolved
    noise: FileNoise
    rules: PathRules

    def process_file(self, path: str, old_record: Record | None) -> FileResult:
        """Process the input at the relative `path`. `old_record` describes its earlier output."""
        try:
            output_path = self.output_directory / self.rules.get_output_path(path)
            if os.path.realpath(output_path) != str(output_path):
                raise ValueError(f"cannot write {str(output_path)!r}: its path contains a symlink")
            if old_record and output_path.exists():
                self._verify_record(path, old_record)
                return FileResult("verified", old_record)
            if self.rules.gets_noise(path):
                return FileResult("noisy", self._write_noisy_file(path))
            return FileResult("copied", self._copy_file(path))
        except (OSError, ValueError) as error:
            return FileResult("failed", error=str(error))

    def _verify_record(self, path: str, record: Record) -> None:
        """Raise ValueError unless `record` describes the input at `path` and its output."""
        output_path = self.output_directory / record.output_path
        with translate_decoder_errors(path):
            input_digest = hash_file(self.input_directory / path)
        if (path, input_digest) != (record.input_path, record.input_digest):
            cause = f"the input {path!r} has changed"
        elif self.rules.gets_noise(path) != (record.level is not None):
            cause = "--copy has changed"
        elif hash_file(output_path) != record.output_digest:
            cause = "its content has changed"
        else:
            return
        raise ValueError(f"{str(output_path)!r} is outdated: {cause}; delete it to rewrite it")

    def _write_noisy_file(self, path: str) -> Record:
        with translate_decoder_errors(path):
            content = (self.input_directory / path).read_bytes()
        noisy = self.noise.convert_file(path, content)
        input_digest = hashlib.sha256(content).digest()
        output_digest = hashlib.sha256(noisy.content).digest()
        output_path = self.rules.get_output_path(path)
        record = Record(output_path, path, input_digest, output_digest, noisy.level)
        self._create_output(record, io.BytesIO(noisy.content))
        return record

    def _copy_file(self, path: str) -> Record:
        input_path = self.input_directory / path
        with translate_decoder_errors(path):
            if not matches_any(path, self.rules.copy):
                check_is_not_image(input_path)
            digest = hash_file(input_path)
        record = Record(path, path, digest, digest, None)
        with input_path.open("rb") as source:
            self._create_output(record, source)
        return record

    def _create_output(self, record: Record, source: BinaryIO) -> None:
        output_path = self.output_directory / record.output_path
        if output_path.exists():
            # A killed run may have written the file without recording it. Then it is identical.
            if not output_path.is_file() or hash_file(output_path) != record.output_digest:
                raise ValueError(
                    f"cannot write {str(output_path)!r}: a file with other content exists; "
                    "move or delete it"
                )
            return
        output_path.parent.mkdir(parents=True, exist_ok=True)
        with open_atomically(output_path, self.output_directory / TEMPORARY_DIRECTORY) as file:
            shutil.copyfileobj(source, file)
