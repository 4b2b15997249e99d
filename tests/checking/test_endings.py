"""What a job's logs say of its end."""

import pytest

from launchers.run_folder import RunFolder
from tests.helpers import call, recipe_of

NOISE = "".join(f"[{n}] CPU RNG state changed within GPU RNG context\n" for n in range(50))
TRACE = 'Traceback (most recent call last):\n  File "a.py", line 1\nrecipes.files.text.DataError: {}\n'
STAMP = "[2026-09-21T10:00:00.123] error: *** JOB 7 ON n1 CANCELLED AT 2026-09-21T10:00:00"


@pytest.fixture
def ended(tmp_path, monkeypatch):
    """A job that Slurm has forgotten."""
    for name in ("squeue", "sacct"):
        (tmp_path / name).write_text("#!/bin/sh\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    folder = RunFolder.create(recipe_of("llm"), tmp_path)
    folder.save_job({"id": "7", "login": {}, "run_dir": str(folder.path)})
    return folder


@pytest.mark.parametrize(
    ("log", "state", "said"),
    [
        (f"{STAMP} ***", "cancelled", "was cancelled"),
        (f"{STAMP} DUE to SIGNAL Terminated ***", "cancelled", "was cancelled"),  # since 25.05
        (f"{STAMP} DUE TO TIME LIMIT ***", "failed", "time limit"),
        ("srun: error: n1: tasks 1-3: Segmentation fault (core dumped)", "failed", "Segmentation fault"),
    ],
)
def test_slurms_words(ended, log, state, said):
    (ended.path / "logs/slurm.log").write_text(log)
    report = call("status", ended.path, "--json").json
    assert report["state"] == state and said in report["error"]["message"]


def test_the_cause_is_shown_and_not_the_noise_or_the_ranks_that_it_took_along(ended):
    (ended.path / "logs/slurm.log").write_text("srun: error: n2: task 1: Exited with exit code 1\nn1: task 0: Killed")
    ended.save_error(0, "RuntimeError: [pair.cc:547] Connection closed by peer [127.0.0.1]:1")  # by an early clock
    ended.save_error(1, "DataError: cannot decode b.png")
    earlier = TRACE.format("of an earlier start")
    ended.log(1).write_text(f"{earlier}megarecipes: start\n{NOISE}{TRACE.format('cannot decode b.png')}{NOISE}")
    shown = call("status", ended.path).stdout
    excerpt = [line[4:] for line in shown.splitlines() if line.startswith("  | ")]
    assert "rank 1" in shown and excerpt == TRACE.format("cannot decode b.png").splitlines()


@pytest.mark.parametrize(
    ("log", "first", "count"),
    [
        (f"loading\n{NOISE}", "loading", 2),
        (f"{NOISE}Fatal Python error: Aborted\n" + "  File x\n" * 90, "Fatal Python error: Aborted", 20),
    ],
)
def test_without_a_traceback_a_crash_or_the_distinct_last_lines_are_shown(ended, log, first, count):
    (ended.path / "logs/slurm.log").write_text("srun: error: n1: task 0: Aborted")
    ended.log(0).write_text(log)
    excerpt = [line[4:] for line in call("status", ended.path).stdout.splitlines() if line.startswith("  | ")]
    assert (excerpt[0], len(excerpt)) == (first, count)
