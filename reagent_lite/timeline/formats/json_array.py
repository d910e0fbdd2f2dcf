"""A JSON array of rows, or a series of indented objects, read one row at a time.

The standard decoder finds where each row ends. Unlike streaming parsers, it takes the NaN that
Python writes, and the row's text is passed on as it is, so that long ids keep their digits.
"""

import io
import json
import re
from collections.abc import Iterator
from typing import TextIO

from reagent_lite.data.values import MAX_DEPTH
from reagent_lite.errors import InputError
from reagent_lite.timeline.formats.converted import Converted, by_row_number, in_blocks
from reagent_lite.timeline.ingest.files import MAX_LINE_BYTES, LogFile, decompressed

_READ_CHARACTERS = 2**20
_NOT_SPACE = re.compile(r"[^\s\ufeff]")
_DECODER = json.JSONDecoder()


def convert(file: LogFile, encoding: str) -> Converted:
    def rows() -> Iterator[bytes]:
        with file.reading() as stream:
            scanner = _Scanner(io.TextIOWrapper(decompressed(stream), encoding), file.label)
            try:
                for row in _rows(scanner):
                    yield row.replace("\n", " ").encode()
            except UnicodeError as error:
                raise InputError(
                    f"{file.label} is not valid {encoding}. Save the file as UTF-8."
                ) from error

    return Converted(by_row_number(file.label), lines=lambda: in_blocks(rows()))


class _Scanner:
    """A position in a text, of which only a window is in memory."""

    def __init__(self, stream: TextIO, label: str) -> None:
        self._stream = stream
        self._label = label
        self._window = ""
        self._index = 0
        self._lines_before = 0

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while not (found := _NOT_SPACE.search(self._window, self._index)):
            self._index = len(self._window)
            if not self._read_more():
                return ""
        self._index = found.start()
        return found[0]

    def skip(self, character: str) -> bool:
        """Whether `character` is next. If so, move past it."""
        if self.peek() != character:
            return False
        self._index += 1
        return True

    def take_object(self) -> str:
        if self.peek() != "{":
            raise self.error("a row should start here, as an object in braces")
        while True:
            try:
                end = _DECODER.raw_decode(self._window, self._index)[1]
                break
            except RecursionError:
                raise self.error(f"the row is nested past the limit of {MAX_DEPTH}") from None
            except json.JSONDecodeError as error:
                # The row may only be cut off by the end of the window.
                problem = self.error(f"the JSON is not valid ({error.msg})", error.pos)
                if len(self._window) - self._index > MAX_LINE_BYTES:
                    limit = f"A row may be at most {MAX_LINE_BYTES >> 20} MiB long."
                    raise InputError(f"{problem} {limit}") from None
                if not self._read_more():
                    raise problem from None
        row, self._index = self._window[self._index : end], end
        return row

    def error(self, cause: str, index: int | None = None) -> InputError:
        index = self._index if index is None else index
        line = self._lines_before + self._window.count("\n", 0, index) + 1
        return InputError(f"{self._label}, line {line}: {cause}. Mend it, or export it again.")

    def _read_more(self) -> bool:
        more = self._stream.read(_READ_CHARACTERS)
        self._lines_before += self._window.count("\n", 0, self._index)
        self._window, self._index = self._window[self._index :] + more, 0
        return bool(more)


def _rows(scanner: _Scanner) -> Iterator[str]:
    """The rows of each array or object in turn, since files are often joined end to end."""
    while scanner.peek():
        if not scanner.skip("["):
            yield scanner.take_object()
            continue
        while not scanner.skip("]"):
            if not scanner.peek():
                raise scanner.error("the file ends before its array is closed")
            yield scanner.take_object()
            if not scanner.skip(",") and scanner.peek() not in ("]", ""):
                raise scanner.error("a comma or the end of the array should follow the row")
