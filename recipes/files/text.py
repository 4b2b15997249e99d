"""Reading text as people save it."""

import codecs
import json
from collections.abc import Iterator
from pathlib import Path

MOST_BYTES = 2**31  # of a file that is read whole
MOST_LINE_BYTES = 2**26  # of a line or a record, in a file that is read piece by piece
PIECE = 2**18


class DataError(Exception):
    """A file cannot be trained on. The message names it."""

    def __init__(self, message: str, fix: str = "") -> None:
        super().__init__(f"{message}; fix: {fix}" if fix else message)
        self.message, self.fix = message, fix


class EncodingError(DataError):
    """Bytes are not text in the encoding that they were read in."""


class TooLong(DataError):
    def __init__(self, path: Path, line: int) -> None:
        super().__init__(f"{path}, line {line}: a record above the limit of {MOST_LINE_BYTES >> 20} MiB")


def read_text(path: Path, most_bytes: int = MOST_BYTES, encoding: str | None = None, errors: str = "strict") -> str:
    try:
        with open(path, "rb") as file:
            # A pipe or a device has no size, so the read is bounded too.
            size = path.stat().st_size if path.is_file() else most_bytes
            if size > most_bytes or len(raw := file.read(size + 1)) > most_bytes:
                raise DataError(f"{path}: larger than the limit of {most_bytes:,} bytes")
    except (OSError, ValueError) as error:
        raise DataError(f"{path}: {error}") from None
    return decode_text(raw, path, encoding, errors)


def decode_text(raw: bytes, place: object, encoding: str | None = None, errors: str = "strict") -> str:
    """Decode by the byte order mark, or else as `encoding` or UTF-8. Nothing is tried after that."""
    encoding = _marked_or(encoding, raw)
    _refuse_utf8(raw, encoding, place)
    try:
        text = raw.decode(encoding, errors)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise EncodingError(f"{place}, line {line}: not {encoding.upper()}") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise EncodingError(f"{place}, line {line}: not text in {encoding.upper()}, for it has a zero byte")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def encoding_of(path: Path, encoding: str | None) -> str:
    """The encoding that `decode_text` would take for this file."""
    if not path.is_file():
        raise DataError(f"{path}: not a plain file, so its records cannot be read in shuffled order")
    try:
        with open(path, "rb") as file:
            return _marked_or(encoding, file.read(4))
    except OSError as error:
        raise DataError(f"{path}: {error}") from None


def utf8_pieces(path: Path, encoding: str | None, errors: str = "strict") -> Iterator[bytes]:
    """A file of any size as UTF-8, with the checks of `decode_text`. No piece ends between a CR and its LF.

    The bytes of a file in UTF-8 keep their offsets, so spaces stand for its byte order mark.
    """
    encoding, line, carried = encoding_of(path, encoding), 1, b""
    is_utf8, decoder = encoding.startswith("utf-8"), codecs.getincrementaldecoder(encoding)(errors)
    try:
        with open(path, "rb") as file:
            while True:
                is_first, raw = not file.tell(), file.read(PIECE)
                _refuse_utf8(raw, encoding, path)
                text = decoder.decode(raw, final=not raw)
                if "\0" in text:
                    line += text.count("\n", 0, text.index("\0"))
                    raise EncodingError(f"{path}, line {line}: not text in {encoding.upper()}, for it has a zero byte")
                line += text.count("\n")
                if is_first and is_utf8 and raw.startswith(codecs.BOM_UTF8):
                    raw = b"   " + raw[3:]
                piece = carried + (raw if is_utf8 else text.encode(errors="surrogatepass"))
                carried = b"\r" if raw and piece.endswith(b"\r") else b""
                yield piece.removesuffix(carried)
                if not raw:
                    return
    except UnicodeError as error:
        line += error.object.count(b"\n", 0, error.start) if isinstance(error, UnicodeDecodeError) else 0
        raise EncodingError(f"{path}, line {line}: not {encoding.upper()}") from None
    except OSError as error:
        raise DataError(f"{path}: {error}") from None


def read_lines(path: Path, encoding: str | None) -> Iterator[str]:
    """The lines of a file of any size, each with its line feed."""
    number, start, size = 1, list[bytes](), 0  # the pieces of the line that has not ended yet
    for piece in utf8_pieces(path, encoding):
        for part in piece.replace(b"\r\n", b"\n").replace(b"\r", b"\n").splitlines(keepends=True):
            start.append(part)
            if (size := size + len(part)) > MOST_LINE_BYTES:
                raise TooLong(path, number)
            if part.endswith(b"\n"):
                yield b"".join(start).decode(errors="surrogatepass")
                number, start, size = number + 1, [], 0
    if start:
        yield b"".join(start).decode(errors="surrogatepass")


def _marked_or(encoding: str | None, start: bytes) -> str:
    marked = json.detect_encoding(start)
    return encoding if encoding and marked == "utf-8" else marked


def _refuse_utf8(raw: bytes, encoding: str, place: object) -> None:
    """Another encoding would garble text that is valid UTF-8."""
    if encoding.startswith("utf") or raw.isascii():
        return
    # A word in GBK or Shift-JIS may be valid UTF-8 by chance, but hardly with characters of three bytes.
    parts, least = ([raw], "\u0800") if "水".encode(encoding, "ignore") else (raw.splitlines(), "\x80")
    for part in parts:
        if (text := part.decode(errors="ignore")).encode() == part and max(text, default="") >= least:
            fix = "save all of the data as UTF-8, and drop --data-encoding"
            raise EncodingError(f"{place}: has text in UTF-8, which {encoding} would garble", fix)
