"""A run of the first release resumes with the batches that it would have had.

tests/fixtures/batches-v1.json has what that release made of these inputs. It is never made again.
"""

import json
import zlib

import pytest

from tests.helpers import ROOT, dry_run, recipe_of
from tests.inputs import chat, flag, say, write_clock, write_lines, write_pair
from tests.ranks import on_ranks, trained, trained_in
from tests.real_data import exchange

TWINS = {"chats": ("llm", "tiny"), "text": ("llm", "tiny"), "llava": ("vlm", "tiny"), "photos": ("flux", "tiny")}
TWINS["clips"] = ("diffusion", "tiny-wan")


def write_inputs(home):
    """Each has what version 2 reads in another way, and a bad sample or one that was then taken for bad."""
    alpaca = {"instruction": "q", "context": "c", "output": "a", "system": "s", "history": [["h", "i"]]}
    weighted = {"messages": [say("user", "<|eot_id|>"), say("assistant", "b", weight=0)]}
    typed = chat([{"type": "text", "text": "q"}])
    write_lines(home / "chats" / "a.jsonl", [alpaca, weighted, typed, chat("x" * 200), chat(label=False)])
    write_lines(home / "text" / "a.jsonl", [{"text": f"{n} <|eot_id|> " * 9} for n in range(9)] + [{}])
    write_pair(home / "llava" / "a.png", None, flag(84, 56))
    talks = [{"image": "a.png", "conversations": exchange("What is <image>?", "a")}, chat(video="a.mkv")]
    write_lines(home / "llava" / "a.jsonl", [*talks, chat("<image><image>", images=["a.png"] * 2)])
    for name in ("train/3_kettle/a.png", "train/3_kettle/b.tga", "test/c.png"):
        write_pair(home / "photos" / name, f"[trigger] {name}", flag(90, 160))
    write_pair(home / "photos" / "train" / "3_kettle" / "d.png", "d", suffix=".caption")
    (home / "clips").mkdir()
    for rate in (8, 60):
        write_clock(home / "clips" / f"{rate}.mkv", [n / rate for n in range(rate)])
        (home / "clips" / f"{rate}.txt").write_text(f"at {rate}")


def first_samples(recipe):
    from recipes.backend.data.module import Stream
    from recipes.backend.models.base import make_model

    stream, found = Stream(make_model(recipe).samples(), recipe.training.seed), []
    for sample in map(stream.__getitem__, range(8)):
        if "tokens" in sample:
            found.append(
                zlib.crc32(repr([sample[name].tolist() for name in ("tokens", "labels", "loss_mask")]).encode())
            )
        else:
            found.append([sample["caption"], round(sample["pixels"].float().mean().item())])
    return found


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    write_inputs(home := tmp_path_factory.mktemp("inputs"))
    return home


@pytest.mark.parametrize("name", TWINS)
def test_version_1_gives_the_first_releases_samples(inputs, name):
    expected = json.loads((ROOT / "tests" / "fixtures" / "batches-v1.json").read_text())[name]
    old, new = (recipe_of(*TWINS[name], data=inputs / name, skip_bad=True, data_version=each) for each in (1, None))
    old.check()
    assert on_ranks(1, first_samples, old) == [expected] != on_ranks(1, first_samples, new)


def carried_on(recipe, folder):
    return recipe.build(folder).model.plan.values


def test_a_plan_with_no_version_is_resumed_as_version_1(tmp_path, inputs):
    shared = {"data": inputs / "chats", "skip_bad": True, "num_gpus": 1, "max_steps": 3, "global_batch_size": 2}
    first = recipe_of("llm", **shared, data_version=1, stop_after=1)
    trained_in(tmp_path, first)
    (manifest,) = tmp_path.glob("checkpoints/*/checkpoint.json")
    stored = json.loads(manifest.read_text())
    for name in ("data_version", "data_encoding", "pack"):
        del stored["plan"]["data"][name]
    del stored["plan"]["origins"]["data_version"]
    manifest.write_text(json.dumps(stored))
    planned = dry_run("llm --data-encoding cp1252 --resume", tmp_path).json
    assert planned["faults"] == [] and [planned["plan"]["data"][name] for name in ("data_version", "pack")] == [1, None]
    resumed = trained_in(tmp_path / "next", recipe_of("llm", **shared, resume=tmp_path))
    assert resumed.losses == trained(recipe_of("llm", **shared, data_version=1)).losses[1:]
    assert on_ranks(1, carried_on, recipe_of("llm", **shared, stop_after=1), tmp_path) == [first.values]
