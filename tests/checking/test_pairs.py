"""Pairs of a chosen and a rejected answer, as DPO reads them."""

import pytest

from tests.helpers import recipe_of
from tests.inputs import chat, planned, refused, say, write_lines

ASKED, GOOD, BAD = say("user", "Sky?"), say("assistant", "Blue."), say("assistant", "Green.")
PAIR = {"prompt": "Sky?", "chosen": "Blue.", "rejected": "Green."}


def shown(tmp_path, record, *flags):
    found = planned("llm --show-samples 1 --data", write_lines(tmp_path / "a.jsonl", [record]), *flags)
    assert found["plan"]["data"]["objective"] == "dpo"
    return found["data"]["shown"][0]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": [ASKED], "chosen": [GOOD], "rejected": [BAD]},
        {"chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]},
        {"prompt": "Sky?", "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD], "messages": [ASKED, GOOD]},
        {"Instruction": "Sky?", "input": "", "Chosen": "Blue.", "Rejected": "Green."},
        {
            "conversations": [{"from": "human", "value": "Sky?"}],
            "chosen": {"from": "gpt", "value": "Blue."},
            "rejected": {"from": "gpt", "value": "Green."},
        },
        {"messages": [ASKED, GOOD], "rejected_response": "Green."},
    ],
)
def test_every_form_is_the_same_pair(tmp_path, record):
    expected = shown(tmp_path, PAIR)
    assert "Blue.<|eot_id|>\n[rejected] Green.<|eot_id|>" in expected["text"]
    assert shown(tmp_path, record) == expected


@pytest.mark.parametrize(
    ("records", "flags", "said"),
    [
        ([PAIR | {"rejected": "Blue."}], "", "answers are the same"),
        ([PAIR, PAIR | {"rejected": ""}], "", "with no rejected answer"),
        ([{"chosen": "Sky? Blue.", "rejected": "Sky? Green."}], "", "two answers and no question"),
        ([{"chosen": [ASKED, GOOD], "rejected": [say("user", "Sea?"), BAD]}], "", "more than their last answer"),
        ([PAIR, chat()], "", "only some records"),
        ([chat()], "--objective dpo", "DPO needs rejected answers"),
        ([PAIR], "--objective next-token", "--objective dpo"),
        ([chat()], "--dpo-beta 0.2", "no effect without DPO"),
        ([PAIR], "--pack", "cannot run with --pack"),
        ([PAIR], "--pp 2", "cannot run with --pp 2"),
    ],
)
def test_what_cannot_be_trained_on_is_named(tmp_path, records, flags, said):
    assert said in refused(f"llm {flags} --data", write_lines(tmp_path / "a.jsonl", records))


def test_a_preset_takes_the_layout_and_the_rate_of_dpo_and_counts_both_rows(tmp_path):
    options = {"finetune": "lora", "gpu": "h100", "data_check": False, "max_steps": 9, "seq_length": 1024, "cp": None}
    pairs, chats = (
        recipe_of("llm", "llama3-8b", data=write_lines(tmp_path / f"{name}.jsonl", [record]), **options | more)
        for name, record, more in (("pairs", PAIR, {}), ("chats", chat(), {"cp": 1}))
    )
    assert (pairs.parallelism.cp, pairs.optimizer.lr) == (1, 5e-6)
    assert pairs.estimate().bytes.activations == 2 * chats.estimate().bytes.activations
