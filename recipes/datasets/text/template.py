"""A chat template. Ranks render it with transformers. The check uses Jinja alone, so that it needs no torch."""

import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from itertools import chain
from os.path import commonprefix
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from recipes.datasets.text.forms import ANSWER, MEDIUM, USER
from recipes.models.transformer import Chat

ERRORS = (TemplateError, TypeError, ValueError, LookupError, ArithmeticError)  # that a template can raise
QUESTION, REPLY = "\ufdd1", "\ufdd2"  # texts that no template writes, to see where it puts those of a chat
Message = Mapping[str, Any]


def template_for(chat: Chat) -> str:
    """A template in a family's markup, for a tokenizer that has none. Tools and their calls are written as JSON."""
    before, after = map(json.dumps, chat.header.split("{role}"))
    start, end = json.dumps(chat.start), json.dumps(chat.end_of_turn)
    lines = [
        "{{ START }}",
        "{% if tools %}{{ BEFORE ~ 'system' ~ AFTER ~ tools | tojson ~ END }}{% endif %}",
        "{% for message in messages %}{{ BEFORE ~ message.role ~ AFTER ~ message.content }}",
        "{% for call in message.tool_calls %}{{ call.function | tojson }}{% endfor %}{{ END }}{% endfor %}",
        "{% if add_generation_prompt %}{{ BEFORE ~ 'assistant' ~ AFTER }}{% endif %}",
    ]
    texts = {"START": start, "BEFORE": before, "AFTER": after, "END": end}
    return re.sub("|".join(texts), lambda name: texts[name[0]], "".join(lines))


def ending_answers(source: str, end: str) -> str:
    """The template, with `end` after each answer."""
    mark, content = json.dumps(end), "message['content']"
    ended = f"{content} + ({mark} if {content} is string else [{{'type': 'text', 'text': {mark}}}])"
    return _changing_content(source, f"message['role'] == 'assistant' and {content}", ended)


def taking_parts(source: str, image_mark: str) -> str:
    """A template of plain turns, made to take a processor's typed parts too."""
    joined = f"message['content'] | map(attribute='text', default={json.dumps(image_mark)}) | join"
    return _changing_content(source, "message['content'] and message['content'] is not string", joined)


def _changing_content(source: str, condition: str, content: str) -> str:
    statements = [
        "set changed = namespace(messages=[])",
        "for message in messages",
        f"set changed.messages = changed.messages + [dict(message, content={content}) if {condition} else message]",
        "endfor",
        "set messages = changed.messages",
    ]
    return "".join(f"{{% {each} %}}" for each in statements) + "{{ '' }}" + source


class Template:
    def __init__(self, sources: Mapping[str, str], special_tokens: Mapping[str, Any], typed: bool = False) -> None:
        """`sources` has "default", and perhaps "tool_use". With `typed`, it is given typed parts if it takes them."""
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        environment.globals |= {"raise_exception": _refuse, "strftime_now": datetime.now().strftime, **special_tokens}
        self.sources, self.environment = sorted(sources.items()), environment
        self.templates = {
            name: environment.from_string(_without_generation_tags(each)) for name, each in sources.items()
        }
        self.image_mark = self._image_mark(typed)  # None unless it is given typed parts, as a processor's template is
        self.opening = self.asking = ""  # what stands before the first question, and between it and its answer
        with contextlib.suppress(*ERRORS):
            self.opening, _, self.asking = self.render([said(USER, QUESTION)], prompt=True).partition(QUESTION)

    def looked_for(self) -> set[str]:
        """The texts that it searches for or splits by. A turn that has one may be written in another way."""
        found = []
        for _, source in self.sources:
            tree = self.environment.parse(_without_generation_tags(source))
            found += [each.expr for each in tree.find_all(nodes.Compare) if each.ops[0].op in ("in", "notin")]
            calls = (each for each in tree.find_all(nodes.Call) if isinstance(each.node, nodes.Getattr))
            replacements = (each for each in tree.find_all(nodes.Filter) if each.name == "replace")
            found += [each.args[0] for each in chain(calls, replacements) if each.args]
        texts = (each.value for each in found if isinstance(each, nodes.Const))
        return {text for text in texts if isinstance(text, str) and text.strip()}

    def render(self, messages: Sequence[Message], tools: list[Any] | None = None, prompt: bool = False) -> str:
        """Each content is a text, with MEDIUM for an image. So is the result."""
        if self.image_mark is None:
            return self._rendered(messages, tools, prompt)
        text = self._rendered([{**each, "content": _parts(each["content"])} for each in messages], tools, prompt)
        has_images = self.image_mark and any(MEDIUM in each["content"] for each in messages)
        return text.replace(self.image_mark, MEDIUM) if has_images else text

    def after_an_answer(self) -> str:
        with contextlib.suppress(*ERRORS):
            return self.render([said(USER, QUESTION), said(ANSWER, REPLY)]).partition(REPLY)[2]
        return ""

    def takes_parts(self) -> bool:
        with contextlib.suppress(*ERRORS):
            return QUESTION in (text := self._rendered([said(USER, _parts(QUESTION))])) and "'type'" not in text
        return False

    def _rendered(self, messages: Sequence[Message], tools: list[Any] | None = None, prompt: bool = False) -> str:
        name = "tool_use" if tools and "tool_use" in self.templates else "default"
        return self.apply(name, messages, tools=tools, documents=None, add_generation_prompt=prompt)

    def apply(self, name: str, messages: Sequence[Message], **options: Any) -> str:
        return self.templates[name].render(messages=messages, **options)

    def _image_mark(self, typed: bool) -> str | None:
        with contextlib.suppress(*ERRORS):
            if not (typed and self.takes_parts()) and QUESTION in self._rendered([said(USER, QUESTION)]):
                return None
        with contextlib.suppress(*ERRORS):
            plain, pictured = (self._rendered([said(USER, _parts(text))]) for text in (QUESTION, MEDIUM + QUESTION))
            start, end = (len(commonprefix([plain[::way], pictured[::way]])) for way in (1, -1))  # noqa: RUF071  no paths
            return pictured[start : len(pictured) - end].strip() if QUESTION in plain else None
        return None


def said(role: str, content: Any) -> dict[str, Any]:
    return {"role": role, "content": content}


def _parts(text: str) -> list[dict[str, str]]:
    """The template puts its own line break after an image."""
    pieces = re.split(f"\n?({MEDIUM})\n?", text)
    return [{"type": "image"} if each == MEDIUM else {"type": "text", "text": each} for each in pieces if each]


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _without_generation_tags(source: str) -> str:
    """transformers adds a tag that only marks the answers."""
    return re.sub(
        r"(\{%[-+]?\s*)(end)?generation(?=\s*[-+]?%\})", lambda tag: tag[1] + ("endif" if tag[2] else "if true"), source
    )
