"""A tokenizer's chat template, rendered as transformers renders it. Importing that would bring in torch."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from itertools import chain
from os.path import commonprefix
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from recipes.datasets.files import Flaw
from recipes.datasets.text.forms import ANSWER, MEDIUM, Document
from recipes.models.transformer import Chat

OTHER_TEMPLATE = "give a --tokenizer whose template has them, or remove them"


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


@dataclass
class Marked:
    """A conversation as one text, with the characters of its prompts and of what is trained on."""

    text: str
    prompts: list[range] = field(default_factory=list)
    answers: list[range] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)  # the fields of turns that the template does not read


class Template:
    def __init__(self, sources: Mapping[str, str], special_tokens: Mapping[str, Any]) -> None:
        """`sources` has "default", and perhaps "tool_use"."""
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        environment.globals |= {"raise_exception": _refuse, "strftime_now": datetime.now().strftime, **special_tokens}
        self.sources, self.environment = sorted(sources.items()), environment
        self.templates = {
            name: environment.from_string(_without_generation_tags(each)) for name, each in sources.items()
        }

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

    def render(
        self, messages: Sequence[Mapping[str, Any]], tools: list[Any] | None = None, prompt: bool = False
    ) -> str:
        template = self.templates["tool_use" if tools and "tool_use" in self.templates else "default"]
        return template.render(messages=messages, tools=tools, documents=None, add_generation_prompt=prompt)

    def mark_up(self, document: Document) -> Marked:
        """Raises a Flaw for a conversation that the template refuses, or of which it leaves something out."""
        messages = [{**turn.more, "role": turn.role, "content": turn.text} for turn in document.turns]
        try:
            marked = Marked(self.render(messages, document.tools))
            self._find_unread(marked, messages, document)
            self._find_turns(marked, messages, document)
        except (TemplateError, TypeError, ValueError, LookupError, ArithmeticError) as error:
            problem = f"refused by the tokenizer's chat template ({' '.join(str(error).split())[:120]})"
            raise Flaw("record", problem, document.place, "correct or remove each") from None
        return marked

    def _find_unread(self, marked: Marked, messages: list[dict[str, Any]], document: Document) -> None:
        """A field is unread if the text is the same without it."""
        if document.tools and self.render(messages) == marked.text:
            raise Flaw("record", "with tools, which the chat template leaves out", document.place, OTHER_TEMPLATE)
        for name in {name for turn in document.turns for name in turn.more}:
            without = [{key: value for key, value in each.items() if key != name} for each in messages]
            try:
                is_read = self.render(without, document.tools) != marked.text
            except (TemplateError, TypeError):
                is_read = True
            if not is_read and name == "tool_calls":
                raise Flaw(
                    "record", "with tool calls, which the chat template leaves out", document.place, OTHER_TEMPLATE
                )
            marked.unused += [] if is_read else [f"{name} of a turn"]

    def _find_turns(self, marked: Marked, messages: list[dict[str, Any]], document: Document) -> None:
        """An answer runs from where the model would be asked to speak, to where a conversation that ends in it ends."""
        text, place, cursor = marked.text, document.place, 0
        for index, turn in enumerate(document.turns):
            if turn.is_trained:
                asked = self.render(messages[:index], document.tools, prompt=True)
                answered = text if index == len(messages) - 1 else self.render(messages[: index + 1], document.tools)
                start = len(asked if text.startswith(asked) else commonprefix([asked, text]))  # noqa: RUF071  no paths
                if start < cursor or not text.startswith(answered):
                    problem = "whose earlier turns the chat template rewrites"
                    raise Flaw("record", problem, place, "keep one answer in each, or give the text marked up")
                marked.answers.append(range(cursor := start, len(answered)))
            said = turn.text.strip()
            # Llama's template quotes what a tool returned.
            spelled = next(
                (each for each in (said, json.dumps(said, ensure_ascii=False)[1:-1]) if text.find(each, cursor) >= 0),
                None,
            )
            if spelled is None:
                raise Flaw(
                    "record", f"with {turn.role} turns whose text the chat template leaves out", place, OTHER_TEMPLATE
                )
            start = text.find(spelled, cursor)
            cursor = start + len(spelled)
            marked.prompts += [] if turn.role == ANSWER else [range(start, cursor)]
        if text.count(MEDIUM) != len(document.media):
            raise Flaw("record", "with images that the chat template leaves out or repeats", place, OTHER_TEMPLATE)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _without_generation_tags(source: str) -> str:
    """transformers adds a tag that only marks the answers."""
    return re.sub(
        r"(\{%[-+]?\s*)(end)?generation(?=\s*[-+]?%\})", lambda tag: tag[1] + ("endif" if tag[2] else "if true"), source
    )
