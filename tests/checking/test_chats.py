"""Conversations in each of their forms, as the dry run shows them. The expected texts are written out by hand."""

import base64
import io
import json
import random
import re

import pytest
from hypothesis import given, strategies

from recipes.datasets.text.sequences import packs
from tests.helpers import call
from tests.inputs import chat, flag, planned, refused, say, write_clock, write_lines, write_pair
from tests.real_data import exchange

TIED = "llm --model tiny-tied --seq-length 512"
TIDE = {"name": "tide", "parameters": {}}
CALL = {"id": "1", "type": "function", "function": {"name": "tide", "arguments": '{"day": 1}'}}


def shown(folder, *records, line=TIED):
    found = planned(f"{line} --show-samples 9 --data", write_lines(folder / "data.jsonl", records))
    return found["data"]["shown"], found["said"]


def marked_up(*turns):
    return "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in turns)


def ended(*texts):
    return [f"{text}<|im_end|>\n" for text in texts]


@pytest.mark.parametrize(
    "record",
    [
        {"instruction": "c", "input": "", "output": "d", "system": "s", "history": [["a", "b"]]},
        {"conversations": exchange("a", "b") + exchange("c", "d"), "system": "s", "tools": "[]"},
        {
            "Messages": [
                say("Developer", "s"),
                *chat("a", "b")["messages"],
                *chat([{"type": "text", "text": "c"}], "d")["messages"],
            ]
        },
        {"messages": json.dumps([say("system", "s"), *chat("a", "b")["messages"], *chat("c", "d")["messages"]])},
    ],
)
def test_each_form_is_read_whole(tmp_path, record):
    text = marked_up(("system", "s"), ("user", "a"), ("assistant", "b"), ("user", "c"), ("assistant", "d"))
    assert shown(tmp_path, record) == ([{"text": text, "trained": ended("b", "d")}], "")


@pytest.mark.parametrize(
    ("record", "question", "answer"),
    [
        (
            {"instruction": "When?", "context": "It opens at nine.", "response": "Nine."},
            "When?\n\nIt opens at nine.",
            "Nine.",
        ),
        ({"question": "2 + 2?", "answer": 4}, "2 + 2?", "4"),
        ({"instruction": "q", "input": float("nan"), "output": "a"}, "q", "a"),
        ({"instruction": "q", "input": "", "output": "a", "prompt": "### Instruction:\nq\n### Output:\na"}, "q", "a"),
        (chat([{"type": "text", "value": "q"}], [{"type": "text", "value": "a"}]), "q", "a"),
        (chat("q", "a<|im_end|>"), "q", "a"),
        ({"prompt": "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n", "completion": "a<|im_end|>\n"}, "q", "a"),
        ({"input": "q", "output": "a"}, "q", "a"),
        ({"prompt": "q", "completion": "a"}, "q", "a"),
        (chat("Is <video> a tag?", "Yes, as <image> is."), "Is <video> a tag?", "Yes, as <image> is."),
    ],
)
def test_a_question_and_its_answer(tmp_path, record, question, answer):
    assert shown(tmp_path, record)[0][0]["text"] == marked_up(("user", question), ("assistant", answer))


@pytest.mark.parametrize(
    "record",
    [
        {
            "messages": [
                say("user", "a"),
                say("assistant", "b", weight=0),
                say("user", "c"),
                say("assistant", "d", weight=1),
            ]
        },
        {"conversations": [*exchange("a", "b")[:1], {"from": "gpt", "value": "b", "loss": False}, *exchange("c", "d")]},
        {"prompt": [*chat("a", "b")["messages"], say("user", "c")], "completion": [say("assistant", "d")]},
    ],
)
def test_an_answer_with_no_weight_is_seen_and_not_trained_on(tmp_path, record):
    text = marked_up(("user", "a"), ("assistant", "b"), ("user", "c"), ("assistant", "d"))
    assert shown(tmp_path, record)[0] == [{"text": text, "trained": ended("d")}]


def test_a_tool_call_is_trained_on_and_its_result_is_not(tmp_path):
    talk = [say("user", "Tide?"), say("assistant", None, tool_calls=[CALL]), say("tool", "6"), say("assistant", "Six.")]
    speakers = ["human", "function_call", "observation", "gpt"]
    turns = [
        {"from": who, "value": each["content"] or json.dumps(CALL["function"])}
        for who, each in zip(speakers, talk, strict=True)
    ]
    tools = [{"type": "function", "function": TIDE}]
    (first, second), _ = shown(
        tmp_path, {"messages": talk, "tools": tools}, {"conversations": turns, "tools": json.dumps([TIDE])}
    )
    called = '{"name": "tide", "arguments": {"day": 1}}'
    text = marked_up(
        ("system", json.dumps(tools)), ("user", "Tide?"), ("assistant", called), ("tool", "6"), ("assistant", "Six.")
    )
    assert first == second == {"text": text, "trained": ended(called, "Six.")}


def test_whatever_is_not_read_is_named_with_its_count(tmp_path):
    odd = {"messages": [say("user", [{"type": "text", "text": "a", "tone": 1}], mood="x"), say("assistant", "b")]}
    records = [chat(zq=1, empty=""), chat(zq=2, text="t", nothing=None), odd]
    write_lines(tmp_path / "train.jsonl", records)
    write_lines(tmp_path / "test.jsonl", records)
    write_pair(tmp_path / "more" / "a.png", None)
    assert [line.partition(";")[0] for line in planned(f"{TIED} --data", tmp_path)["said"].splitlines()] == [
        "only the train split is read, and not 1 file: test.jsonl",
        "no part of training reads these fields: 'mood of a turn' in 1 sample, 'text' in 1 sample, "
        "'tone of a part' in 1 sample, 'zq' in 2 samples",
        "no sample uses 1 .png file: more/a.png",
    ]


@pytest.mark.parametrize(
    ("record", "complaint"),
    [
        (chat(label=False), '"label" is false'),
        ({"instruction": "Be brief.", "question": "q", "answer": "a"}, 'both "instruction" and "question"'),
        (chat(weight=0.5), "a weight other than 0 or 1"),
        (chat(audio="a.wav"), 'with "audio"'),
        (chat(audios=["a.wav"]), 'with "audios"'),
        ({"messages": [say("user", "a"), say("assistant", "b", weight=2)]}, "a weight other than 0 or 1"),
        ({"messages": [say("user", "a", weight=1), say("assistant", "b")]}, "a turn that is no answer"),
        ({"messages": [say("narrator", "a"), say("assistant", "b")]}, "a turn from 'narrator'"),
        (chat([{"type": "input_audio", "input_audio": {"data": "x"}}]), "a part of type 'input_audio'"),
        (chat([{"type": "image_url", "image_url": {"url": "https://example.org/a.png"}}]), "on the web"),
        (chat("<image><image>", images=["a.png"]), "1 image for 2 <image> marks"),
        (chat("<video>", video="a.png"), "a video, which this model does not take"),
        (chat(answer=""), "an empty answer"),
        (chat(None), "an empty question"),
        (chat("hi \ud83d"), "a broken character"),
    ],
)
def test_what_would_change_the_targets_is_refused(tmp_path, record, complaint):
    write_pair(tmp_path / "a.png", None)
    said = refused("neva --data", write_lines(tmp_path / "data.jsonl", [chat(), record]))
    assert complaint in said and "data.jsonl line 2" in said


def test_images_stand_at_their_marks(tmp_path):
    write_pair(tmp_path / "a.png", None, flag(56, 56))
    write_pair(tmp_path / "images" / "b.png", None, flag(84, 56))
    flag(84, 56).save(encoded := io.BytesIO(), "png")
    inline = {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{base64.b64encode(encoded.getvalue()).decode()}"},
    }
    between = {"type": "text", "text": " or "}
    records = [
        chat("<image> or <image>", images=["a.png", "b.png"]),
        chat([{"type": "image", "text": None}, between, inline], images=["a.png"]),
        chat([{"type": "image", "index": 1}, between, {"type": "image", "index": 0}], images=["b.png", "a.png"]),
    ]
    image = "<|vision_start|><{} image tokens><|vision_end|>".format
    found, said = shown(tmp_path, *records, chat(), line="vlm")
    expected = marked_up(("user", f"{image(4)} or {image(6)}"), ("assistant", "4"))
    assert [each["text"] for each in found] == [expected] * 3 + [marked_up(("user", "2 + 2?"), ("assistant", "4"))]
    assert said == ""


@pytest.mark.parametrize(("seconds", "tokens"), [(2, 2 * 4), (30, 8 * 4)])
def test_a_clip_has_a_slice_a_second_within_an_images_tokens(tmp_path, seconds, tokens):
    """36 tokens hold 9 slices of 2 x 2, so 30 seconds are 8 slices of 4 seconds."""
    write_clock(tmp_path / "a.mkv", [n / 4 for n in range(4 * seconds)])
    assert (
        f"<{tokens} image tokens>" in shown(tmp_path, chat("<video>What?", videos=["a.mkv"]), line="vlm")[0][0]["text"]
    )


def test_boxes_stay_whole_and_scaling_them_is_a_warning(tmp_path):
    write_pair(tmp_path / "a.png", None, flag(400, 300))
    write_pair(tmp_path / "b.png", None, flag(56, 56))
    records = [chat("<image>", "<|box_start|>(0,1)<|box_end|>", image=name) for name in ("a.png", "b.png")]
    assert re.match(
        "1 sample with an answer in pixel coordinates.*such as data.jsonl line 1;",
        shown(tmp_path, *records, line="vlm")[1],
    )


def test_text_that_is_marked_up_has_its_special_tokens_once(tmp_path):
    path = write_lines(tmp_path / "data.jsonl", [{"text": "<|im_start|>ab<|end|>"}, {"text": "cd"}])
    assert "7 tokens, joined" in call(*TIED.split(), "--data", path, "--dry-run").stdout


def test_a_long_prompt_loses_its_start_and_a_long_answer_its_end(tmp_path):
    records = [chat("x" * 200 + "end", "A"), chat("q", "y" * 200), chat()]
    found = planned(
        "llm --model tiny-tied --seq-length 64 --show-samples 2 --data", write_lines(tmp_path / "a.jsonl", records)
    )
    first, second = found["data"]["shown"]
    # Of 65 tokens, the markup before an answer takes 19.
    assert first["text"] == marked_up(("user", "x" * 40 + "end"), ("assistant", "A"))
    assert second["trained"] == ["y" * 45] and found["data"]["truncated"] == 2
    assert "2 samples longer than --seq-length, and cut" in found["said"]


def test_an_image_is_never_cut_in_two(tmp_path):
    write_pair(tmp_path / "a.png", None, flag(168, 168))
    talk = {"messages": chat("q", "a" * 80)["messages"] + chat("<image>", "b")["messages"], "image": "a.png"}
    assert shown(tmp_path, talk, line="vlm")[0][0]["text"].endswith("a<|im_end|>\n<|im_start|>user\n")
    crowded = write_lines(tmp_path / "data.jsonl", [chat("<image>" * 4, images=["a.png"] * 4)])
    assert "no token to train on within --seq-length 128" in refused("vlm --data", crowded)


def test_the_figures_of_padding_and_epochs(tmp_path):
    """Each chat has 22 tokens beside its own text, and all but its last are input: 24, 40 and 64."""
    path = write_lines(tmp_path / "a.jsonl", [chat("q", "a" * count) for count in (3, 19, 43)])
    line = "llm --model tiny-tied --seq-length 64 --num-gpus 1 --global-batch-size 3 --max-steps 2"
    figures = {"samples": 3, "left_out": 0, "validation_samples": 0, "truncated": 0, "shown": []}
    for flags, epochs, padded in (
        ("--micro-batch-size 1", 2, 32 + 48 + 64),
        ("--micro-batch-size 3", 2, 192),
        ("--pack", 3, 128),
    ):
        expected = figures | {"epochs": epochs, "padding_fraction": pytest.approx(1 - 128 / padded)}
        assert planned(f"{line} {flags} --data", path)["data"] == expected


def test_uneven_chats_pack_with_under_3_percent_of_padding(tmp_path):
    lengths = random.Random(0)
    records = [chat("q", "a" * min(int(lengths.lognormvariate(5, 1)) + 1, 2000)) for _ in range(2000)]
    found = planned("llm --model tiny --seq-length 2048 --pack --data", write_lines(tmp_path / "a.jsonl", records))
    assert found["data"]["padding_fraction"] < 0.03


@given(strategies.lists(strategies.integers(1, 20), min_size=1))
def test_packs_hold_each_sample_once_and_no_two_could_be_one(lengths):
    packed = packs(lengths, 20)
    totals = sorted(sum(lengths[index] for index in pack) for pack in packed)
    assert sorted(index for pack in packed for index in pack) == list(range(len(lengths)))
    assert totals[-1] <= 20 and (len(totals) == 1 or totals[0] + totals[1] > 20)


def test_a_stray_byte_is_refused_with_its_line_and_garbles_nothing(tmp_path):
    (path := tmp_path / "a.jsonl").write_bytes('{"text": "café"}\n'.encode() + '{"text": "café"}\n'.encode("cp1252"))
    assert re.search("a.jsonl, line 2: not UTF-8; .*--data-encoding", refused("llm --data", path))
    found = planned("llm --skip-bad --show-samples 2 --data", path)["data"]
    assert (found["left_out"], [each["text"] for each in found["shown"]]) == (1, ["café<|end|>"])
    assert "has text in UTF-8, which cp1252 would garble" in refused("llm --data-encoding cp1252 --data", path)


@pytest.mark.parametrize(
    ("saved", "given"), [("gbk", "GBK"), ("shift_jis", "Shift-JIS"), ("utf-16", "cp1252"), ("utf-8-sig", "gbk")]
)
def test_an_encoding_is_named_or_marked(tmp_path, saved, given):
    (path := tmp_path / "a.jsonl").write_bytes('{"text": "水"}\r\n'.encode(saved))
    assert (
        planned(f"llm --data-encoding {given} --show-samples 1 --data", path)["data"]["shown"][0]["text"] == "水<|end|>"
    )


@pytest.mark.parametrize("name", ["klingon", "base64", "a\x01"])
def test_an_unknown_encoding_is_refused(text, name):
    assert "takes the name of an encoding" in refused("llm --data", text, "--data-encoding", name)


def test_malformed_lines_are_named_or_skipped(tmp_path):
    good = json.dumps(chat())
    (path := tmp_path / "a.jsonl").write_text(f'{{"prompt": "cut\n{good}\n{{"messages":\n{good}\n7\n')
    said = refused("llm --data", path)
    assert (
        "2 lines not valid as JSON: a.jsonl line 1, a.jsonl line 3" in said
        and "not a JSON object: a.jsonl line 5" in said
    )
    found = planned("llm --skip-bad --data", path)
    assert (found["data"]["samples"], found["data"]["left_out"], found["plan"]["data"]["pack"]) == (2, 3, False)
    path.write_text("{\n" * 1001)
    assert "more than 1,000 lines" in refused("llm --skip-bad --data", path)


def test_the_terminal_marks_what_is_trained_and_takes_no_commands(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [chat("\x1b[2J", "a")])
    out = call(*TIED.split(), "--data", path, "--show-samples", 1, "--dry-run").stdout
    assert "\\x1b[2J<|im_end|>" in out and "[[a<|im_end|>" in out and "1 sample; " in out
    assert "--show-samples needs --data" in refused("llm --show-samples 1")
    assert "takes a whole number" in refused("llm --show-samples 0 --data", path)


def test_a_number_keeps_its_spelling(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"question": 1e3, "answer": 1.10}')
    (found,) = planned(f"{TIED} --show-samples 1 --data", path)["data"]["shown"]
    assert found["text"] == marked_up(("user", "1e3"), ("assistant", "1.10"))


@pytest.mark.parametrize(
    ("content", "documents"),
    [
        (b"One.\nTwo.\n", ["One.", "Two."]),
        ("One\r\nand a half.\r\n \r\n\r\nTwo.".encode("utf-16"), ["One\nand a half.", "Two."]),
        (b"\xef\xbb\xbf[1] A note.\n\n", ["[1] A note."]),
        (b'{"text": "JSON under another name."}\n', ["JSON under another name."]),
    ],
)
def test_a_text_file_is_a_corpus_of_paragraphs_or_lines(tmp_path, content, documents):
    (tmp_path / "a.TXT").write_bytes(content)
    found = planned("llm --show-samples 9 --data", tmp_path / "a.TXT")["data"]["shown"]
    assert [each["text"] for each in found] == [f"{each}<|end|>" for each in documents]


def test_a_folder_of_text_files_is_one_corpus(tmp_path):
    for name in ("a.txt", "more/b.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("One.\nTwo.")
    assert planned("llm --data", tmp_path)["data"]["samples"] == 4
