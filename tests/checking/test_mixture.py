"""Several sources of --data, with weights."""

import struct
from collections import Counter

import pytest

from launchers.slurm.mounts import input_paths
from recipes.datasets.mixture import Mixture
from recipes.reading.fingerprint import fingerprint
from tests.helpers import call, recipe_of
from tests.inputs import chat, planned, refused, write_lines


@pytest.fixture
def sources(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_lines(tmp_path / "a, b.jsonl", [chat("q", "a")] * 6)
    write_lines(tmp_path / "c.jsonl", [chat("q", "c", zq=1)] * 2)
    write_lines(tmp_path / "text.jsonl", [{"text": "a" * 255}])
    (tmp_path / "web.bin").write_bytes(bytes(2 * 384))
    (tmp_path / "web.idx").write_bytes(b"MMIDIDX\0\0" + struct.pack("<QBQQiq2q", 1, 8, 1, 2, 384, 0, 0, 1))
    return tmp_path


def test_the_plan_has_each_sources_share_and_epochs(sources):
    flags = ["--data", "a, b.jsonl=0.25", "--data", "c.jsonl=0.75", "--max-steps", 2, "--global-batch-size", 8]
    found = planned("llm --show-samples 2", *flags)
    assert found["plan"]["data"]["path"] == f"{sources}/a, b.jsonl=0.25,{sources}/c.jsonl=0.75"
    assert (found["data"]["samples"], found["data"]["epochs"]) == (8, 2)
    assert [each["trained"][0][0] for each in found["data"]["shown"]] == ["a", "c"]
    assert f"in {sources}/c.jsonl, no part of training reads" in found["said"]
    assert f"75% from {sources}/c.jsonl (2 samples, 6 epochs" in call("llm", *flags, "--dry-run").stdout


def test_token_files_mix_with_plain_text(sources):
    recipe = recipe_of("llm", data="web.bin=3,text.jsonl=1", seq_length=128, global_batch_size=4, epochs=4)
    recipe.check()
    assert recipe.training.max_steps == 3 + 2 and input_paths(recipe) == [f"{sources}/web.bin", f"{sources}/text.jsonl"]
    before = fingerprint(recipe)
    write_lines(sources / "text.jsonl", [{"text": "b" * 255}])
    assert fingerprint(recipe) not in (before, None)


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--data c.jsonl --data text.jsonl", "with a weight after each"),
        ("--data c.jsonl=1,text.jsonl=0", "at least 1/100,000 of their sum"),
        ("--data c.jsonl=1,text.jsonl=-1", "at least 1/100,000 of their sum"),
        ("--data c.jsonl=1,text.jsonl=1e999", "at least 1/100,000 of their sum"),
        ("--data c.jsonl=1,./c.jsonl=2", "twice"),
        ("--data c.jsonl=1,gone=2", "--data gone does not exist"),
        ("--data c.jsonl=1,web.bin=2", "mix token files only with plain text"),
        ("--data c.jsonl=1,text.jsonl=2 --model llama3-8b --cuda-graphs --tokenizer none", "differ in form"),
    ],
)
def test_what_cannot_be_mixed_is_refused(sources, flags, complaint):
    assert complaint in refused(f"llm {flags}")


def test_one_path_that_looks_like_several_is_one(sources):
    assert planned("llm --data", write_lines(sources / "tp=1,pp=2", [chat()]))["data"]["samples"] == 1


@pytest.mark.parametrize(
    ("weights", "draws"), [("30 10", [3, 1]), ("0.7 .2 1e-1", [7, 2, 1]), ("1 2.0000001", [33333, 66667])]
)
def test_weights_become_whole_numbers(weights, draws):
    data = ",".join(f"gone{number}={weight}" for number, weight in enumerate(weights.split()))
    assert [source.draws for source in recipe_of("llm", data=data).data.sources] == draws


def test_each_round_has_the_shares_and_each_source_whole_epochs():
    mixture = Mixture(["abcde", "XYZ"], [1, 3])
    first, other = ("".join(mixture[mixture.index_at(place, seed)] for place in range(40)) for seed in (1, 2))
    assert all(sum(map(str.islower, first[start : start + 4])) == 1 for start in range(0, 40, 4))
    assert Counter(first[:20]) == dict.fromkeys("abcde", 1) | dict.fromkeys("XYZ", 5)
    assert first != other and len({place % 4 for place, each in enumerate(first) if each.islower()}) > 1
