"""Rules for the data of language and vision-language models."""

import os
from math import prod

from recipes.checks.samples import findings_in_data
from recipes.datasets.indexed import has_samples
from recipes.files.paths import is_hub_id
from recipes.models.transformer import LEAST_TEXT_TOKENS, Language, LanguagePlan, length_factors
from recipes.spec.data import FIXED_LENGTH, Conversations, Text
from recipes.spec.faults import Findings
from recipes.spec.fixes import drop, one_of, use
from recipes.spec.options import as_typed
from recipes.spec.plan import Plan
from recipes.spec.rules import multiples_beside, round_up, rule_for


@rule_for(Text)
def sequence_split(plan: LanguagePlan) -> Findings:
    """The sequence is a multiple of the product of 2 x CP, TP under sequence parallelism, and FP8's block."""
    length, factors = plan.data.seq_length, length_factors(plan)
    if length % (step := prod(factors.values())):
        terms = " x ".join(f"{size} ({name})" for name, size in factors.items())
        yield (
            f"--seq-length {length} is not a multiple of {terms} = {step}",
            one_of("seq_length", multiples_beside(length, step)),
            "seq_length",
            "tp",
            "cp",
        )


@rule_for(Text)
def sequence_room(plan: LanguagePlan) -> Findings:
    """A sample has room for its image, if the model takes one, and for 64 tokens of text."""
    model, length, step = plan.architecture, plan.data.seq_length, prod(length_factors(plan).values())
    image = model.most_image_tokens(plan.data) if model.vision else 0
    if length < (least := image + LEAST_TEXT_TOKENS):
        yield (
            f"--seq-length {length} is less than {image} (image) + {LEAST_TEXT_TOKENS} (text) = {least} tokens",
            use(seq_length=round_up(least, step)),
            "seq_length",
            "max_image_tokens",
            "max_tiles",
        )


@rule_for(Text, reads_files=True)
def tokenizer(plan: LanguagePlan) -> Findings:
    """The tokenizer has text to tokenize, and is a folder or a Hugging Face id."""
    data = plan.data
    has_text = has_samples(data)
    if data.hf_tokenizer and not (data.tokenizer and (has_text or not data.path)):
        yield (
            "--hf-tokenizer has no effect on token files, or without a --tokenizer",
            drop("hf_tokenizer"),
            "tokenizer",
        )
    elif plan.was_given("tokenizer") and not (has_text or data.hf_tokenizer):
        yield "--tokenizer has no effect without text to tokenize", drop("tokenizer"), "data", "hf_tokenizer"
    elif data.tokenizer and not (os.path.isdir(data.tokenizer) or is_hub_id(data.tokenizer)):
        yield (
            f"--tokenizer {data.tokenizer} is neither a folder nor a Hugging Face id",
            "name the folder that holds tokenizer.json",
        )


@rule_for(Text)
def packing(plan: LanguagePlan) -> Findings:
    """CUDA graphs take neither packed samples nor varying lengths, and TP overlap does not take the latter."""
    data, settings = plan.data, plan.settings
    if data.pack is None or not has_samples(data):
        return
    typed = as_typed("pack", data.pack)
    for name in filter(settings.get, ["pad_to_length", "cuda_graphs"] if data.pack else FIXED_LENGTH):
        yield f"{as_typed(name, True)} needs batches of one form, and {typed} varies it", drop("pack", data.pack)


@rule_for(Text)
def dpo(plan: LanguagePlan) -> Findings:
    """DPO needs pairs of answers about text alone. Each answer is one sequence, on one pipeline stage and CP rank."""
    data, settings = plan.data, plan.settings
    if data.objective != "dpo":
        if plan.was_given("dpo_beta"):
            yield "--dpo-beta has no effect without DPO", drop("dpo_beta"), "objective"
    elif not has_samples(data):
        yield "--objective dpo needs chosen and rejected answers in --data", drop("objective"), "data"
    elif plan.architecture.vision:
        yield f"DPO takes text alone, and {plan.model} has a vision tower", "train a model of `megarecipes llm`"
    else:
        for name in ("pp", "cp"):
            if settings[name] > 1:
                yield f"DPO cannot run with {as_typed(name, settings[name])}", use(**{name: 1})
        for name in filter(settings.get, ("pack", "cuda_graphs", "tp_comm_overlap")):
            yield f"DPO cannot run with {as_typed(name, True)}", drop(name)


@rule_for(Text)
def markup(plan: LanguagePlan) -> Findings:
    """Chats are marked up in one way."""
    if plan.data.chat_template and plan.data.family_markup:
        yield "--chat-template and --family-markup both say how chats are marked up", drop("family_markup")


@rule_for(Text, reads_samples=True)
def token_files(plan: LanguagePlan) -> Findings:
    """A .bin matches its .idx, its first million tokens are in the vocabulary, and the model takes text alone."""
    if plan.data.path and not has_samples(plan.data):
        yield from findings_in_data(plan)


@rule_for(Text, reads_samples=True)
def records(plan: LanguagePlan) -> Findings:
    """Every record has something to train on, suits the model and its chat template, and has images that open."""
    if has_samples(plan.data):
        yield from findings_in_data(plan)


@rule_for(Conversations)
def image_folder(plan: Plan[Language, Conversations]) -> Findings:
    """A folder of images needs data that names them."""
    if plan.data.image_folder and not (plan.data.path and plan.architecture.vision):
        yield "--image-folder has no effect without images in --data", drop("image_folder"), "data"
