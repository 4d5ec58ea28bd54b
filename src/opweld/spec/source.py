"""A spec file's text, and positions in it."""

from __future__ import annotations

import bisect
import codecs
import re
from dataclasses import dataclass
from functools import cached_property

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)


@dataclass(frozen=True, eq=False)
class Source:
    """Text with "\\n" line ends, and what is needed to save it the way it came."""

    path: str
    text: str
    encoding: str = "utf-8"
    mark: bytes = b""
    newline: str = "\n"

    @cached_property
    def _line_starts(self) -> list[int]:
        return [0, *(match.end() for match in re.finditer("\n", self.text))]

    def position(self, offset: int) -> tuple[int, int]:
        """The line and column of an offset, both counted from 1."""
        line = bisect.bisect_right(self._line_starts, offset)
        return line, offset - self._line_starts[line - 1] + 1

    def line(self, number: int) -> str:
        start = self._line_starts[number - 1]
        end = self.text.find("\n", start)
        return self.text[start:] if end < 0 else self.text[start:end]

    def encode(self, text: str) -> bytes:
        return self.mark + text.replace("\n", self.newline).encode(self.encoding)


@dataclass(frozen=True)
class Span:
    source: Source
    start: int
    end: int

    def to(self, other: Span) -> Span:
        return Span(self.source, self.start, other.end)

    def __str__(self) -> str:
        line, column = self.source.position(self.start)
        return f"{self.source.path}:{line}:{column}"


class Undecodable(Exception):
    """The bytes are in no encoding that can be told for certain."""

    def __init__(self, message: str, span: Span) -> None:
        super().__init__(message)
        self.span = span


def decode(path: str, data: bytes) -> Source:
    mark, encoding = _detect(data)
    body = data[len(mark) :]
    try:
        text = body.decode(encoding)
    except UnicodeDecodeError as error:
        offset = len(_unix_lines(body[: error.start].decode(encoding)))
        shown = Source(path, _unix_lines(body.decode(encoding, "replace")))
        message = f"the file is not valid {encoding.upper()}"
        if encoding == "utf-8":
            message += f"; it looks like {_guess_legacy(body)}"
        raise Undecodable(message, Span(shown, offset, offset + 1)) from None
    newline = "\r\n" if "\r\n" in text else "\n"
    return Source(path, _unix_lines(text).rstrip("\x1a"), encoding, mark, newline)


def _detect(data: bytes) -> tuple[bytes, str]:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return mark, encoding
    # A spec starts with an ASCII character, so UTF-16 without a mark shows a zero byte.
    if len(data) >= 2 and (data[0] == 0) != (data[1] == 0):
        return b"", "utf-16-be" if data[0] == 0 else "utf-16-le"
    return b"", "utf-8"


def _guess_legacy(data: bytes) -> str:
    """Legacy encodings overlap, so a guess names the problem but never decodes the file."""
    try:
        data.decode("gb18030")
    except UnicodeDecodeError:
        return "Windows-1252 or another legacy encoding"
    if re.search(rb"[\x80-\xff]{2}", data):
        return "GBK or another legacy encoding"
    return "Windows-1252, GBK or another legacy encoding"


def _unix_lines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
