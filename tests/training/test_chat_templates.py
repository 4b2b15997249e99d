"""Our tokens are those of transformers' `apply_chat_template`."""

import pytest

from tests.helpers import recipe_of
from tests.inputs import chat, planned, refused, say, write_lines
from tests.ranks import on_ranks

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Of Llama's kind: it trims, always has a system turn, and quotes what a tool returned.
HEADERS = """{{- bos_token }}
{%- set has_system = messages[0].role == 'system' %}
{{- '<|start_header_id|>system<|end_header_id|>\n\nYear: ' + strftime_now('%Y') + '\n' }}
{%- if tools is not none %}{% for tool in tools %}{{ tool | tojson(indent=2) }}{% endfor %}{% endif %}
{{- (messages[0].content | trim if has_system else '') + '<|eot_id|>' }}
{%- for message in messages[1 if has_system else 0:] %}
    {%- if message.role == 'system' %}{{ raise_exception('one system turn, please') }}{% endif %}
    {{- '<|start_header_id|>' + ('ipython' if message.role == 'tool' else message.role) + '<|end_header_id|>\n\n' }}
    {%- if 'tool_calls' in message %}{{ message.tool_calls[0].function | tojson }}
    {%- elif message.role == 'tool' %}{{ message.content | tojson }}
    {%- else %}{{ message.content | trim }}{% endif %}
    {{- '<|eot_id|>' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|start_header_id|>assistant<|end_header_id|>\n\n' }}{% endif %}"""
# Of Qwen's kind: it has a default system turn, gives a tool's result as the user's, and marks the answers.
CHATML = """{% if messages[0].role != 'system' %}
<|im_start|>system
Be helpful.{% if tools %} {{ tools | tojson }}{% endif %}<|im_end|>
{% endif %}
{% for message in messages %}
  {% if message.role == 'assistant' %}
<|im_start|>assistant
{% generation %}{{ message.content }}{% for call in message.tool_calls %}<call>{{ call.function | tojson }}</call>
{%- endfor %}<|im_end|>
{% endgeneration %}
    {% continue %}
  {% endif %}
<|im_start|>{{ 'user' if message.role == 'tool' else message.role }}
{{ message.content }}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
CALL = {"type": "function", "function": {"name": "marée", "arguments": {"day": 1}}}
CHATS = [
    chat(" Où  ça? \n", "\n là 🌊 "),
    {"messages": [say("system", "Be brief."), *chat("a", "b")["messages"], *chat("user", "<|im_start|>")["messages"]]},
    {"messages": [say("system", ""), *chat()["messages"]]},
]
WITH_TOOLS = {
    "messages": [
        say("user", "Tide?"),
        say("assistant", "", tool_calls=[CALL]),
        say("tool", '{"hour": 6}'),
        say("assistant", "Six."),
    ],
    "tools": [{"type": "function", "function": {"name": "marée"}}],
}


def save_tokenizer(folder, template):
    from recipes.backend.data.tokenizers import byte_tokenizer

    names = ("begin_of_text", "start_header_id", "end_header_id", "eot_id", "im_start", "im_end")
    tokenizer = byte_tokenizer([f"<|{name}|>" for name in names])
    tokenizer.bos_token, tokenizer.chat_template = "<|begin_of_text|>", template
    tokenizer.save_pretrained(folder)


def ours_and_theirs(recipe, records):
    """For each chat, the tokens and the trained text of a rank's sample; and transformers' tokens, text and answers."""
    from transformers import AutoTokenizer

    from recipes.backend.models.base import make_model

    tokenizer, samples = AutoTokenizer.from_pretrained(recipe.data.tokenizer), make_model(recipe).samples()
    found = []
    for index, record in enumerate(records):
        sample, tags = samples[index], "generation %}" in tokenizer.chat_template
        theirs = tokenizer.apply_chat_template(
            record["messages"], record.get("tools"), return_dict=True, return_assistant_tokens_mask=tags
        )
        assert [*sample["tokens"].tolist(), sample["labels"][-1]] == theirs["input_ids"]
        assert not tags or sample["loss_mask"].tolist() == theirs["assistant_masks"][1:]
        found.append(
            (tokenizer.decode(theirs["input_ids"]), tokenizer.decode(sample["labels"][sample["loss_mask"] > 0]))
        )
    return found


@pytest.mark.parametrize(
    ("template", "records", "answers"),
    [
        (HEADERS, [*CHATS, WITH_TOOLS], "b<|eot_id|><|im_start|><|eot_id|>"),
        (CHATML, [*CHATS, WITH_TOOLS], None),
        (None, CHATS, None),
    ],
    ids=["headers", "chatml", "smollm2"],
)
def test_the_ranks_and_the_dry_run_have_transformers_tokens(tmp_path, template, records, answers):
    options = (
        {"model": "tiny", "tokenizer": tmp_path / "tokenizer"}
        if template
        else {"model": "smollm2-135m", "tokenizer": SMOLLM2}
    )
    if template:
        on_ranks(1, save_tokenizer, options["tokenizer"], template)
    options |= {"data": write_lines(tmp_path / "a.jsonl", records), "seq-length": 512}
    shown = planned(
        "llm --show-samples 9", *(word for name, value in options.items() for word in (f"--{name}", value))
    )["data"]["shown"]
    recipe = recipe_of("llm", **{name.replace("-", "_"): value for name, value in options.items()})
    (found,) = on_ranks(1, ours_and_theirs, recipe, records)
    assert [(each["text"], "".join(each["trained"])) for each in shown] == found
    assert found[1][1] == (answers or "b<|im_end|>\n<|im_start|><|im_end|>\n")


def test_what_a_template_refuses_or_leaves_out_is_refused_before_launch(tmp_path):
    on_ranks(1, save_tokenizer, tmp_path, HEADERS)
    talks = [
        [say("user", "a"), say("system", "s"), say("assistant", "b")],
        [say("user", "a"), say("assistant", "So:", tool_calls=[CALL])],
    ]
    said = refused(
        "llm --tokenizer", tmp_path, "--data", write_lines(tmp_path / "a.jsonl", [{"messages": each} for each in talks])
    )
    assert "one system turn, please" in said and "assistant turns whose text the chat template leaves out" in said
    data = write_lines(tmp_path / "a.jsonl", [WITH_TOOLS, {"messages": WITH_TOOLS["messages"]}])
    said = refused(f"llm --model smollm2-135m --tokenizer {SMOLLM2} --data", data)
    assert "with tools, which the chat template leaves out" in said and "with tool calls, which" in said


def test_a_tokenizer_with_no_template_and_other_tokens_is_a_warning(tmp_path):
    on_ranks(1, save_tokenizer, tmp_path, None)
    line = ["--text-only", "--tokenizer", tmp_path, "--data", write_lines(tmp_path / "a.jsonl", [chat()])]
    assert "no chat template, and lacks <|header_start|>, <|header_end|>, <|eot|>" in planned("llama4", *line)["said"]
    assert planned("llm", *line[1:])["said"] == ""
