"""A prompt's tokens, marked up as the run's data was."""

from recipes.datasets.indexed import token_prefix
from recipes.datasets.text.documents import holds_plain_text
from recipes.datasets.text.forms import MEDIUM, USER
from recipes.datasets.text.vocabulary import Vocabulary
from recipes.models.transformer import LanguagePlan


def trains_on_chats(plan: LanguagePlan) -> bool:
    data = plan.data
    is_dialogue = data.path and not token_prefix(data.location) and holds_plain_text(data) is False
    return bool(plan.architecture.vision or is_dialogue)


def prompted(plan: LanguagePlan, words: Vocabulary, prompt: str, image: list[int]) -> tuple[list[int], list[int]]:
    """The tokens of a question about `image`, or of the start of a text; and the tokens that end what follows."""
    if not trains_on_chats(plan):
        return words.started(words.markup(prompt)), words.end
    asked = words.template.render([{"role": USER, "content": MEDIUM * bool(image) + prompt}], prompt=True)
    before, _, after = asked.partition(MEDIUM)
    tokens = words.markup(before) + image + words.markup(after)
    return words.started(tokens) if plan.architecture.vision else tokens, words.end + words.end_of_answer
