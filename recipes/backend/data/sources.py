"""The samples of one source of a language model's --data."""

from collections.abc import Callable

import numpy

from recipes.backend.data.module import Samples
from recipes.backend.data.text import Windows
from recipes.backend.data.tokenizers import LoadedVocabulary
from recipes.backend.data.usable import usable
from recipes.datasets.held_out import token_span
from recipes.datasets.indexed import read_token_file, token_prefix
from recipes.datasets.selection import Selection
from recipes.datasets.text.samples import TextSamples
from recipes.datasets.text.sequences import pads_by_step
from recipes.datasets.text.stream import token_stream
from recipes.models.transformer import LanguagePlan


def text_samples(
    plan: LanguagePlan,
    held_out: bool,
    load_vocabulary: Callable[[], LoadedVocabulary],
    sequences: Callable[[TextSamples, Selection], Samples],
) -> Samples:
    model, data = plan.architecture, plan.data
    if prefix := token_prefix(data.location):
        file = read_token_file(prefix)
        stored = numpy.memmap(file.path, file.type_code, mode="r")[token_span(file.count, data, held_out)]
        return Windows(stored, data.seq_length, model.vocabulary, wraps=not held_out)
    vocabulary = load_vocabulary()
    reader = TextSamples(plan, vocabulary)
    documents = usable(reader, data, held_out, sized=bool(data.pack) or pads_by_step(plan))
    if documents[0].is_plain and data.pack is None:
        tokens = token_stream(documents, vocabulary.document)
        return Windows(tokens, data.seq_length, model.vocabulary, wraps=not held_out)
    return sequences(reader, documents)
