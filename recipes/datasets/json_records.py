"""The records of a JSON Lines file or a JSON list, of any size."""

import json
import os
import re
import weakref
import zlib
from array import array
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain
from pathlib import Path
from typing import Any, NamedTuple

from recipes.datasets.files import Flaw, lower_keys
from recipes.datasets.index.file import Writer
from recipes.datasets.index.progress import progress_bar
from recipes.datasets.index.stamps import digest_of
from recipes.datasets.index.store import stored
from recipes.datasets.records import Record, RecordSource, unreadable
from recipes.files.text import MOST_LINE_BYTES, DataError, TooLong, encoding_of, utf8_pieces
from recipes.spec.data import Data

MOST_MALFORMED = 1000  # lines of one file
SPACE, NEXT_RECORD = re.compile(r"[ \t\n]*"), "\n{"
MOST_AT_ONCE, CR = 2**23, ord("\r")
MARGIN = 16  # a number, a word or an escape that ends this near the end of a piece may go on in the next
TWO_OBJECTS = re.compile(rb'\}[ \t]*\{[ \t]*["}]')


class Spelled(float):
    """A number that keeps its spelling as text, so that an answer of 1.10 does not become 1.1."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


DECODE = json.JSONDecoder(parse_float=Spelled).raw_decode


class Found(NamedTuple):
    """Some records."""

    starts: Sequence[int]
    contents: Sequence[bytes]  # empty where it is malformed
    numbers: Sequence[int]  # the line of each, or minus its place in a list


def read_records(path: Path, data: Data) -> Iterator[Record | Flaw]:
    """The records in order, with no index. A malformed line gives a Flaw."""
    scan = _Scan(path, _pieces(path, data))
    for content, number in chain.from_iterable(zip(each.contents, each.numbers, strict=True) for each in scan):
        try:
            yield _record(path.name, path.parent, content, number)
        except Flaw as flaw:
            yield flaw


class JsonRecords(RecordSource):
    """Reads each record from its place in the file. The index has a copy of a file that is not in UTF-8."""

    def __init__(self, path: Path, data: Data) -> None:
        self.path, self.data, self.files, self.name, self.folder = path, data, [path], path.name, path.parent
        self.is_copied = not encoding_of(path, data.data_encoding).startswith("utf-8")
        self.state = (digest_of([path]), data.data_encoding, _errors(data))
        self.descriptor = os.open(path, os.O_RDONLY)  # so a run goes on with this file, if another takes its name
        weakref.finalize(self, os.close, self.descriptor)
        self.index = stored("json", (path, self.state[1:]), self.state, self._write)
        self.starts, self.sizes, self.numbers, self.checksums, self.suspects = map(
            self.index.column, ("starts", "sizes", "numbers", "checksums", "suspects")
        )

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> Record:
        content = self._bytes(self.starts[index], self.sizes[index])
        return self._verified(content, self.checksums[index], self.numbers[index])

    def many(self, indices: Sequence[int]) -> Iterator[Record | Flaw]:
        """Short records that are neighbours are read in one piece."""
        first, last = indices[0], indices[-1]
        offset = self.starts[first]
        size = self.starts[last] + self.sizes[last] - offset
        if last - first >= len(indices) or size > MOST_AT_ONCE:
            yield from super().many(indices)
            return
        columns = self.starts, self.sizes, self.checksums, self.numbers
        try:
            piece = self._bytes(offset, size)
        except Flaw as flaw:
            yield from [flaw] * len(indices)
            return
        for start, size, checksum, number in zip(*(each[first : last + 1] for each in columns), strict=True):
            try:
                yield self._verified(piece[start - offset : start - offset + size], checksum, number)
            except Flaw as flaw:
                yield flaw

    def _bytes(self, start: int, size: int) -> bytes:
        if self.is_copied:
            return bytes(self.index.blobs().content[start : start + size])
        try:
            return os.pread(self.descriptor, size, start)
        except OSError as error:
            raise unreadable(self.path, error) from None

    def _verified(self, content: bytes, checksum: int, number: int) -> Record:
        if zlib.crc32(_with_line_feeds(content)) != checksum:
            raise DataError(f"{self.path} has changed while it was being read", "restore it, or start again")
        return _record(self.name, self.folder, content, number)

    def _write(self, writer: Writer) -> dict[str, Any]:
        starts, numbers, suspects = map(writer.column, ("starts", "numbers", "suspects"))
        sizes, checksums = writer.column("sizes", "I"), writer.column("checksums", "I")

        def pieces() -> Iterator[bytes]:
            total = None if self.is_copied else self.path.stat().st_size
            with progress_bar(f"finding the records of {self.path.name}", total, "bytes") as progress:
                for piece in _pieces(self.path, self.data):
                    if self.is_copied:
                        writer.add_blob(piece)
                    progress.update(len(piece))
                    yield piece

        count = 0
        for found in _Scan(self.path, pieces()):
            starts.extend(array("q", found.starts))
            numbers.extend(array("q", found.numbers))
            sizes.extend(array("I", map(len, found.contents)))
            checksums.extend(array("I", map(zlib.crc32, found.contents)))
            if not found.contents[0].startswith(b"{"):  # such a one comes alone
                suspects.append(count)
            count += len(found.starts)
        return {}


def _errors(data: Data) -> str:
    """Under --skip-bad, stray bytes are left for `whole_text` to find in their record."""
    return "surrogateescape" if data.skip_bad else "strict"


def _pieces(path: Path, data: Data) -> Iterator[bytes]:
    return utf8_pieces(path, data.data_encoding, _errors(data))


def _with_line_feeds(content: bytes) -> bytes:
    """Each line ends in a line feed, and each byte keeps its offset."""
    return content.replace(b"\r\n", b" \n").replace(b"\r", b"\n") if CR in content else content


def _record(name: str, folder: Path, content: bytes, number: int) -> Record:
    place = f"{name} line {number}" if number > 0 else f"{name} record {-number}"
    try:
        fields, end = DECODE(text := content.decode(errors="surrogateescape"))
    except json.JSONDecodeError:
        end = -1
    except (RecursionError, ValueError):
        raise Flaw("record", "nested too deeply, or with a huge number", place, "correct or remove each") from None
    if end != len(text):
        raise Flaw("line", "not valid as JSON", place, "write one whole object on each line")
    if not isinstance(fields, dict):
        raise Flaw("record", "not a JSON object", place, "make it one")
    return Record(place, lower_keys(fields), folder)


class _Scan:
    """Finds the values in a stream of UTF-8, and holds only the one that it is at.

    It reads each byte as a character. That keeps the structure of JSON, and makes a position an offset.
    """

    def __init__(self, path: Path, pieces: Iterator[bytes]) -> None:
        self.path, self.pieces = path, pieces
        self.text, self.at, self.offset, self.line = "", 0, 0, 1  # `offset` is that of the text in the file
        self.irregular_until = 0  # the offset up to which lines have been found not to be one object each

    def __iter__(self) -> Iterator[Found]:
        malformed = 0
        if self._next_character() == "[":
            yield from self._list()
        while True:
            yield from self._whole_lines()
            if not (first := self._next_character()):
                return
            try:
                end = self._end_of_value()
            except json.JSONDecodeError:
                if (malformed := malformed + 1) > MOST_MALFORMED:
                    raise self._error(f"more than {MOST_MALFORMED:,} lines are not valid JSON") from None
                yield Found([self.offset + self.at], [b""], [self.line])
                self._skip_to_a_record()
            else:
                yield from self._list() if first == "[" else [self._take(end, self.line)]

    def _whole_lines(self) -> Iterator[Found]:
        """The lines that are held, if each looks like one object. They are parsed when they are read, on all cores."""
        if not self.text.startswith(NEXT_RECORD, self.at) or self.offset + self.at < self.irregular_until:
            return
        start, end = self.at + 1, self.text.rfind(NEXT_RECORD)
        block = self.text[start : end + len(NEXT_RECORD)].encode("latin-1")
        lines = block.split(b"\n")[:-1]
        is_regular = 0 < len(lines) == block.count(b"}\n{") + block.count(b"} \n{") and len(block) <= MOST_LINE_BYTES
        if not is_regular or TWO_OBJECTS.search(block):
            self.irregular_until = self.offset + end
            return
        starts = list(accumulate((len(line) + 1 for line in lines[:-1]), initial=self.offset + start))
        numbers = range(self.line + 1, self.line + 1 + len(lines))
        self.at, self.line = end, numbers[-1]
        yield Found(starts, list(map(bytes.rstrip, lines)), numbers)

    def _list(self) -> Iterator[Found]:
        """A fault ends the reading, since there is no telling where the list's next record starts."""
        number, self.at = 0, self.at + 1
        while (following := self._next_character()) != "]":
            try:
                if number and following != ",":
                    raise json.JSONDecodeError("Expecting ',' delimiter", self.text, self.at)
                self.at += bool(number)
                self._next_character()
                end = self._end_of_value()
            except json.JSONDecodeError as error:
                self._move_to(error.pos)
                raise self._error(f"not valid JSON ({error.msg})") from None
            yield self._take(end, -(number := number + 1))
        self.at += 1

    def _end_of_value(self) -> int:
        while True:
            try:
                end = DECODE(self.text, self.at)[1]
                if end - self.at > MOST_LINE_BYTES:
                    break
                if end < len(self.text) - MARGIN or not self._read_more():
                    return end
            except json.JSONDecodeError as error:
                is_cut = error.pos >= len(self.text) - MARGIN or error.msg.startswith("Unterminated")
                if is_cut and len(self.text) - self.at > MOST_LINE_BYTES + MARGIN:
                    break
                if not (is_cut and self._read_more()):
                    raise
            except (RecursionError, ValueError):
                raise self._error("nested too deeply, or holds a huge number") from None
        raise TooLong(self.path, self.line)

    def _take(self, end: int, number: int) -> Found:
        found = Found([self.offset + self.at], [self.text[self.at : end].encode("latin-1")], [number])
        self._move_to(end)
        return found

    def _next_character(self) -> str:
        """Move to the next that is no white space. Empty at the end of the file."""
        while True:
            self._move_to(SPACE.match(self.text, self.at).end())  # type: ignore[union-attr]
            if self.at < len(self.text) or not self._read_more():
                return self.text[self.at : self.at + 1]

    def _skip_to_a_record(self) -> None:
        while (found := self.text.find(NEXT_RECORD, self.at)) < 0:
            self._move_to(len(self.text) - 1)
            if not self._read_more():
                return self._move_to(len(self.text))
        self._move_to(found)

    def _move_to(self, position: int) -> None:
        self.line += self.text.count("\n", self.at, position)
        self.at = position

    def _read_more(self) -> bool:
        """Double what is held, so that a long value is parsed only a few times. False at the end of the file."""
        held, more, size = len(self.text) - self.at, [], 0
        for piece in self.pieces:
            more.append(_with_line_feeds(piece).decode("latin-1"))
            if (size := size + len(piece)) > min(held, MOST_LINE_BYTES - held):
                break
        if size:
            self.text, self.offset, self.at = "".join([self.text[self.at :], *more]), self.offset + self.at, 0
        return size > 0

    def _error(self, problem: str) -> DataError:
        return DataError(f"{self.path}, line {self.line}: {problem}")
