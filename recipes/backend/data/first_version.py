"""Text as --data-version 1 tokenizes it. A resumed run must get the same batches, so none of this may change."""

from collections.abc import Sequence

from PIL import Image

from recipes.backend.data.module import Sample
from recipes.backend.data.text import BLANK, ImagePreprocessor, Picture, sample_of
from recipes.backend.data.tokenizers import LoadedVocabulary
from recipes.datasets.images import open_rgb
from recipes.datasets.text.first_version import IMAGE_MARK
from recipes.datasets.text.forms import ANSWER, Document
from recipes.files.text import DataError


def words(vocabulary: LoadedVocabulary, text: str) -> list[int]:
    """Tokenize text so that it stays text, even where it spells a special token."""
    return vocabulary.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)


class Dialogues:
    """One conversation in each sample, padded or cut to length. Only the answers are trained on."""

    def __init__(
        self,
        documents: Sequence[Document],
        vocabulary: LoadedVocabulary,
        length: int,
        preprocess: ImagePreprocessor | None,
    ) -> None:
        self.documents, self.vocabulary, self.length, self.preprocess = documents, vocabulary, length, preprocess

    def __len__(self) -> int:
        return len(self.documents)

    def __getitem__(self, index: int) -> Sample:
        document, picture = self.documents[index], Picture()
        file = document.media[0].source if document.media else None
        if self.preprocess:
            # A text-only record gets a blank image after its last word, where no answer can see it. All ranks then
            # run the vision tower, as FSDP's collectives require.
            picture = self.preprocess(open_rgb(file) if file else Image.new("RGB", BLANK))
        closing = [] if file else [*picture.tokens, 0]
        room = self.length + 1 - len(closing)
        pieces = _shortened(self._pieces(document, picture.tokens if file else []), room)
        tokens = [token for _, piece in pieces for token in piece][:room]
        trained = [kind == ANSWER for kind, piece in pieces for _ in piece][:room]
        if file and not _holds(tokens[:-1] if len(tokens) == room else tokens, picture.tokens):
            raise DataError(f"--seq-length {self.length} ends before the tokens of {file} do")
        tokens += closing + [0] * (room - len(tokens))
        return sample_of(tokens, trained + [False] * (len(tokens) - len(trained))) | picture.fields

    def _pieces(self, document: Document, image: list[int]) -> list[tuple[str, list[int]]]:
        """Runs of tokens, each of the kind "markup", "prompt" or ANSWER. The image opens the first turn."""
        markup, chat = self.vocabulary.markup, self.vocabulary.chat
        pieces = [("markup", markup(chat.start))]
        for role, text in ((turn.role, turn.text) for turn in document.turns):
            pieces.append(("markup", markup(chat.header.format(role=role))))
            if role == ANSWER:
                pieces.append((ANSWER, words(self.vocabulary, text) + markup(chat.end_of_turn)))
                continue
            if role == "user" and image:
                pieces.append(("markup", image))
                image = []
            prompt = text.replace(IMAGE_MARK, "").strip() if document.media else text
            pieces += [("prompt", words(self.vocabulary, prompt)), ("markup", markup(chat.end_of_turn))]
        return pieces


def _holds(tokens: list[int], image: list[int]) -> bool:
    """Whether all of an image's placeholders are among the tokens. Its middle token is always a placeholder."""
    return not image or tokens.count(image[len(image) // 2]) >= image.count(image[len(image) // 2])


def _shortened(pieces: list[tuple[str, list[int]]], room: int) -> list[tuple[str, list[int]]]:
    """Drop the start of a long prompt, so that the first answer, or a quarter of the sample, is left to train on."""
    first = next(index for index, (kind, _) in enumerate(pieces) if kind == ANSWER)
    excess = sum(len(piece) for _, piece in pieces[:first]) + min(len(pieces[first][1]), room // 4) - room
    kept = []
    for kind, piece in pieces[:first]:
        dropped = min(max(excess, 0), len(piece)) if kind == "prompt" else 0
        excess -= dropped
        kept.append((kind, piece[dropped:]))
    return kept + pieces[first:]
