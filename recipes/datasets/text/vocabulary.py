"""A tokenizer with its chat template and its family's marks for images."""

import contextlib
import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import astuple
from functools import cached_property
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from recipes.datasets.text.forms import ANSWER, MEDIUM, USER
from recipes.datasets.text.template import Template, template_for
from recipes.files.text import DataError, read_text
from recipes.models.transformer import Chat, Language

END, PAD = "<|end|>", "<|pad|>"
PLACEHOLDER = -200  # the token that an image's embedding replaces. No text can spell it.


def tokenizer_of_bytes(special: Sequence[str] = ()) -> Tokenizer:
    """The twins' tokenizer: one token for each byte, then PAD, END and `special`."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([PAD, END, *special])
    return tokenizer


def special_tokens(*markup: object) -> list[str]:
    return list(dict.fromkeys(re.findall(r"<\|\w+\|>", repr(markup))))


def read_tokenizer(file: Path) -> Tokenizer:
    """A tokenizer.json, set to neither cut nor pad."""
    try:
        tokenizer = Tokenizer.from_file(str(file))
    except Exception as error:  # the library raises no narrower type
        raise DataError(f"{file}: {error}") from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def digest_of(tokenizer: Tokenizer) -> str:
    return hashlib.blake2b(tokenizer.to_str().encode()).hexdigest()


class Vocabulary:
    def __init__(self, core: Tokenizer, settings: Mapping[str, Any], model: Language) -> None:
        """`settings` are those of tokenizer_config.json. `core` becomes this object's own."""
        if (size := core.get_vocab_size()) > model.vocabulary:
            raise DataError(f"it has {size:,} tokens, and the model {model.vocabulary:,}")
        core.post_processor = None  # it would trim the offsets of spaces
        core.no_padding()
        core.no_truncation()
        self.core, self.chat = core, model.chat
        special = {
            name: _content(value) for name, value in settings.items() if name.endswith("_token") and _content(value)
        }
        self.end: list[int] = self.markup(special.get("eos_token") or "")
        sources = settings.get("chat_template")
        self.has_template = bool(sources)
        if isinstance(sources, list):
            sources = {each["name"]: each["template"] for each in sources}
        try:
            self.template = Template(
                sources if isinstance(sources, dict) else {"default": sources or template_for(self.chat)}, special
            )
        except TemplateError as error:
            raise DataError(f"its chat template is not valid: {error}") from None

    @cached_property
    def identity(self) -> str:
        """The same for two that make the same tokens, however they were loaded. A template may write today's date."""
        example = None
        with contextlib.suppress(TemplateError, TypeError, ValueError, LookupError, ArithmeticError):
            example = len(self.markup(self.template.render([{"role": USER, "content": "?"}], prompt=True)))
        return hashlib.blake2b(
            repr((digest_of(self.core), self.template.sources, self.end, example)).encode()
        ).hexdigest()

    @classmethod
    def of_bytes(cls, model: Language) -> "Vocabulary":
        return cls(tokenizer_of_bytes(twin_tokens(model.chat)), {"eos_token": END}, model)

    @classmethod
    def read(cls, folder: Path, model: Language) -> "Vocabulary":
        """From a folder with tokenizer.json. Later files win over earlier ones, as in transformers."""
        settings: dict[str, Any] = {}
        try:
            for name in ("special_tokens_map.json", "tokenizer_config.json"):
                settings |= json.loads(read_text(folder / name)) if (folder / name).is_file() else {}
            if (folder / "chat_template.jinja").is_file():
                more = {each.stem: read_text(each) for each in folder.glob("additional_chat_templates/*.jinja")}
                settings["chat_template"] = {"default": read_text(folder / "chat_template.jinja"), **more}
            return cls(read_tokenizer(folder / "tokenizer.json"), settings, model)
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise DataError(f"its settings cannot be read ({error})") from None

    def markup(self, text: str) -> list[int]:
        """Tokenize text in which special tokens count."""
        return self.core.encode(text, add_special_tokens=False).ids

    def document(self, text: str) -> list[int]:
        """Plain text, with the end token once."""
        tokens = self.markup(text)
        return tokens if tokens[-1:] == self.end else tokens + self.end

    def image(self, count: int) -> list[int]:
        """The tokens of an image or a clip: its placeholders, in the family's frame."""
        opening, _, closing = self.chat.image or ("", "", "")
        return self.markup(opening) + [PLACEHOLDER] * count + self.markup(closing)

    def end_of_answer(self) -> list[int]:
        """The special token that the template puts after an answer, if there is one."""
        text = self.template.render([{"role": USER, "content": "?"}, {"role": ANSWER, "content": MEDIUM}])
        special = self.core.get_added_tokens_decoder()
        return [token for token in self.markup(text.partition(MEDIUM)[2]) if token in special][:1]

    def lacking(self) -> list[str]:
        """The special tokens of the family's markup that chats would be written in, and that this tokenizer lacks."""
        marks = [] if self.has_template else special_tokens(self.chat.start, self.chat.header, self.chat.end_of_turn)
        return [mark for mark in marks if self.core.token_to_id(mark) is None]


def twin_tokens(chat: Chat) -> list[str]:
    return special_tokens(astuple(chat))


def _content(token: Any) -> str | None:
    token = token.get("content") if isinstance(token, dict) else token
    return token if isinstance(token, str) else None
