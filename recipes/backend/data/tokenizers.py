"""A family's tokenizer, and that of the tiny twins, which needs no download."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from recipes.datasets.text.template import Message, Template
from recipes.datasets.text.vocabulary import END, PAD, Vocabulary, processor_template, tokenizer_of_bytes, twin_tokens
from recipes.files.text import DataError
from recipes.models.transformer import LanguagePlan
from recipes.stored.hub import Repository
from recipes.stored.weights import WeightsError


def byte_tokenizer(special: Sequence[str] = (), closed: bool = False) -> PreTrainedTokenizerFast:
    """The twins' tokenizer, as transformers has it. With `closed`, every text ends in END."""
    tokenizer = tokenizer_of_bytes(special)
    if closed:
        tokenizer.post_processor = processors.TemplateProcessing(f"$A {END}", None, [(END, tokenizer.token_to_id(END))])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token=PAD, eos_token=END)


def published_tokenizer(source: str, subfolder: str = "") -> PreTrainedTokenizerFast:
    return AutoTokenizer.from_pretrained(Repository(source).tokenizer(subfolder))


class LoadedTemplate(Template):
    def __init__(self, sources: Mapping[str, str], special: Mapping[str, Any], typed: bool, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        super().__init__(sources, special, typed)

    def apply(self, name: str, messages: Sequence[Message], **options: Any) -> str:
        source = dict(self.sources)[name]
        return self.tokenizer.apply_chat_template(list(messages), chat_template=source, tokenize=False, **options)


class LoadedVocabulary(Vocabulary):
    """A plan's vocabulary as transformers loads it, which takes more kinds of tokenizer than the check does."""

    def __init__(self, plan: LanguagePlan) -> None:
        data, model = plan.data, plan.architecture
        source = data.tokenizer if data.path or data.hf_tokenizer or plan.saving.init_from else None
        try:
            self.tokenizer = byte_tokenizer(twin_tokens(model.chat)) if source is None else published_tokenizer(source)
            settings = self.tokenizer.special_tokens_map | {"chat_template": self.tokenizer.chat_template}
            settings |= processor_template(Path(self.tokenizer.name_or_path), plan) if source else {}
            super().__init__(Tokenizer.from_str(self.tokenizer.backend_tokenizer.to_str()), settings, plan)
        except (OSError, ValueError, WeightsError, DataError) as error:
            raise DataError(f"cannot use --tokenizer {source}: {error}") from error

    def make_template(self, sources: Mapping[str, str], special: Mapping[str, Any]) -> Template:
        return LoadedTemplate(sources, special, self.is_typed, self.tokenizer)
