"""Formats `levels.csv` so that a spreadsheet reads every path as text."""

import codecs
from collections.abc import Iterable, Iterator

LEVELS_NAME = "levels.csv"


def encode_levels(rows: Iterable[tuple[str, float]]) -> Iterator[bytes]:
    """Yield the lines of the CSV file for `rows` of a relative path and a level."""
    yield codecs.BOM_UTF8 + b"path,level\r\n"  # without the BOM, Excel assumes a legacy encoding
    for path, level in rows:
        # After "./", a path is neither a formula, a number nor a date, and it is still valid.
        # It is always quoted, since a spreadsheet may also split fields at ";" or a tab.
        escaped_path = path.replace('"', '""')
        yield f'"./{escaped_path}",{level!r}\r\n'.encode()
