"""How the check of a data set, and a rank's start on it, grow with its size. Each figure is from a new process."""

import argparse
import io
import json
import os
import random
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

# Both sets of chats are large enough to be skimmed, or the larger would be the quicker.
SAMPLES = {"JSONL": 60_000, "Parquet": 60_000, "shards": 30_000, "folder": 30_000}
FORMATS = tuple(SAMPLES)
PACKED = {"seq_length": 2048, "pack": True}
SHARD, READS, REPEATS = 10_000, 5000, 5
MOST_TIME, MOST_MEMORY, MOST_SECOND, MOST_START, MOST_SHUFFLED, MOST_AGAINST_DATASETS = 12, 2, 0.2, 1.2, 2, 3
WORDS = "the of a tide comes in when moon pulls water over sand and every boat lifts from its mooring".split()  # noqa: SIM905
LOAD_DATASET = "import datasets, sys; datasets.load_dataset('json', data_files=sys.argv[1], cache_dir=sys.argv[2])"


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    private_bytes: int


def chats(count: int) -> Iterator[dict[str, Any]]:
    draw = random.Random(0)
    for _ in range(count):
        question, answer = (" ".join(draw.choices(WORDS, k=draw.randint(3, most))) for most in (20, 60))
        yield {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}


def pictures(count: int) -> Iterator[tuple[str, bytes]]:
    """Tiny images in three shapes, which cost the least to decode, and so show all other costs."""
    from PIL import Image

    images = []
    for size in ((16, 16), (24, 16), (16, 24)):
        Image.new("RGB", size).save(saved := io.BytesIO(), "png")
        images.append(saved.getvalue())
    for number in range(count):
        yield from ((f"{number}.png", images[number % 3]), (f"{number}.txt", f"picture {number}".encode()))


def write(kind: str, count: int, folder: Path) -> Path:
    folder.mkdir(parents=True)
    if kind == "JSONL":
        with open(folder / "chats.jsonl", "w") as file:
            file.writelines(json.dumps(chat) + "\n" for chat in chats(count))
        return folder / "chats.jsonl"
    if kind == "Parquet":  # in pyarrow's own row groups, of up to a million rows
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(chats(count))), folder / "chats.parquet")
        return folder / "chats.parquet"
    members = pictures(count)
    for shard in range(-(-count // SHARD) if kind == "shards" else 0):
        with tarfile.open(folder / f"{shard:05}.tar", "w") as archive:
            for name, content in islice(members, 2 * SHARD):
                (member := tarfile.TarInfo(name)).size = len(content)
                archive.addfile(member, io.BytesIO(content))
    for name, content in members:
        (folder / name).write_bytes(content)
    return folder


def measured(*command: object) -> Cost:
    """The memory is the peak of the anonymous pages of the fullest of its processes, sampled every 20 ms."""
    import psutil

    started, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen([sys.executable, *map(str, command)], stdout=log, stderr=log, cwd=ROOT)
        watched, members, due = psutil.Process(process.pid), [process.pid], started
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            if time.perf_counter() > due:
                members, due = [process.pid, *(each.pid for each in watched.children())], time.perf_counter() + 0.5
            peak = max(peak, *map(private_bytes, members))
            time.sleep(0.02)
        process.returncode = os.waitstatus_to_exitcode(ended[1])
        if process.returncode:
            log.seek(0)
            sys.exit(f"{command} failed:\n{log.read().decode()[-3000:]}")
    return Cost(time.perf_counter() - started, ended[2].ru_utime + ended[2].ru_stime, peak)


def private_bytes(pid: int) -> int:
    try:
        return 1024 * int(Path(f"/proc/{pid}/status").read_text().partition("RssAnon:")[2].split()[0])
    except (OSError, IndexError):
        return 0


def check(kind: str, data: Path, *flags: str) -> Cost:
    flags = flags or (("--pack",) if kind in FORMATS[:2] else ("--buckets",))
    family = ["llm", "--seq-length", 2048] if kind in FORMATS[:2] else ["flux"]
    return measured("-m", "perf_scripts", *family, "--model", "tiny", *flags, "--data", data, "--dry-run")


def launch(kind: str, data: Path, runs: Path) -> Path:
    from launchers import RunFolder
    from recipes import flux, llm

    family, options = (llm, PACKED) if kind in FORMATS[:2] else (flux, {"buckets": True})
    return RunFolder.create(family.pretrain_recipe("tiny", data=data, **options), runs).path


def as_a_rank(run: Path) -> dict[str, float]:
    """What a rank does from its plan to its first sample, without the import of torch and NeMo, which would hide it."""
    from launchers.run_folder import RunFolder
    from recipes.datasets.index.store import use_run_folder
    from recipes.datasets.media import Media
    from recipes.datasets.order import BucketOrder, index_at
    from recipes.datasets.selection import Selection
    from recipes.datasets.survey import Survey
    from recipes.datasets.text.samples import TextSamples
    from recipes.datasets.text.sequences import stored_packs
    from recipes.datasets.text.vocabulary import Vocabulary
    from recipes.reading.fingerprint import fingerprint

    plan: Any = RunFolder(run).recipe()
    use_run_folder(run)
    started, is_text = time.process_time(), plan.family == "llm"
    reader = TextSamples(plan, Vocabulary.of_bytes(plan)) if is_text else Media(plan)
    samples = Selection(reader, Survey(reader, len(reader)), held_out=False)
    if is_text:
        packs, _ = stored_packs(samples, plan.data.seq_length)
        samples[packs[index_at(0, len(packs), 0)][0]]
    else:
        samples[BucketOrder(samples.buckets, 8, 0)(0)]
    assert fingerprint(plan, afresh=False)
    found = {"start": time.process_time() - started, "memory": private_bytes(os.getpid())}
    count = min(READS, len(reader))
    for name, order in {"shuffled": random.sample(range(len(reader)), count), "ordered": range(count)}.items():
        started = time.process_time()
        for index in order:
            reader.records[index]
        found[name] = (time.process_time() - started) / count
    return found


def ranks_of(runs: list[Path]) -> list[dict[str, float]]:
    """The median of each figure, for each run. They take turns."""
    rounds = [
        [json.loads(subprocess.check_output([sys.executable, __file__, "--rank-of", run])) for run in runs]
        for _ in range(REPEATS)
    ]
    return [
        {name: statistics.median(each[name] for each in run) for name in run[0]} for run in zip(*rounds, strict=True)
    ]


def row(kind: str, what: str, ours: float, baseline: float, unit: str, most: float | None = None) -> bool:
    is_met = most is None or ours <= most * baseline
    target = f"{most or ''}{'' if is_met else ': **missed**'}"
    print(
        f"| {kind} | {what} | {ours:.3g} {unit} | {baseline:.3g} {unit} | {ours / baseline:.2f} | {target} |",
        flush=True,
    )
    return is_met


def growth(kind: str, count: int, home: Path) -> bool:
    sets = [write(kind, each, home / str(each)) for each in (count, 10 * count)]
    small, large = (check(kind, data) for data in sets)
    second = check(kind, sets[1])
    few, many = ranks_of([launch(kind, data, home / "runs") for data in sets])
    rows = [
        ("first check, against a tenth", large.cpu_seconds, small.cpu_seconds, "s", MOST_TIME),
        ("its memory", large.private_bytes / 1e6, small.private_bytes / 1e6, "MB", MOST_MEMORY),
        ("second check, against the first", second.cpu_seconds, large.cpu_seconds, "s", MOST_SECOND),
        ("a rank's start, against a tenth", 1e3 * many["start"], 1e3 * few["start"], "ms", MOST_START),
        ("its memory", many["memory"] / 1e6, few["memory"] / 1e6, "MB", MOST_START),
    ]
    if kind == "Parquet":
        rows.append(
            ("a shuffled read, against ordered", 1e6 * many["shuffled"], 1e6 * many["ordered"], "µs", MOST_SHUFFLED)
        )
    return all([row(kind, *each) for each in rows])  # noqa: C419  each row is printed


def against_datasets(count: int, home: Path) -> bool:
    data = write("JSONL", count, home / "chats")
    os.environ["HF_HUB_OFFLINE"] = "1"
    met = True
    for flag in ("--no-pack", "--pack"):
        os.environ["XDG_CACHE_HOME"] = f"{home}/cache{flag}"
        theirs, ours = measured("-c", LOAD_DATASET, data, home / f"datasets{flag}"), check("JSONL", data, flag)
        what = f"first check of {count:,} with `{flag}`, against `load_dataset`"
        row("JSONL", f"{what}, in CPU time", ours.cpu_seconds, theirs.cpu_seconds, "s")
        met &= row("JSONL", f"{what}, by the clock", ours.seconds, theirs.seconds, "s", MOST_AGAINST_DATASETS)
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, help="in the smaller set")
    parser.add_argument("--chats", type=int, default=1_000_000, help="against the datasets library")
    parser.add_argument("--only", choices=[*FORMATS, "datasets"], nargs="+", default=[*FORMATS, "datasets"])
    parser.add_argument("--rank-of", type=Path, help=argparse.SUPPRESS)
    arguments, met = parser.parse_args(), True
    if arguments.rank_of:
        print(json.dumps(as_a_rank(arguments.rank_of)))
        return 0
    print("| format | work | ours | baseline | ratio | at most |\n" + "| --- " * 6 + "|")
    for kind in arguments.only:
        with tempfile.TemporaryDirectory() as home:
            os.environ["XDG_CACHE_HOME"] = f"{home}/cache"
            is_peer = kind == "datasets"
            met &= (
                against_datasets(arguments.chats, Path(home))
                if is_peer
                else growth(kind, arguments.samples or SAMPLES[kind], Path(home))
            )
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
