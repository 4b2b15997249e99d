"""The index of a data set: when it is built, who shares it, and that it changes no sample."""

import json
import os
import random
import re
import resource
import shutil
import subprocess
import time
from collections import Counter
from types import SimpleNamespace

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import example, given, strategies

from launchers import RunFolder
from recipes.datasets import json_records
from recipes.datasets.index import parallel, progress, store
from recipes.datasets.media import Media
from recipes.datasets.selection import Selection
from recipes.datasets.survey import Survey
from recipes.datasets.text import samples
from recipes.datasets.text.answers import Chats
from recipes.datasets.text.documents import Documents
from recipes.datasets.text.sequences import stored_packs
from recipes.datasets.text.template import Template
from recipes.datasets.text.vocabulary import Vocabulary
from recipes.datasets.views import Without
from recipes.files import text
from recipes.reading.fingerprint import fingerprint
from recipes.spec.data import Text
from tests.checking.test_formats import WRITERS, rows_of, write_tar
from tests.helpers import dry_run, recipe_of, run, script
from tests.inputs import chat, flag, planned, refused, say, write_lines, write_pair, write_shapes

CHATS = [chat(f"q{number}", "a" * (number % 40 + 1)) for number in range(100)]


@pytest.fixture
def cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
    return store.cache_folder()


@pytest.fixture
def built(cache, monkeypatch):
    """The kinds of index that have been built."""
    kinds, build = [], store._built
    monkeypatch.setattr(
        store, "_built", lambda path, *rest: kinds.append(path.name.split("-")[0]) or build(path, *rest)
    )
    return kinds


def test_the_data_is_read_once_for_epochs_packs_and_splits_and_not_again(tmp_path, built):
    line, path = "llm --epochs 2 --pack --val-fraction 0.1 --data", write_lines(tmp_path / "a.jsonl", CHATS)
    first = planned(line, path)
    assert built.count("json") == built.count("samples") == built.count("packs") == 1
    built.clear()
    assert planned(line, path) == first and not built
    planned("llm --val-fraction 0.2 --seed 7 --data", path)
    assert "samples" not in built and "split" in built
    assert planned("llm --seq-length 64 --data", path)["data"]["truncated"] > first["data"]["truncated"]


def test_an_edit_that_keeps_the_size_and_the_time_is_seen_and_replaces_the_index(tmp_path, cache):
    path = write_lines(tmp_path / "a.jsonl", CHATS)
    planned("llm --data", path)
    before, files = path.stat(), len(list(cache.glob("samples-*")))
    path.write_text(path.read_text().replace('"user"', '"usor"', 1))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "a turn from 'usor': a.jsonl line 1" in refused("llm --data", path)
    assert len(list(cache.glob("samples-*"))) == files


def test_the_files_that_records_name_are_watched_wherever_they_are(tmp_path):
    path = write_lines(tmp_path / "data" / "a.jsonl", [chat("<image>", image=f"../{name}.png") for name in "ab"])
    write_pair(tmp_path / "a.png", None)
    assert planned("neva --skip-bad --data", path)["data"]["left_out"] == 1
    write_pair(tmp_path / "b.png", None)
    assert planned("neva --skip-bad --data", path)["data"]["left_out"] == 0
    (tmp_path / "a.png").write_bytes(b"rotten")
    assert "1 image cannot be read" in refused("neva --data", path)


def with_other_numbers(whole):
    """The first number of the longest column differs."""
    table = pyarrow.ipc.open_file(buffer := pyarrow.py_buffer(whole)).get_batch(0)
    at = max((cell.values for cell in table.columns), key=len).buffers()[1].address - buffer.address
    return whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]


@pytest.mark.parametrize(
    "damage",
    [
        lambda whole: b"",
        lambda whole: whole[: len(whole) // 2],
        lambda whole: whole.replace(b"facts", b"fakts"),
        with_other_numbers,
    ],
)
def test_a_damaged_index_is_built_again(tmp_path, cache, built, damage):
    line, path = "llm --pack --val-fraction 0.1 --show-samples 9 --data", write_lines(tmp_path / "a.jsonl", CHATS)
    first, kinds = planned(line, path), sorted(built)
    for file in cache.glob("*.index"):
        whole = file.read_bytes()
        file.unlink()
        file.write_bytes(damage(whole))
    built.clear()
    assert planned(line, path) == first and sorted(built) == kinds


def test_no_changed_byte_of_an_index_changes_what_is_read(tmp_path, cache):
    def build(writer):
        writer.column("numbers", "i").extend([3, -1, 4])
        writer.add_blob(b"blob")
        return {"fact": 1}

    whole = store.stored("test", "", "", build).path.read_bytes()
    for at in range(len(whole)):
        (path := tmp_path / str(at)).write_bytes(whole[:at] + bytes([whole[at] ^ 16]) + whole[at + 1 :])
        if index := store._opened(path, lambda index: True):
            assert (list(index.column("numbers")), list(index.blobs()), index.facts) == (
                [3, -1, 4],
                [b"blob"],
                {"fact": 1},
            )


def test_damage_to_a_large_index_is_found_as_it_is_read_and_does_not_last(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(store, "VERIFIED_BY_A_CHECK", 0)
    data = recipe_of("llm", data=write_lines(tmp_path / "a.jsonl", CHATS)).data
    Documents(data)
    (file,) = cache.glob("json-*")
    file.write_bytes(with_other_numbers(file.read_bytes()))
    assert "is damaged" in refused("llm --data", data.path)
    assert planned("llm --data", data.path)["data"]["samples"] == 100


def test_a_build_removes_what_a_killed_one_left_and_what_is_long_unused(tmp_path, cache):
    planned("llm --data", path := write_lines(tmp_path / "a.jsonl", CHATS))
    (index,) = cache.glob("json-*")
    draft, old, recent = index.rename(cache / f".{index.name}.1234"), cache / "old.index", cache / "recent.index"
    for file, days in ((old, 31), (recent, 29)):
        file.touch()
        os.utime(file, (0, time.time() - days * 86400))
    planned("llm --data", path)
    assert [each.exists() for each in (index, draft, old, recent)] == [True, False, False, True]


def test_a_cache_that_cannot_be_written_is_no_obstacle(tmp_path, monkeypatch):
    path = write_lines(tmp_path / "a.jsonl", CHATS)
    monkeypatch.setenv("XDG_CACHE_HOME", str(path))
    outcome = dry_run("llm --data", path)
    assert outcome.json["data"]["samples"] == 100 and "is not kept; XDG_CACHE_HOME" in outcome.stderr


def test_two_commands_at_once_agree_and_leave_one_index(tmp_path, cache):
    command = script("llm", "--pack", "--dry-run", "--json", "--data", write_lines(tmp_path / "a.jsonl", CHATS * 5))
    both = [subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) for _ in range(2)]
    first, second = (json.loads(each.communicate()[0])["data"] for each in both)
    assert first == second and first["samples"] == 500
    assert sorted(each.name.split("-")[0] for each in cache.iterdir() if each.suffix != ".lock") == [
        *("json", "packs", "samples", "totals")
    ]


@pytest.mark.parametrize("write", WRITERS[:2])
def test_all_cores_find_what_one_does_and_show_their_progress(tmp_path, photos, cache, monkeypatch, write):
    rows = rows_of(photos) * 2
    rows[2] = rows[7] = {"image": b"rotten", "text": "a"}
    write(tmp_path, rows)
    alone = planned("flux --buckets --skip-bad --data", tmp_path)
    shutil.rmtree(cache)
    monkeypatch.setattr(parallel, "ALONE_SECONDS", 0)
    monkeypatch.setattr(parallel, "_cores", lambda: 2)
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setattr(progress, "LOG_SECONDS", 0)
    monkeypatch.setattr(Media, "at_once", 3)
    outcome = dry_run("flux --buckets --skip-bad --data", tmp_path)
    assert outcome.json | {"said": alone["said"]} == alone and alone["data"]["left_out"] == 2
    assert re.search(f"checking {tmp_path}: .* 3/8 ", outcome.stderr)


def test_a_rank_builds_nothing_unless_the_data_has_changed_since_the_launch(tmp_path, cache, built, monkeypatch):
    recipe = recipe_of("flux", data=write_shapes(tmp_path / "shapes"), buckets=True, val_fraction=0.2)
    folder = RunFolder.create(recipe, tmp_path / "shapes" / "runs")
    shutil.rmtree(cache)
    built.clear()
    monkeypatch.setattr(store, "_run", folder.path / store.IN_A_RUN)

    def start():
        media = Media(folder.recipe())
        found = Selection(media, Survey(media, len(media)), held_out=False)
        return sum(map(len, found.buckets.members.values())), fingerprint(folder.recipe(), afresh=False)

    with monkeypatch.context() as patch:
        patch.setattr(store, "take_stamp", None)  # which looks at every file
        count, before = start()
    assert count == 5 and before and not built
    write_pair(tmp_path / "shapes" / "new.png", image=flag())
    count, after = start()
    assert count == 6 and after not in (before, None)


RECORDS = strategies.dictionaries(
    strategies.sampled_from(["a", "b"]),
    strategies.recursive(
        strategies.text('é水}{"\\\n', max_size=9) | strategies.floats(0, 9), strategies.lists, max_leaves=3
    ),
)


@given(
    strategies.lists(RECORDS, min_size=1, max_size=9),
    strategies.sampled_from(["\n", "\r\n", "\r", "\n\n", "", "list", "indented"]),
    strategies.sampled_from(["utf-8", "utf-8-sig", "utf-16", "gb18030"]),
    strategies.integers(4, 90),
)
@example([{}] * 3, "\r\n", "utf-8", 7)  # a piece ends between a CR and its LF
def test_json_gives_its_records_wherever_its_pieces_end(tmp_path_factory, records, form, encoding, piece):
    texts = [json.dumps(each, ensure_ascii=False, indent=1 if form == "indented" else None) for each in records]
    whole = "[" + ",\n".join(texts) + "]" if form == "list" else {"indented": "\r\n"}.get(form, form).join(texts)
    (path := tmp_path_factory.mktemp("json") / "a.json").write_bytes(whole.encode(encoding))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "PIECE", piece)
        found = json_records.JsonRecords(path, Text(data_encoding=None if "utf" in encoding else encoding))
    assert [each.fields for each in found] == [each.fields for each in found.many(range(len(found)))] == records
    if form in ("\n", "\r\n", "\r"):
        assert found[len(records) - 1].place == f"a.json line {len(records)}"


def test_lines_that_only_look_whole_are_named(tmp_path):
    good = json.dumps(chat())
    (path := tmp_path / "a.jsonl").write_text("\n".join([good, good, "{oops}", good + "}", good, good]))
    assert "2 lines not valid as JSON: a.jsonl line 3, a.jsonl line 4" in refused("llm --data", path)


def test_a_file_above_the_size_that_is_read_whole_is_taken(tmp_path, monkeypatch):
    monkeypatch.setattr(text.read_text, "__defaults__", (100, None, "strict"))
    assert planned("llm --data", write_lines(tmp_path / "a.jsonl", CHATS))["data"]["samples"] == 100


def test_an_edit_during_a_run_stops_it_and_an_addition_does_not(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", CHATS[:2])
    documents = Documents(recipe_of("llm", data=path).data)
    path.write_text(path.read_text().replace("q1", "q7") + "{}\n")
    assert documents[0].turns[0].text == "q0"
    with pytest.raises(text.DataError, match="has changed"):
        documents[1]


def test_an_endless_line_is_refused_under_a_cap_on_memory(tmp_path):
    with open(path := tmp_path / "a.jsonl", "w") as file:
        file.writelines(['{"text": "a"}\n{"text": "', *["a" * 2**20] * 70])
        file.truncate(2**32)  # the rest is never reached
    cap = (2**29, 2**29)
    outcome = run(
        *script("llm", "--data", path, "--dry-run"), preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, cap)
    )
    path.unlink()
    assert outcome.status == 2 and "line 2: a record above the limit of 64 MiB" in outcome.stderr


def test_each_limit_on_one_sample_is_named(tmp_path, monkeypatch):
    path = write_lines(tmp_path / "text" / "a.jsonl", [chat(), chat("q" * 2**22)])
    assert "above the limit of 4,194,304 characters: a.jsonl line 2" in refused("llm --data", path)
    write_pair(tmp_path / "pairs" / "a.png", "a" * (2**20 + 1))
    assert "larger than the limit of 1,048,576 bytes" in refused("flux --data", tmp_path / "pairs")
    monkeypatch.setattr("recipes.datasets.records.MOST_RECORD_BYTES", 99)
    assert "above the limit of" in refused("flux --data", write_tar(tmp_path / "a.tar", [("a.png", bytes(100))]))


@pytest.mark.parametrize("has_room", [True, False])
def test_parquet_gives_its_rows_in_any_order(tmp_path, monkeypatch, has_room):
    rows = [each | {"tag": {"kind": "ab"[number % 2]}} for number, each in enumerate(CHATS * 30)]
    table = pyarrow.Table.from_pylist(rows)
    kinds = pyarrow.struct({"kind": pyarrow.dictionary(pyarrow.int32(), pyarrow.string())})
    table = table.set_column(1, "tag", table["tag"].cast(kinds))
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet", row_group_size=1700)
    if not has_room:
        monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100))
    records = Documents(recipe_of("llm", data=tmp_path).data).records
    if has_room:
        (tmp_path / "a.parquet").unlink()  # no row group is unpacked again
    order = [number * 733 % 3000 for number in range(60)]
    assert [records[number].fields for number in order] == [rows[number] for number in order]
    assert ("costs its whole row group" in str(records.notes)) != has_room


def test_skimming_a_large_set_finds_all_that_tokenizing_each_chat_does(tmp_path, monkeypatch):
    odd = [
        *(chat(answer=each) for each in (" ", "hi \ud83d", "a" * 900, "水" * 200, None, ["a", ["b"]])),
        *(chat(**each) for each in ({"label": 1}, {"label": 0}, {"weight": 1}, {"weight": 2}, {"id": 1}, {"id": " "})),
        *(chat("<image>"), chat(id=2), chat(id=[]), chat(image="gone.png"), {"input": "q", "output": " "}),
        {"messages": [say("user", "q"), say("assistant", "a", weight=3)]},
        {"messages": [say("user", "q"), say("narrator", "a")]},
    ]
    path = write_lines(tmp_path / "a.jsonl", [chat("q", "a"), {"input": "q", "output": "a"}] * 50 + odd)
    line = "llm --seq-length 512 --skip-bad --micro-batch-size 1 --data"
    each = planned(line, path)
    monkeypatch.setattr(samples, "MOST_TOKENIZED", 10)
    monkeypatch.setattr("recipes.reading.text.MOST_TOKENIZED", 1)
    calls, mark_up = Counter(), Chats.mark_up
    monkeypatch.setattr(Chats, "mark_up", lambda *given: calls.update("n") or mark_up(*given))
    skimmed = planned(line, path)
    assert calls["n"] < len(odd) and each["data"]["left_out"] == 11 and each["data"]["truncated"] == 2
    for found in (each, skimmed):
        del found["data"]["padding_fraction"]
        found["said"] = [line for line in found["said"].splitlines() if "are padding" not in line]
    assert (skimmed["data"], skimmed["said"]) == (each["data"], each["said"])


def test_the_launch_measures_a_large_set_that_the_check_skimmed_and_packs_it_as_a_small_one(tmp_path, monkeypatch):
    draw = random.Random(0)
    chats = [chat("q" * draw.randrange(1, 40), "é" * draw.randrange(1, 40)) for _ in range(2000)]
    path = write_lines(tmp_path / "a.jsonl", [*chats, chat("q", "a" * 900)])
    recipe = recipe_of("llm", data=path, seq_length=512, pack=True)

    def packed():
        reader = samples.TextSamples(recipe, Vocabulary.of_bytes(recipe))
        return list(stored_packs(Selection(reader, Survey(reader, len(reader)), held_out=False), 512)[0])

    expected, each = packed(), planned("llm --seq-length 512 --pack --data", path)["data"]
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(samples, "MOST_TOKENIZED", 10)
    calls, length = Counter(), samples.TextSamples._length
    monkeypatch.setattr(samples.TextSamples, "_length", lambda *given: calls.update("n") or length(*given))
    monkeypatch.setattr("recipes.datasets.index.parallel.ALONE_SECONDS", 1000)
    skimmed = planned("llm --seq-length 512 --pack --data", path)["data"]
    assert not calls and skimmed["epochs"] == pytest.approx(each["epochs"], rel=0.03) and skimmed["truncated"] == 1
    assert skimmed["padding_fraction"] == pytest.approx(each["padding_fraction"], abs=0.02)
    folder = RunFolder.create(recipe, tmp_path)
    assert calls.pop("n") > 1900 and list(folder.path.glob("index/packs-*"))
    assert packed() == expected and not calls


def test_a_large_set_of_parquet_is_read_from_its_index_alone(tmp_path, monkeypatch):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(CHATS), path := tmp_path / "a.parquet")
    recipe = recipe_of("llm", data=path, seq_length=512, pack=True)
    Documents(recipe.data)
    monkeypatch.setattr(samples, "MOST_TOKENIZED", 10)
    monkeypatch.setattr("recipes.datasets.formats.parquet._batches", lambda group: pytest.fail("it was unpacked"))
    assert samples.TextSamples(recipe, Vocabulary.of_bytes(recipe)).goes_by_shape


def test_the_texts_that_a_template_looks_for_are_known():
    source = "{% if '/think' in m.content %}{{ m.content.split('###')[0] | replace('cat', 'dog') }}{% endif %}"
    assert Template({"default": source}, {}).looked_for() == {"/think", "###", "cat"}


@given(strategies.sets(strategies.integers(0, 9)))
def test_the_numbers_without_some(left_out):
    expected, found = [number for number in range(10) if number not in left_out], Without(10, sorted(left_out))
    assert list(found) == [found[place] for place in range(len(found))] == expected
