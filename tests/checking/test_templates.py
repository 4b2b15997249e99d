"""Start and end tokens, and the kinds of chat template that models are published with. The templates are our own."""

import json

import pytest
from tokenizers import processors

from recipes.datasets.text.vocabulary import tokenizer_of_bytes, twin_tokens
from tests.helpers import recipe_of
from tests.inputs import chat, planned, refused, say, write_lines, write_pair

ASK = "{% if add_generation_prompt %}<|a|>{% endif %}"
PLAIN = "{% for m in messages %}<|{{ m.role[0] }}|>{{ m.content }}<|e|>{% endfor %}" + ASK
# As DeepSeek-R1's: no answer keeps its thought, and the prompt opens one.
NO_THOUGHTS = PLAIN.replace("m.content", "m.content.split('</think>')[-1]").replace(
    ASK, ASK.replace("|>", "|><think>\n")
)
# As Qwen3's: only the last answer has a thought, even an empty one.
LAST_THOUGHT = PLAIN.replace(
    "{{ m.content }}",
    "{% set parts = m.content.split('</think>') %}{% if loop.last and m.role == 'assistant' %}<think>\n\n"
    "{{ (m.reasoning_content or (parts[0] if parts[1:] else '')).replace('<think>', '') | trim }}</think>{% endif %}"
    "{{ parts[-1] }}",
)
# As gpt-oss's: the last answer has an end of its own. As Phi-3's: the text ends after it.
LAST_END = PLAIN.replace("<|e|>", "{{ '</s>' if loop.last and m.role == 'assistant' else '<|e|>' }}")
TEXT_END = PLAIN.replace("{% endif %}", "{% else %}</s>{% endif %}")
NO_END = (
    "{% for m in messages %}{{ m.role[0] | upper }}: {{ m.content }} {% endfor %}{{ 'A:' * add_generation_prompt }}"
)
# As LLaVA's, which takes only typed parts.
TYPED = NO_END.replace(
    "{{ m.content }}", "{% for p in m.content %}{{ '<image>\\n' if p.type == 'image' else p.text }}{% endfor %}"
)
TWO = {"messages": chat("q", "a")["messages"] + chat("r", "b")["messages"]}
THOUGHTS = {"messages": chat("q", "<think>x</think>a")["messages"] + chat("r", "<think>y</think>b")["messages"]}


def write_tokenizer(folder, template=None, file="chat_template.jinja"):
    """It starts each text with <s>, as Llama's does."""
    folder.mkdir()
    tokenizer = tokenizer_of_bytes(["<s>", "</s>", "<|u|>", "<|a|>", "<|e|>", "<image>"])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", tokenizer.token_to_id("<s>"))])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": "</s>", "tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    if template:
        (folder / file).write_text(json.dumps({"chat_template": template}) if file.endswith("json") else template)
    return folder


def shown(home, record, *flags, template=None, family="llm", **options):
    """Each sample's text, with [[what is trained]]."""
    tokenizer, data = write_tokenizer(home / "words", template, **options), write_lines(home / "a.jsonl", [record])
    texts = []
    for each in planned(f"{family} --show-samples 9 --tokenizer", tokenizer, "--data", data, *flags)["data"]["shown"]:
        text, marked = each["text"], ""
        for piece in each["trained"]:
            before, _, text = text.partition(piece)
            marked += f"{before}[[{piece}]]"
        texts.append(marked + text)
    return texts


@pytest.mark.parametrize(
    ("text", "flags", "expected"),
    [
        ("a", [], "<s>a</s>"),
        ("a", ["--no-pack"], "<s>a</s>"),
        ("a", ["--no-start-token"], "a</s>"),
        ("<s><|u|>q<|e|><|a|>a<|e|>\n", [], "<s><|u|>q<|e|><|a|>a<|e|>\n"),
    ],
)
def test_plain_text_is_started_and_ended_once(tmp_path, text, flags, expected):
    assert shown(tmp_path, {"text": text}, *flags, template=PLAIN) == [f"[[{expected}]]"]


@pytest.mark.parametrize(
    ("template", "record", "expected"),
    [
        (PLAIN, THOUGHTS, ["<|u|>q<|e|><|a|>[[<think>x</think>a<|e|>]]<|u|>r<|e|><|a|>[[<think>y</think>b<|e|>]]"]),
        (
            NO_THOUGHTS,
            THOUGHTS,
            [
                "<|u|>q<|e|><|a|>a<|e|><|u|>r<|e|><|a|><think>\n[[y</think>b<|e|>]]",
                "<|u|>q<|e|><|a|><think>\n[[x</think>a<|e|>]]",
            ],
        ),
        (LAST_THOUGHT, TWO, ["<|u|>q<|e|><|a|>[[a<|e|>]]<|u|>r<|e|><|a|>[[<think>\n\n</think>b<|e|>]]"]),
        (
            LAST_THOUGHT,
            THOUGHTS,
            [
                "<|u|>q<|e|><|a|>a<|e|><|u|>r<|e|><|a|>[[<think>\n\ny</think>b<|e|>]]",
                "<|u|>q<|e|><|a|>[[<think>\n\nx</think>a<|e|>]]",
            ],
        ),
        (
            LAST_THOUGHT,
            {"messages": [say("user", "q"), say("assistant", "a", reasoning_content="x"), *chat("r", "b")["messages"]]},
            [
                "<|u|>q<|e|><|a|>a<|e|><|u|>r<|e|><|a|>[[<think>\n\n</think>b<|e|>]]",
                "<|u|>q<|e|><|a|>[[<think>\n\nx</think>a<|e|>]]",
            ],
        ),
        (LAST_END, TWO, ["<|u|>q<|e|><|a|>a<|e|><|u|>r<|e|><|a|>[[b</s>]]", "<|u|>q<|e|><|a|>[[a</s>]]"]),
        (TEXT_END, TWO, ["<|u|>q<|e|><|a|>[[a<|e|>]]<|u|>r<|e|><|a|>[[b<|e|></s>]]"]),
        (NO_END, TWO, ["U: q A:[[ a</s>]] U: r A:[[ b</s>]] "]),
        (NO_END, {"prompt": "U: q A:", "completion": " a"}, ["U: q A:[[ a</s>]]"]),
        ("<s>" + PLAIN, {"prompt": "<|u|>q<|e|><|a|>", "completion": "a"}, ["<s><|u|>q<|e|><|a|>[[a<|e|>]]"]),
    ],
)
def test_each_answer_is_trained_as_it_would_be_generated_and_has_an_end(tmp_path, template, record, expected):
    assert shown(tmp_path, record, template=template) == expected


@pytest.mark.parametrize("file", ["chat_template.jinja", "chat_template.json"])
def test_a_processors_template_gets_typed_parts_and_the_start_token(tmp_path, file):
    write_pair(tmp_path / "a.png", None)
    found = shown(tmp_path, chat("<image>\nq", "a", image="a.png"), template=TYPED, family="neva", file=file)
    assert found == ["<s>U: <16 image tokens>\nq A:[[ a</s>]] "]


def test_a_template_of_ones_own_is_used_or_refused(tmp_path):
    (own := tmp_path / "own.jinja").write_bytes(NO_END.encode("utf-8-sig") + b"\r\n")
    assert shown(tmp_path, chat("q", "a"), "--chat-template", own, template=PLAIN) == ["U: q A:[[ a</s>]] "]
    line = ["llm --data", tmp_path / "a.jsonl", "--chat-template"]
    assert "cannot read --chat-template" in refused(*line, tmp_path / "none.jinja")
    assert "no effect on the plain text" in refused(
        "llm --chat-template", own, "--data", write_lines(tmp_path / "b.jsonl", [{"text": "a"}])
    )
    own.write_text("{% for")
    assert "the chat template is not valid" in refused(*line, own)


def test_a_mark_of_images_past_the_vocabulary_grows_nothing_and_is_refused_in_a_chat(tmp_path):
    """As in Gemma 3 1B."""
    (folder := tmp_path / "words").mkdir()
    marks = [*twin_tokens(recipe_of("llm").architecture.chat), *(f"<|spare_{number}|>" for number in range(58))]
    tokenizer_of_bytes([*marks, "<image_soft_token>"]).save(str(folder / "tokenizer.json"))
    line, path = ("llm --tokenizer", folder, "--data"), tmp_path / "a.jsonl"
    assert planned(*line, write_lines(path, [chat()]))["plan"]["architecture"]["vocabulary"] == 320
    assert "a special token that the model lacks" in refused(*line, write_lines(path, [chat("<image_soft_token>")]))
