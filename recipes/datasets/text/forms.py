"""The forms in which people write down a text or a conversation: OpenAI's, ShareGPT's, LLaVA's and Alpaca's."""

import base64
import json
import re
from dataclasses import dataclass, field
from typing import Any

from recipes.datasets.fields import Fields, is_text
from recipes.datasets.files import Flaw, lower_keys, whole_text
from recipes.datasets.records import Blob, media_of
from recipes.spec.faults import plural, shown

PLAIN, SYSTEM, USER, ANSWER, TOOL = "text", "system", "user", "assistant", "tool"
ROLES = {
    **dict.fromkeys(("system", "developer"), SYSTEM),
    **dict.fromkeys(("user", "human"), USER),
    **dict.fromkeys(("assistant", "gpt", "model", "function_call"), ANSWER),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "ipython"), TOOL),
}
LIST_KEYS: tuple[str, ...] = ("conversations", "messages", "conversation")
PROMPT_KEYS = ("instruction", "input", "prompt", "context", "question", "query")  # in the order that they are joined in
ALPACA_KEYS = ("instruction", "input")
QUESTION_KEYS: tuple[str, ...] = ("question", "query", "prompt")
ANSWER_KEYS = ("output", "completion", "answer", "response")
WEIGHT_KEYS = ("weight", "loss_weight", "loss", "loss_mask", "train", "training")
OTHER_MEDIA = ("audio", "audios")
IMAGE, VIDEO = "image", "video"
PART_KINDS = {"text": PLAIN, "image": IMAGE, "image_url": IMAGE, "video": VIDEO, "video_url": VIDEO}
MEDIUM = "\ufdd0"  # where an image or a clip stands in a turn; Unicode keeps this code for such uses
FORMS = 'give each record "text"; "input" and "output"; or "conversations" or "messages" that include an answer'


@dataclass
class Turn:
    role: str
    text: str
    is_trained: bool = False
    more: dict[str, Any] = field(default_factory=dict)  # its tool calls, and whatever else a template may read


@dataclass
class Medium:
    kind: str  # IMAGE or VIDEO
    source: Any = None  # a name, a Blob or a path; until then, its number in the record's list, or None for the next


@dataclass
class Document:
    place: str
    turns: list[Turn] = field(default_factory=list)
    tools: list[Any] | None = None
    media: list[Medium] = field(default_factory=list)  # one for each MEDIUM, in order
    unused: list[str] = field(default_factory=list)  # the names of the fields that were not read
    rejected: "Document | None" = None  # the same chat with a worse last answer

    @property
    def is_plain(self) -> bool:
        return self.turns[0].role == PLAIN


def document_of(fields: Fields, takes_clips: bool) -> Document:
    """Raises a Flaw for a record that has nothing to train on, or whose targets would be misread."""
    return _Reading(fields, takes_clips).read()


class _Reading:
    def __init__(self, fields: Fields, takes_clips: bool) -> None:
        self.fields, self.document = fields, Document(fields.place)
        self.listed = {kind: media_of(fields.take(kind, f"{kind}s"), fields.place) for kind in (IMAGE, VIDEO)}
        # Without clips, <video> is more likely HTML.
        self.marks = re.compile(f"<({IMAGE}|{VIDEO})>" if takes_clips or self.listed[VIDEO] else f"<({IMAGE})>")

    def read(self) -> Document:
        document, fields = self.document, self.fields
        if found := next((name for name in OTHER_MEDIA if name in fields.left), None):
            raise self._flaw(f'with "{found}", which this training cannot follow', "remove that field, or the records")
        if self._add_listed() or self._add_pair():
            self._finish_conversation()
        elif text := fields.text("text"):
            document.turns.append(Turn(PLAIN, text, is_trained=True))
        else:
            raise self._flaw("cannot be trained on", FORMS)
        self._place_media()
        document.unused += fields.left
        return document

    def _add_listed(self) -> bool:
        """Add the turns of `messages`, or of a prompt and a completion that are lists of them."""
        fields = self.fields
        if name := next((name for name in LIST_KEYS if name in fields.left), None):
            lists = {name: True}
        elif all(isinstance(fields.left.get(name), list) for name in ("prompt", "completion")):
            lists = {"prompt": False, "completion": True}
        else:
            return False
        for name, is_trained in lists.items():
            turns = self._json(fields.take(name), name)
            if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
                raise self._flaw(f'whose "{name}" is not a list of turns', FORMS)
            for turn in turns:
                self._add_turn(Fields(lower_keys(turn), fields.place), is_trained)
        return True

    def _add_pair(self) -> bool:
        """Add Alpaca's earlier exchanges, its question and its answer."""
        fields = self.fields
        if not all(fields.left.keys() & keys for keys in (PROMPT_KEYS, ANSWER_KEYS)):
            return False
        history = self._json(fields.take("history") or [], "history")
        if not isinstance(history, list) or not all(isinstance(each, list) and len(each) == 2 for each in history):
            raise self._flaw('whose "history" is not a list of pairs', "give each as [question, answer]")
        reply = fields.text(*ANSWER_KEYS)
        for question, answer in (*history, (self._question(reply), reply)):
            if not (isinstance(question, str) and isinstance(answer, str)):
                raise self._flaw("whose question or answer is not text", FORMS)
            self._add_turn(Fields({"role": USER, "content": question}, fields.place))
            self._add_turn(Fields({"role": ANSWER, "content": answer}, fields.place))
        return True

    def _question(self, answer: str | None) -> str | None:
        """Alpaca's instruction and input, or else one other column; each with its context."""
        fields = self.fields
        found = [name for name in PROMPT_KEYS if is_text(fields.left.get(name))]
        main = [name for name in found if name in ALPACA_KEYS] or [name for name in QUESTION_KEYS if name in found][:1]
        texts = {name: fields.text(name) or "" for name in found}
        for name, text in texts.items():
            if name not in (*main, "context"):
                # A column that was made from the others is left over. Any other might be a part of the question.
                if not (texts[main[0]].strip() in text or (answer and text.rstrip().endswith(answer.strip()))):
                    fix = 'join them in one column; or call them "instruction" and "input", which are joined'
                    raise self._flaw(f'with both "{main[0]}" and "{name}" for its question', fix)
                fields.left[name] = text
        return "\n\n".join(text for name, text in texts.items() if name not in fields.left) or None

    def _add_turn(self, turn: Fields, may_be_trained: bool = True) -> None:
        speaker = (turn.text("from", "role") or "").strip().lower()
        if not (role := ROLES.get(speaker)):
            raise self._flaw(f"with a turn from {shown(speaker, 20)}", "call each system, user, assistant or tool")
        content, calls = turn.take("value", "content"), turn.take("tool_calls", "function_call")
        if speaker == "function_call":
            content, calls = None, content
        more = {"tool_calls": list(map(self._call, _listed(self._json(calls, "tool call"))))} if calls else {}
        text = "".join(self._part(part, role) for part in _listed(content))
        if role in (USER, ANSWER) and not (text or calls):
            raise self._flaw(
                f"with an empty {'question' if role == USER else 'answer'}", "fill it in, or remove the turn"
            )
        weight = self._weight(turn.take(*WEIGHT_KEYS), default=role == ANSWER)
        if weight and role != ANSWER:
            raise self._flaw("with a weight on a turn that is no answer", "remove that weight")
        self.document.turns.append(Turn(role, text, weight and may_be_trained, turn.left | more))

    def _part(self, part: Any, role: str) -> str:
        """The text of one part of a turn's content, with MEDIUM for each image or clip."""
        if isinstance(part, dict):
            return self._typed_part(Fields(lower_keys(part), self.fields.place), part, role)
        if isinstance(part, list) or MEDIUM in (text := str(part)):
            raise self._flaw("with content that is neither text nor typed parts", FORMS)
        if role != USER:
            return text
        self.document.media += map(Medium, self.marks.findall(text))
        return self.marks.sub(MEDIUM, text)

    def _typed_part(self, fields: Fields, part: dict[str, Any], role: str) -> str:
        typed = fields.text("type") or next(iter(fields.left), "")
        kind = PART_KINDS.get(typed.lower().removeprefix("input_").removeprefix("output_"))
        if kind is None or (kind != PLAIN and role == ANSWER):
            raise self._flaw(f"with a part of type {shown(typed, 20)} in a turn of the {role}", "remove those parts")
        if kind == PLAIN:
            text = self._part(fields.text("text", "value") or part.get("text") or "", role)  # white space counts here
        else:
            text, source = MEDIUM, fields.take(kind, f"{kind}_url", "url", "path", "index", "value")
            if isinstance(source, dict) and "url" in source:
                self.document.unused += [f"{name} of a part" for name in Fields(source, "").left if name != "url"]
                source = source["url"]
            self.document.media.append(Medium(kind, source))
        self.document.unused += [f"{name} of a part" for name in fields.left]
        return text

    def _call(self, call: Any) -> dict[str, Any]:
        """A tool call as templates take it. They would quote OpenAI's arguments, which are JSON in a text, again."""
        function = (call.get("function") or call) if isinstance(call, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise self._flaw("with a tool call that has no name", 'write it as {"name": ..., "arguments": ...}')
        function = function | {"arguments": self._json(function.get("arguments") or {}, "tool call")}
        return (call if call.get("function") else {"type": "function"}) | {"function": function}

    def _finish_conversation(self) -> None:
        document, fields = self.document, self.fields
        if not any(turn.is_trained for turn in document.turns) or document.turns[0].role == ANSWER:
            raise self._flaw("cannot be trained on", FORMS)
        if document.turns[0].role != SYSTEM and (system := fields.text("system", "system_prompt")):
            document.turns.insert(0, Turn(SYSTEM, self._part(system, SYSTEM)))
        if tools := _listed(self._json(fields.take("tools", "functions"), "tools")):
            is_bare = [isinstance(tool, dict) and "name" in tool and "type" not in tool for tool in tools]
            document.tools = [
                {"type": "function", "function": t} if bare else t for t, bare in zip(tools, is_bare, strict=True)
            ]
        if not self._weight(fields.take("weight"), default=True):
            raise self._flaw("with a weight of 0", "remove each")
        for name in ("label", "kto_tag"):  # of KTO, where false marks an answer to avoid
            if fields.left.get(name) in (False, -1):
                raise self._flaw(
                    f'whose "{name}" is false, 0 or -1', "remove them, or the field if they are good answers"
                )
        everything = [document.tools, *((turn.text, turn.more) for turn in document.turns)]
        whole_text(json.dumps(everything, ensure_ascii=False, default=repr), fields.place)

    def _place_media(self) -> None:
        """Give each mark its image or clip. Those of a record with no marks open its first question."""
        document = self.document
        if not document.media and (unmarked := [Medium(kind) for kind, each in self.listed.items() for _ in each]):
            if not (turn := next((turn for turn in document.turns if turn.role in (USER, PLAIN)), None)):
                raise self._flaw("with an image and no question", "add a turn of the user")
            document.media, turn.text = unmarked, MEDIUM * len(unmarked) + turn.text
        for kind, listed in self.listed.items():
            marks = [each for each in document.media if each.kind == kind and isinstance(each.source, int | None)]
            numbers = [number if each.source is None else each.source for number, each in enumerate(marks)]
            if marks and not listed:
                raise self._flaw(f"with <{kind}> and no {kind}", f'add "{kind}", or remove the mark')
            if set(numbers) != set(range(len(listed))):
                problem = f"with {plural(len(listed), kind)} for {plural(len(marks), f'<{kind}> mark')}"
                raise self._flaw(problem, f"give each {kind} one mark")
            for each, number in zip(marks, numbers, strict=True):
                each.source = listed[number]
        for each in document.media:
            each.source = self._file(each.source)

    def _file(self, source: Any) -> str | Blob:
        found = media_of(source, self.fields.place)
        if len(found) != 1 or not isinstance(source := found[0], str | Blob):
            raise self._flaw("with an image or a video that is no file", 'name each, as in "image": "name.jpg"')
        if isinstance(source, Blob):
            return source
        if re.match("https?://", source):
            raise self._flaw("with an image or a video on the web", "download them, and name the files")
        if not source.startswith("data:"):
            return source.removeprefix("file://")
        try:
            return Blob(base64.b64decode(source.partition(",")[2]), self.fields.place)
        except ValueError:
            raise self._flaw("with a data: address that is not base64", "replace or remove each") from None

    def _weight(self, weight: Any, default: bool) -> bool:
        """Whether to train on a turn or a record."""
        if weight not in (None, 0, 1):
            raise self._flaw("with a weight other than 0 or 1", "remove the weights, or repeat the records")
        return default if weight is None else bool(weight)

    def _json(self, value: Any, name: str) -> Any:
        """The value, which tables and ShareGPT keep as JSON in a text."""
        try:
            return json.loads(value) if isinstance(value, str | bytes) else value
        except (ValueError, RecursionError):
            raise self._flaw(f'whose "{name}" is text that is not JSON', "correct or remove each") from None

    def _flaw(self, problem: str, fix: str) -> Flaw:
        return Flaw("record", problem, self.fields.place, fix)


def _listed(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]
