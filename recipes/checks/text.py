"""Rules for the data of language and vision-language models."""

import os
from math import prod

from recipes.checks.registry import findings_of, nearest_multiples, rule_for, warning
from recipes.checks.samples import has_samples
from recipes.datasets.indexed import read_token_file, token_prefix
from recipes.datasets.survey import checked, refuse
from recipes.files.paths import is_hub_id
from recipes.files.text import DataError
from recipes.models.transformer import Language, LanguagePlan
from recipes.spec.data import Conversations, Text
from recipes.spec.faults import Findings
from recipes.spec.plan import Plan

LEAST_TEXT_TOKENS = 64  # room for the chat markup, a short question and an answer
CONVERSATIONS = 'give LLaVA\'s JSON: records with "image" and "conversations"'


def _length_step(plan: LanguagePlan) -> dict[str, int]:
    layout = plan.parallelism
    context = {"2 x --cp": 2 * layout.cp} if layout.cp > 1 else {}
    context |= {"FP8's blocks": 32} if plan.training.precision == "fp8" else {}
    return context | ({"--tp, under sequence parallelism": layout.tp} if layout.sequence_parallel else {})


@rule_for(Text)
def sequence_split(plan: LanguagePlan) -> Findings:
    """The sequence is a multiple of 2 x CP under CP, TP under sequence parallelism and 32 under FP8, multiplied."""
    length, factors = plan.data.seq_length, _length_step(plan)
    if length % (step := prod(factors.values())):
        terms = " x ".join(f"{size} ({name})" for name, size in factors.items())
        yield (
            f"--seq-length {length} is not a multiple of {terms} = {step}",
            f"--seq-length {nearest_multiples(length, step)}",
            "seq_length",
            "tp",
            "cp",
        )


@rule_for(Text)
def sequence_room(plan: LanguagePlan) -> Findings:
    """A sample has room for its image, if the model takes one, and for 64 tokens of text."""
    model, length, step = plan.architecture, plan.data.seq_length, prod(_length_step(plan).values())
    image = model.most_image_tokens(plan.data) if model.vision else 0
    if length < (least := image + LEAST_TEXT_TOKENS):
        yield (
            f"--seq-length {length} is less than {image} (image) + {LEAST_TEXT_TOKENS} (text) = {least} tokens",
            f"--seq-length {-(-least // step) * step}",
            "seq_length",
            "max_image_tokens",
        )


@rule_for(Text, reads_files=True)
def tokenizer(plan: LanguagePlan) -> Findings:
    """The tokenizer has text to tokenize, and is a folder or a Hugging Face id."""
    data = plan.data
    has_text = has_samples(data)
    if data.hf_tokenizer and not (data.tokenizer and (has_text or not data.path)):
        yield (
            "--hf-tokenizer has no effect on token files, or without a --tokenizer",
            "drop --hf-tokenizer",
            "tokenizer",
        )
    elif plan.was_given("tokenizer") and not (has_text or data.hf_tokenizer):
        yield "--tokenizer has no effect without text to tokenize", "drop --tokenizer", "data", "hf_tokenizer"
    elif data.tokenizer and not (os.path.isdir(data.tokenizer) or is_hub_id(data.tokenizer)):
        yield (
            f"--tokenizer {data.tokenizer} is neither a folder nor a Hugging Face id",
            "name the folder that holds tokenizer.json",
        )


@warning
def chat_markup(plan: Plan) -> Findings:
    """A model of another vocabulary than its preset's may lack the tokens of the preset's chat markup."""
    model = plan.architecture
    if (
        isinstance(model, Language)
        and has_samples(plan.data)
        and any("vocabulary=" in each for each in plan.custom.arch)
    ):
        message = (
            f"chats in --data are marked up as for {plan.model}, with {model.chat.end_of_turn.strip()} after a turn"
        )
        yield message, "if the tokenizer lacks that token, give plain text in the model's own markup"


@rule_for(Text, reads_files=True)
def token_files(plan: LanguagePlan) -> Findings:
    """A .bin matches its .idx, its first million tokens are in the vocabulary, and the model takes text alone."""
    if not plan.data.path or not (prefix := token_prefix(plan.data.location)):
        return
    if plan.architecture.vision:
        yield f"{prefix}.bin holds only tokens, and this model has a vision tower", CONVERSATIONS
    try:
        tokens, vocabulary = read_token_file(prefix).first_tokens(), plan.architecture.vocabulary
    except DataError as error:
        yield str(error), "make the .bin and .idx again with Megatron's preprocess_data.py"
        return
    if not 0 <= min(tokens) <= max(tokens) < vocabulary:
        yield (
            f"{prefix}.bin has tokens from {min(tokens)} to {max(tokens)}, and the vocabulary has {vocabulary}",
            "tokenize the text with this model's tokenizer",
        )


@rule_for(Text, reads_files=True)
def records(plan: LanguagePlan) -> Findings:
    """Every record has something to train on and suits the model, and every image that one names can be opened."""
    if has_samples(plan.data):
        yield from findings_of(lambda: refuse(_unsuited(plan)))


def _unsuited(plan: LanguagePlan) -> Findings:
    from recipes.datasets.documents import ANSWER, ILLUSTRATED, PLAIN, Documents

    data, has_vision = plan.data, plan.architecture.vision is not None
    kinds = checked(Documents.of(data), data).kinds
    if kinds[PLAIN] and kinds[ANSWER]:
        yield f"{data.path} holds both plain text and conversations", "keep one kind in a data set"
    elif has_vision and kinds[PLAIN]:
        yield f"{data.path} holds plain text, and this model has a vision tower", CONVERSATIONS
    if not has_vision and kinds[ILLUSTRATED]:
        yield f"{data.path} names images, and this model has no vision tower", "give records without images"


@rule_for(Conversations)
def image_folder(plan: Plan[Language, Conversations]) -> Findings:
    """A folder of images needs data that names them."""
    if plan.data.image_folder and not (plan.data.path and plan.architecture.vision):
        yield "--image-folder has no effect without images in --data", "drop --image-folder", "data"
