"""A family's tokenizer, and that of the tiny twins, which needs no download."""

import re
from collections.abc import Sequence
from dataclasses import astuple

import numpy
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from recipes.datasets.documents import Document
from recipes.files.text import DataError
from recipes.models.transformer import Language, LanguagePlan
from recipes.stored.hub import Repository
from recipes.stored.weights import WeightsError

END, PAD = "<|end|>", "<|pad|>"


def byte_tokenizer(special: Sequence[str] = (), closed: bool = False) -> PreTrainedTokenizerFast:
    """One token for each byte, then PAD, END and `special`. With `closed`, every text ends in END."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([PAD, END, *special])
    if closed:
        tokenizer.post_processor = processors.TemplateProcessing(f"$A {END}", None, [(END, tokenizer.token_to_id(END))])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token=PAD, eos_token=END)


def published_tokenizer(source: str, subfolder: str = "") -> PreTrainedTokenizerFast:
    return AutoTokenizer.from_pretrained(Repository(source).tokenizer(subfolder))


class Vocabulary:
    """A family's tokenizer; one of bytes if `source` is None."""

    def __init__(self, source: str | None, model: Language) -> None:
        self.chat = model.chat
        special = list(dict.fromkeys(re.findall(r"<\|\w+\|>", repr(astuple(model.chat)))))
        try:
            self.tokenizer = byte_tokenizer(special) if source is None else published_tokenizer(source)
        except (OSError, ValueError, WeightsError) as error:
            raise DataError(f"cannot load --tokenizer {source}: {error}") from error
        if len(self.tokenizer) > model.vocabulary:
            raise DataError(f"--tokenizer {source} has {len(self.tokenizer)} tokens, and the model {model.vocabulary}")

    @classmethod
    def of(cls, plan: LanguagePlan) -> "Vocabulary":
        data = plan.data
        is_used = data.path or data.hf_tokenizer or plan.saving.init_from
        return cls(data.tokenizer if is_used else None, plan.architecture)

    def markup(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def words(self, text: str) -> list[int]:
        """Tokenize a user's text. It stays text, even where it spells a special token."""
        return self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)

    def stream(self, documents: Sequence[Document]) -> numpy.ndarray:
        end = [self.tokenizer.eos_token_id]
        return numpy.concatenate([numpy.array(self.words(each.turns[0][1]) + end, numpy.int32) for each in documents])
