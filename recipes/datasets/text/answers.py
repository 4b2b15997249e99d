"""Where the answers of a chat are in its marked-up text. Each is trained in the context that it is generated in."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from os.path import commonprefix
from typing import Any

from recipes.datasets.files import Flaw
from recipes.datasets.text.forms import ANSWER, MEDIUM, USER, Document, Turn
from recipes.datasets.text.template import ERRORS, REPLY, Template, said

OTHER_TEMPLATE = "give a --chat-template that has them, or remove them"
THOUGHT_KEYS = ("reasoning_content", "thinking")  # of a turn, as Qwen3 and gpt-oss have them


@dataclass
class Marked:
    """A conversation as one text, with the characters of its prompts and of what is trained on."""

    text: str
    prompts: list[range] = field(default_factory=list)
    answers: list[range] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)  # the fields of turns that the template does not read


@dataclass
class Chats:
    """A template, and the marks by which a text shows that it has been through that template already."""

    template: Template
    start: str  # the tokenizer's own start of a text
    openers: tuple[str, ...]
    enders: tuple[str, ...]  # the first is the one that ends an answer
    adds_ends: bool  # whether the template had no such mark, and was given one

    def mark_up(self, document: Document) -> Marked:
        """Raises a Flaw for a conversation that the template refuses, or of which it leaves something out."""
        if self._is_templated(document):
            return self._joined(*(turn.text for turn in document.turns))
        try:
            return _Chat(document, self).marked()
        except ERRORS as error:
            problem = f"refused by the chat template ({' '.join(str(error).split())[:120]})"
            raise Flaw("record", problem, document.place, "correct or remove each") from None

    def parts_of(self, document: Document) -> list[Document]:
        """The chat; and shorter ones for those of its answers that the template rewrites once the chat goes on."""
        parts, count = list[Document](), len(document.turns)
        if (left := [index for index, turn in enumerate(document.turns) if turn.is_trained]) == [count - 1]:
            return [document]
        try:
            while left:
                chat = _Chat(_up_to(document, count, left), self)
                if kept := [index for index in left if index == count - 1 or chat.answer(index) is not None]:
                    parts.append(_up_to(document, count, kept))
                left = [index for index in left if index not in kept]
                count = max(left, default=0) + 1
        except ERRORS:
            return [document]  # `mark_up` names the error
        return parts

    def rewrites_answers(self) -> bool:
        """Whether the template may write an answer in another way once the chat goes on."""
        answers = [
            Turn(ANSWER, "<think>1.</think>2.", True),
            Turn(ANSWER, "2.", True, dict.fromkeys(THOUGHT_KEYS, "1.")),
        ]
        chats = (Document("", [Turn(USER, "?"), each, Turn(USER, "!"), Turn(ANSWER, "3.", True)]) for each in answers)
        return any(len(self.parts_of(chat)) > 1 for chat in chats)

    def _is_templated(self, document: Document) -> bool:
        if len(document.turns) != 2 or document.turns[0].role != USER or document.tools or document.turns[1].more:
            return False
        prompt, asking = document.turns[0].text.strip(), self.template.asking.strip()
        return prompt.startswith(self.openers) or bool(asking and prompt.endswith(asking))

    def _joined(self, prompt: str, answer: str) -> Marked:
        if self.template.opening.startswith(self.start):
            prompt = self.start + prompt.removeprefix(self.start)
        text = prompt + answer + ("" if answer.rstrip().endswith(self.enders) else "".join(self.enders[:1]))
        return Marked(text, [range(len(prompt))], [range(len(prompt), len(text))])


def _up_to(document: Document, count: int, trained: list[int]) -> Document:
    turns = [replace(turn, is_trained=index in trained) for index, turn in enumerate(document.turns[:count])]
    return replace(document, turns=turns, media=document.media[: sum(turn.text.count(MEDIUM) for turn in turns)])


class _Chat:
    def __init__(self, document: Document, chats: Chats) -> None:
        self.document, self.turns, self.chats = document, document.turns, chats
        self.messages = [turn.more | said(turn.role, self._content(turn)) for turn in self.turns]
        self.text = self._render(self.messages)
        self._write_last_answer_whole()

    def marked(self) -> Marked:
        marked, text, place, cursor = Marked(self.text), self.text, self.document.place, 0
        marked.unused = list(self._unread())
        for index, turn in enumerate(self.turns):
            if turn.role == ANSWER and not turn.is_trained:
                continue  # a template may leave out its thought
            if turn.is_trained:
                if (span := self.answer(index)) is None or span.start < cursor:
                    problem = "whose earlier turns the chat template rewrites"
                    raise Flaw("record", problem, place, "keep one answer in each, or give another --chat-template")
                marked.answers.append(span)
                self._require(self.messages[index]["content"], span.start)
                cursor = span.stop
                continue
            for piece in filter(None, map(str.strip, turn.text.split(MEDIUM))):
                marked.prompts.append(span := self._find(piece, cursor, turn.role))
                cursor = span.stop
        if text.count(MEDIUM) != len(self.document.media):
            raise Flaw("record", "with images that the chat template leaves out or repeats", place, OTHER_TEMPLATE)
        return marked

    def answer(self, index: int) -> range | None:
        """From where the model would be asked to speak, to its end. None if the rest of the chat changes that."""
        text, turn = self.text, self.turns[index]
        asked = self._render(self.messages[:index], prompt=True)
        answered = text if index == len(self.turns) - 1 else self._render(self.messages[: index + 1])
        start = len(asked if answered.startswith(asked) else commonprefix([asked, answered]))  # noqa: RUF071  no paths
        content = self.messages[index]["content"].strip()
        if text.startswith(answered) and (answered is text or not _drops_a_thought(answered[start:], content)):
            return range(start, len(answered.rstrip() if self.chats.adds_ends else answered))
        # Some templates give only the last answer an empty thought, or the end of the text.
        if turn.more or not (self.chats.enders and text.startswith(asked) and content in answered[start:]):
            return None
        whole = content + "".join(answered.rpartition(content)[2].partition(self.chats.enders[0])[:2])
        found = text.find(whole, start)
        return range(start, found + len(whole)) if found >= 0 and not text[start:found].strip() else None

    def _content(self, turn: Turn) -> str:
        """The template ends each answer, so an end that the data has would be there twice."""
        enders = self.chats.enders if turn.role == ANSWER else ()
        end = next((each for each in enders if turn.text.rstrip().endswith(each)), None)
        return turn.text.rstrip().removesuffix(end) if end else turn.text

    def _write_last_answer_whole(self) -> None:
        """DeepSeek's template drops the thought of every answer, since it is made for prompts alone."""
        *earlier, last = self.messages
        if last["role"] != ANSWER or "</think>" not in (content := last["content"].strip()):
            return
        before, _, end = self._render([*earlier, {**last, "content": REPLY}]).partition(REPLY)
        if _drops_a_thought(self.text[len(commonprefix([before, self.text])) :], content):  # noqa: RUF071  no paths
            asked = self._render(earlier, prompt=True)
            opened = asked.removeprefix(before) if asked.startswith(before) else ""  # such as "<think>\n"
            rest = content.removeprefix(opened.strip()).lstrip() if opened.strip() else content
            self.text = (asked if asked.startswith(before) else before) + rest + end

    def _require(self, content: str, cursor: int) -> None:
        """Raises a Flaw if the text of an answer is not there. A template may lay out a thought in its own way."""
        for piece in filter(None, (each.strip() for each in content.strip().removeprefix("<think>").split("</think>"))):
            cursor = self._find(piece, cursor, ANSWER).stop

    def _find(self, piece: str, cursor: int, role: str) -> range:
        for spelled in (piece, json.dumps(piece, ensure_ascii=False)[1:-1]):  # Llama's quotes what a tool returned
            if (start := self.text.find(spelled, cursor)) >= 0:
                return range(start, start + len(spelled))
        problem = f"with {role} turns whose text the chat template leaves out"
        raise Flaw("record", problem, self.document.place, OTHER_TEMPLATE)

    def _unread(self) -> Iterator[str]:
        """A field is unread if the text is the same without it."""
        place, names = self.document.place, {name for turn in self.turns for name in turn.more}
        usual = self._render(self.messages) if names or self.document.tools else ""
        if self.document.tools and self.chats.template.render(self.messages) == usual:
            raise Flaw("record", "with tools, which the chat template leaves out", place, OTHER_TEMPLATE)
        for name in names:
            without = [{key: value for key, value in each.items() if key != name} for each in self.messages]
            with contextlib.suppress(*ERRORS):
                if self._render(without) != usual:
                    continue
                if name == "tool_calls":
                    raise Flaw("record", "with tool calls, which the chat template leaves out", place, OTHER_TEMPLATE)
                yield f"{name} of a turn"

    def _render(self, messages: list[dict[str, Any]], prompt: bool = False) -> str:
        return self.chats.template.render(messages, self.document.tools, prompt)


def _drops_a_thought(text: str, content: str) -> bool:
    thought, is_closed, _ = content.removeprefix("<think>").rpartition("</think>")
    return bool(is_closed) and (is_closed not in text or thought.strip() not in text)
