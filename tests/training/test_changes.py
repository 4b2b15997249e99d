"""A run does not go on from a damaged checkpoint, or unawares from other data or options."""

import os
import shutil

import pytest

from recipes.reading import fingerprint
from tests.helpers import recipe_of
from tests.inputs import chat, planned, refused, write_lines, write_pair
from tests.ranks import trained_in

CHATS = [chat("q", str(number)) for number in range(9)]
SHARED = {"max_steps": 4, "num_gpus": 1, "global_batch_size": 1, "stop_after": 2, "save_every": 1}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    home = tmp_path_factory.mktemp("saved")
    trained_in(home / "run", recipe_of("llm", data=write_lines(home / "a.jsonl", CHATS), **SHARED))
    return home


@pytest.fixture
def run(saved, tmp_path):
    write_lines(saved / "a.jsonl", CHATS)
    return shutil.copytree(saved / "run", tmp_path / "run")


@pytest.mark.parametrize("share", [0, 0.5])
def test_zeroed_bytes_are_named_and_nothing_is_deleted(saved, run, share):
    file = run / "checkpoints" / "step-000002" / "rank-0.safetensors"
    with open(file, "r+b") as opened:
        os.pwrite(opened.fileno(), bytes(4096), int(share * file.stat().st_size))
    before = sorted(run.rglob("*"))
    with pytest.raises(AssertionError, match=f"{file} is damaged"):
        trained_in(
            run.parent / "next", recipe_of("llm", data=saved / "a.jsonl", **SHARED | {"stop_after": None}, resume=run)
        )
    assert sorted(run.rglob("*")) == before


@pytest.mark.parametrize(
    "rows", [CHATS[::-1], CHATS[:-1], [chat("q", "x"), *CHATS[1:]]], ids=["reordered", "shortened", "edited"]
)
def test_other_samples_are_refused_unless_that_is_meant(saved, run, rows):
    assert planned("llm --resume", run)["said"] == ""
    write_lines(saved / "a.jsonl", rows)
    assert "have been edited, reordered, added or removed; undo that; or --allow-changes" in refused(
        "llm --resume", run
    )
    assert planned("llm --allow-changes --resume", run)


def test_a_requeued_run_stops_on_other_samples(saved, run):
    shutil.rmtree(run / "checkpoints" / "step-000002")
    with pytest.raises(AssertionError, match="--data has changed since"):
        trained_in(run, recipe_of("llm", data=write_lines(saved / "a.jsonl", CHATS[::-1]), **SHARED))


@pytest.mark.parametrize(
    ("flags", "change"),
    [
        ("--seq-length 256", "--seq-length from 128 to 256"),
        ("--weight-decay 0.5", "to 0.5"),
        ("--clip-grad 0", "to 0.0"),
        ("--pack", "--pack from False to True"),
    ],
)
def test_an_option_that_bears_on_training_is_refused_unless_that_is_meant(run, flags, change):
    assert change in refused(f"llm {flags} --resume", run) and planned(f"llm {flags} --allow-changes --resume", run)


def test_the_fingerprint_follows_captions_and_not_the_place(tmp_path, monkeypatch):
    def found(name):
        return fingerprint.fingerprint(recipe_of("flux", data=tmp_path / name))

    write_pair(tmp_path / "a" / "0.png", "a flag")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    (tmp_path / "b" / "notes.md").write_text("moved")
    assert found("a") == found("b") is not None
    (tmp_path / "b" / "0.txt").write_text("a frog")
    assert found("a") != found("b")
    monkeypatch.setattr(fingerprint, "WHOLE_BYTES", 64)
    sampled = found("a")
    (file := tmp_path / "a" / "0.png").write_bytes(file.read_bytes()[:-1] + b"x")
    assert found("a") not in (sampled, None)
