"""Records as --data-version 1 reads them. A resumed run must find the same samples, so none of this may change."""

from recipes.datasets.fields import Fields
from recipes.datasets.files import Flaw, lower_keys
from recipes.datasets.records import Blob, media_of
from recipes.datasets.text.forms import ANSWER, FORMS, IMAGE, PLAIN, SYSTEM, USER, Document, Medium, Turn

IMAGE_MARK = "<image>"
ROLES = {"human": USER, "user": USER, "gpt": ANSWER, "assistant": ANSWER, "system": SYSTEM}


def document_of(fields: Fields) -> Document:
    """A document whose turns keep their marks, with one image at most."""
    if not (turns := _turns(fields)):
        raise Flaw("record", "cannot be trained on", fields.place, FORMS)
    named = media_of(fields.take("image", "images"), fields.place)
    marks = sum(turn.text.count(IMAGE_MARK) for turn in turns if turn.role == USER)
    if not named and marks:
        raise Flaw("record", f"with {IMAGE_MARK} and no image", fields.place, 'add "image", or remove the mark')
    if len(named) > 1 or marks > 1 or not all(isinstance(each, str | Blob) for each in named):
        raise Flaw("record", "with more or other than one image file", fields.place, 'keep one, as "image": "name.jpg"')
    unused = [*fields.left, *(f"{name} of a turn" for turn in turns for name in turn.more)]
    return Document(fields.place, turns, media=[Medium(IMAGE, each) for each in named], unused=unused)


def _turns(fields: Fields) -> list[Turn]:
    listed = fields.take("conversations", "messages")
    if isinstance(listed, list) and all(isinstance(turn, dict) for turn in listed):
        turns = []
        for turn in (Fields(lower_keys(each), fields.place) for each in listed):
            role, text = ROLES.get((turn.text("from", "role") or "").strip().lower()), turn.text("value", "content")
            if not role or not text:
                return []
            turns.append(Turn(role, text, role == ANSWER, turn.left))
        return turns if turns[0].role != ANSWER and any(turn.is_trained for turn in turns) else []
    prompt = "\n\n".join(filter(None, map(fields.text, ("instruction", "input", "prompt", "question"))))
    if prompt and (answer := fields.text("output", "completion", "answer", "response")):
        return [Turn(USER, prompt), Turn(ANSWER, answer, is_trained=True)]
    return [Turn(PLAIN, text, is_trained=True)] if (text := fields.text("text")) else []
