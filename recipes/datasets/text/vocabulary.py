"""A tokenizer with its chat template and its family's marks for images."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import astuple
from functools import cached_property
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from recipes.datasets.text.answers import Chats
from recipes.datasets.text.template import Template, ending_answers, template_for
from recipes.files.text import DataError, read_text
from recipes.models.transformer import Chat, Grid, LanguagePlan
from recipes.spec.data import Text

PROCESSOR_TEMPLATE = "chat_template.json"
MOST_TEMPLATE_BYTES = 2**20
CLIP_WORD = r"'(?:s|t|re|ve|m|ll|d)|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+"
ROUND_VOCABULARY = 64  # GPUs multiply such sizes fastest, and any --tp divides them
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


def caption_tokenizer(folder: Path) -> Tokenizer:
    """That of a text encoder. CLIP's has no tokenizer.json, only its words and merges."""
    if (folder / "tokenizer.json").is_file():
        return read_tokenizer(folder / "tokenizer.json")
    try:
        tokenizer = Tokenizer(
            models.BPE.from_file(str(folder / "vocab.json"), str(folder / "merges.txt"), end_of_word_suffix="</w>")
        )
    except Exception as error:  # the library raises no narrower type
        raise DataError(f"{folder}: {error}") from None
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Lowercase()])
    words = pre_tokenizers.Split(Regex(CLIP_WORD), "removed", invert=True)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(add_prefix_space=False)])
    tokenizer.post_processor = processors.TemplateProcessing(
        "start $A end", None, [("start", 0), ("end", 0)]
    )  # only counted
    return tokenizer


def size_of(tokenizer: Tokenizer) -> int:
    """Without the marks of images at its end. Gemma's models for text alone have such a mark, and no row for it."""
    size = tokenizer.get_vocab_size()
    while re.fullmatch(r"<.*(image|audio|video).*>", tokenizer.id_to_token(size - 1) or ""):
        size -= 1
    return size


def rows_to_add(tokenizer: Tokenizer, rows: int, multiple: int = ROUND_VOCABULARY) -> int:
    """For embeddings of this many rows to have the tokenizer's added tokens. 0 for another model's tokenizer."""
    size = size_of(tokenizer)
    is_extended = tokenizer.get_vocab_size(with_added_tokens=False) <= rows < size
    return -(-size // multiple) * multiple - rows if is_extended else 0


def digest_of(tokenizer: Tokenizer) -> str:
    return hashlib.blake2b(tokenizer.to_str().encode()).hexdigest()


class Vocabulary:
    def __init__(self, core: Tokenizer, settings: Mapping[str, Any], plan: LanguagePlan) -> None:
        """`settings` are those of tokenizer_config.json. `core` becomes this object's own."""
        model, data = plan.architecture, plan.data
        if (size := size_of(core)) > model.vocabulary:
            message = f"the tokenizer has {size:,} tokens, and the model {model.vocabulary:,}"
            rows = data.added_tokens + rows_to_add(core, model.vocabulary)
            raise DataError(
                message, f"--added-tokens {rows}" if rows > data.added_tokens else "name this model's tokenizer"
            )
        core.no_padding()
        core.no_truncation()
        added = core.encode("a")
        self.start = added.ids[: added.special_tokens_mask.index(0)] if data.start_token and len(added) > 1 else []
        core.post_processor = None  # it would trim the offsets of spaces
        self.core, self.model, self.chat = core, model, model.chat
        self._added_rows = data.added_tokens
        self.is_typed = bool(model.vision and not model.is_resizable)  # its template frames images
        special = {
            name: _content(value) for name, value in settings.items() if name.endswith("_token") and _content(value)
        }
        self.end: list[int] = self.markup(end := special.get("eos_token") or "")
        sources = _given_template(data) or (None if data.family_markup else settings.get("chat_template"))
        self.has_template, self._in_use, self.own_template = bool(sources), sources, settings.get("chat_template")
        self.known_marks = f"{self.own_template} {special.get('bos_token')} {end}"
        if isinstance(sources, list):
            sources = {each["name"]: each["template"] for each in sources}
        sources = sources if isinstance(sources, dict) else {"default": sources or template_for(self.chat)}
        try:
            self.template = self.make_template(sources, special)
        except TemplateError as error:
            fix = "correct it" if data.chat_template else "give another in --chat-template"
            raise DataError(f"the chat template is not valid: {error}", fix) from None
        self.end_of_answer = self._marks_in(self.template.after_an_answer())[:1]
        if adds_ends := bool(end and not self.end_of_answer):  # or the model could not learn to stop
            self.template = self.make_template(
                {name: ending_answers(each, end) for name, each in sources.items()}, special
            )
            self.end_of_answer = self.end
        marks = self.start, self.start + self._marks_in(self.template.opening), self.end_of_answer + self.end
        start, openers, enders = (tuple(map(core.id_to_token, each)) for each in marks)
        self.chats = Chats(self.template, "".join(start), openers, enders, adds_ends)

    def make_template(self, sources: Mapping[str, str], special: Mapping[str, Any]) -> Template:
        return Template(sources, special, self.is_typed)

    @cached_property
    def identity(self) -> str:
        """The same for two that make the same tokens, however they were loaded. A template may write today's date."""
        facts = (
            digest_of(self.core),
            self.template.sources,
            self.start,
            self.end,
            len(self.markup(self.template.opening)),
        )
        return hashlib.blake2b(repr(facts).encode()).hexdigest()

    @classmethod
    def of_bytes(cls, plan: LanguagePlan) -> "Vocabulary":
        return cls(tokenizer_of_bytes(twin_tokens(plan.architecture.chat)), {"eos_token": END}, plan)

    @classmethod
    def read(cls, folder: Path, plan: LanguagePlan) -> "Vocabulary":
        """From a folder with tokenizer.json. Later files win over earlier ones, as in transformers."""
        settings: dict[str, Any] = {}
        try:
            for name in ("special_tokens_map.json", "tokenizer_config.json"):
                settings |= json.loads(read_text(folder / name)) if (folder / name).is_file() else {}
            if (folder / "chat_template.jinja").is_file():
                more = {each.stem: read_text(each) for each in folder.glob("additional_chat_templates/*.jinja")}
                settings["chat_template"] = {"default": read_text(folder / "chat_template.jinja"), **more}
            return cls(read_tokenizer(folder / "tokenizer.json"), settings | processor_template(folder, plan), plan)
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise DataError(f"its settings cannot be read ({error})") from None

    def markup(self, text: str) -> list[int]:
        """Tokenize text in which special tokens count."""
        return self.core.encode(text, add_special_tokens=False).ids

    def started(self, tokens: list[int]) -> list[int]:
        return tokens if tokens[: len(self.start)] == self.start else self.start + tokens

    def document(self, text: str) -> list[int]:
        """Plain text, started and ended once. One that is templated already has ended with its last turn."""
        return self.started(self.markup(text)) + ([] if text.rstrip().endswith(self.chats.enders) else self.end)

    def image(self, grid: Grid) -> list[int]:
        """The tokens of an image or a clip: its placeholders, in the family's frame."""
        parts = self.model.image_markup(grid)
        return [
            token for each in parts for token in (self.markup(each) if isinstance(each, str) else [PLACEHOLDER] * each)
        ]

    def lacking(self) -> list[str]:
        """The special tokens of the family's markup that chats would be written in, and that this tokenizer lacks."""
        marks = [] if self.has_template else special_tokens(self.chat.start, self.chat.header, self.chat.end_of_turn)
        return [mark for mark in marks if self.core.token_to_id(mark) is None]

    def unlearned(self, own: "Vocabulary", of_chats: bool) -> dict[int, str]:
        """The tokens that a model has never seen, whose `own` tokenizer may be this one.

        They are the added ones, and a chat's marks that are not in its template, nor its start or end of a text.
        """
        rows, added = self.model.vocabulary - self._added_rows, self.core.get_added_tokens_decoder()
        found = {token for token in added if token >= rows or own.core.id_to_token(token) != added[token].content}
        if of_chats and not (self.has_template and self._in_use == own.own_template):
            marks = self._marks_in(self.template.opening + self.template.asking + self.template.after_an_answer())
            found |= {token for token in marks if added[token].content not in own.known_marks}
        return {token: added[token].content for token in sorted(found) if token < self.model.vocabulary}

    def _marks_in(self, text: str) -> list[int]:
        added = self.core.get_added_tokens_decoder()
        return [token for token in self.markup(text) if token in added and added[token].content.strip()]


def processor_template(folder: Path, plan: LanguagePlan) -> dict[str, Any]:
    """A model with a vision tower is prompted through its processor, which may have a template of its own."""
    has_own = plan.architecture.vision and (folder / PROCESSOR_TEMPLATE).is_file()
    return {"chat_template": json.loads(read_text(folder / PROCESSOR_TEMPLATE))["chat_template"]} if has_own else {}


def _given_template(data: Text) -> str | None:
    if not data.chat_template:
        return None
    fix = "name a Jinja file, or a JSON file with the key chat_template"
    try:
        text = read_text(Path(data.chat_template), MOST_TEMPLATE_BYTES).removeprefix("\ufeff")
        source = json.loads(text)["chat_template"] if data.chat_template.lower().endswith(".json") else text
    except (DataError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise DataError(f"cannot read --chat-template: {error}", fix) from None
    if not source:
        raise DataError(f"--chat-template {data.chat_template} is empty", fix)
    return source


def twin_tokens(chat: Chat) -> list[str]:
    return special_tokens(astuple(chat))


def _content(token: Any) -> str | None:
    token = token.get("content") if isinstance(token, dict) else token
    return token if isinstance(token, str) else None
