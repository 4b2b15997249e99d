"""Plain text as one stream of tokens, which is kept as an index."""

from array import array
from collections.abc import Callable
from typing import Any

from recipes.datasets.index.file import Column, Writer
from recipes.datasets.index.parallel import chunks, on_all_cores
from recipes.datasets.index.progress import progress_bar
from recipes.datasets.selection import Selection

DOCUMENTS_AT_ONCE = 64


def token_stream(documents: Selection, tokenize: Callable[[str], list[int]]) -> Column:
    """The tokens of all documents. `tokenize` must follow from the settings of their reader."""

    def tokens_of(places: list[int]) -> tuple[int, array]:
        tokens = array("i")
        for place in places:
            tokens.extend(tokenize(documents[place].turns[0].text))
        return len(places), tokens

    def write(writer: Writer) -> dict[str, Any]:
        column = writer.column("tokens", "i")
        with progress_bar(f"tokenizing {documents.reader.data.path}", len(documents), "documents") as progress:
            for count, tokens in on_all_cores(tokens_of, chunks(range(len(documents)), DOCUMENTS_AT_ONCE)):
                column.extend(tokens)
                progress.update(count)
        return {}

    return documents.derived("tokens", write, documents.reader.data.data_encoding, of_sizes=False).column("tokens")
