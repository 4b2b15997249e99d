"""Sorting and matching the names of more files than should be held in memory."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sqlite3 import Connection


@contextmanager
def scratch(*tables: str) -> Iterator["Connection"]:
    """A database with these tables, which spills to a temporary file. Its failures are raised as OSError."""
    import sqlite3

    try:
        with closing(sqlite3.connect("")) as database:
            for table in tables:
                database.execute(f"CREATE TABLE {table}")
            yield database
    except sqlite3.OperationalError as error:
        raise OSError(f"{error}, in TMPDIR") from None


def key_of(path: object) -> bytes:
    """A path as bytes that sort as Paths do."""
    return str(path).encode(errors="surrogatepass").replace(b"/", b"\0")


def path_of(key: bytes) -> str:
    return key.replace(b"\0", b"/").decode(errors="surrogatepass")
