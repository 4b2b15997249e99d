"""Records with a chosen and a rejected answer, in the forms of TRL, LLaMA-Factory and ms-swift."""

from typing import Any

from recipes.datasets.fields import Fields
from recipes.datasets.files import Flaw, lower_keys
from recipes.datasets.text.forms import ANSWER, ANSWER_KEYS, LIST_KEYS, PROMPT_KEYS, Document, document_of

PAIR = "pair"  # the kind of such a record
CHOSEN, REJECTED = ("chosen", "chosen_response"), ("rejected", "rejected_response")
FORM = 'give each record "prompt", "chosen" and "rejected"'


def is_pair(fields: Fields) -> bool:
    return any(name in fields.left for name in (*CHOSEN, *REJECTED))


def pair_of(fields: Fields, takes_clips: bool) -> Document:
    """The chat with the chosen answer, whose `rejected` is the same chat with the other. Only that answer counts."""
    answers = fields.take(*CHOSEN), fields.take(*REJECTED)
    if answers[1] is None:
        raise Flaw("record", "with no rejected answer", fields.place, FORM)
    if answers[0] is None:  # the record's own last answer is the chosen one
        sides = [document_of(Fields(fields.left, fields.place), takes_clips) for _ in answers]
        sides[1].turns[-1].text = _as_turns(answers[1], fields.place)[-1].get("content") or ""
    else:
        sides = [_chat(fields, _as_turns(answer, fields.place), takes_clips) for answer in answers]
    chosen, rejected = sides
    for turn in (*chosen.turns[:-1], *rejected.turns[:-1]):
        turn.is_trained = False
    if chosen.turns[:-1] != rejected.turns[:-1] or any(each.turns[-1].role != ANSWER for each in sides):
        raise Flaw("record", "whose two chats differ in more than their last answer", fields.place, FORM)
    if chosen.turns[-1] == rejected.turns[-1]:
        raise Flaw("record", "whose chosen and rejected answers are the same", fields.place, "remove each")
    chosen.rejected = rejected
    return chosen


def _as_turns(answer: Any, place: str) -> list[dict[str, Any]]:
    turns = (
        answer
        if isinstance(answer, list)
        else [answer if isinstance(answer, dict) else {"role": ANSWER, "content": answer}]
    )
    if not turns or not all(isinstance(turn, dict) for turn in turns):
        raise Flaw("record", "whose chosen or rejected answer is neither text nor turns", place, FORM)
    return list(map(lower_keys, turns))


def _chat(fields: Fields, turns: list[dict[str, Any]], takes_clips: bool) -> Document:
    """One side, rewritten as an ordinary record. Columns that it makes needless are named as unused."""
    rest, record = fields.left, dict[str, Any]()
    listed = next((name for name in ("prompt", *LIST_KEYS) if isinstance(rest.get(name), list)), None)
    if len(turns) > 1:  # the whole chat
        needless, record = {*LIST_KEYS, *PROMPT_KEYS, *ANSWER_KEYS}, {"messages": turns}
    elif listed:
        needless, record = {*LIST_KEYS, *ANSWER_KEYS} - {listed}, {listed: None, "messages": [*rest[listed], *turns]}
    elif rest.keys() & PROMPT_KEYS:
        needless, record = {*ANSWER_KEYS}, {"output": turns[0].get("content", turns[0].get("value"))}
    else:
        raise Flaw("record", "with two answers and no question", fields.place, FORM)
    kept = {name: value for name, value in rest.items() if name not in needless}
    document = document_of(Fields(kept | record, fields.place), takes_clips)
    document.unused += sorted(rest.keys() & needless)
    return document
