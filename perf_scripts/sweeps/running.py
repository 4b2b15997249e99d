"""Runs what a sweep still lacks: here in turn, or on Slurm side by side."""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from shlex import quote
from typing import TypeVar

from launchers.forks import Forks
from launchers.local import local_variables
from launchers.run_folder import RunFolder
from launchers.slurm.job import WAITING, Job, submit
from perf_scripts.planning.verdict import with_variables
from perf_scripts.results.figures import figures_of
from perf_scripts.results.runs import FINISHED, read_run
from perf_scripts.results.text import printable
from perf_scripts.sweeps.cells import Cell
from perf_scripts.sweeps.folder import SweepFolder
from recipes.spec.faults import RecipeError, plural

T = TypeVar("T")
Turn = tuple[Cell, int]


def turns(cells: Sequence[T], repeats: int) -> Iterator[tuple[T, int]]:
    """Every cell once in each round, and every other round backwards, so that drift favours none."""
    for repeat in range(1, repeats + 1):
        yield from ((cell, repeat) for cell in (cells if repeat % 2 else reversed(cells)))


def run_missing(sweep: SweepFolder, repeats: int) -> str:
    """Run the repeats that the sweep lacks, and return its state.

    Raises KeyboardInterrupt once a run is interrupted.
    """
    earlier = [(cell, run) for cell in sweep.cells for run in sweep.runs(cell)]
    finished = {(cell, run.label.get("repeat")) for cell, run in earlier if run.state in FINISHED}
    queued = {(cell, run.label.get("repeat")): run.path for cell, run in earlier if run.state in WAITING.values()}
    wanted = list(turns(sweep.cells, repeats))
    missing = [turn for turn in wanted if turn not in finished and turn not in queued]
    if finished:
        print(f"keeping {plural(len(finished), 'run')} that finished earlier; --fresh measures again")
    if not (cluster := sweep.cells[0].verdict.cluster):
        _here(sweep, missing)
    else:
        jobs = [*filter(None, (Job.of(RunFolder(path)) for path in queued.values())), *_submitted(sweep, missing)]
        if jobs and cluster.detach:
            print(f"{plural(len(jobs), 'job')} in the queue; the same command goes on from there")
            return "submitted"
        _follow(jobs)
    runs = ((cell, run) for cell in sweep.cells for run in sweep.runs(cell))
    finished = {(cell, run.label.get("repeat")) for cell, run in runs if run.state in FINISHED}
    return "succeeded" if finished >= set(wanted) else "failed"


def _here(sweep: SweepFolder, missing: list[Turn]) -> None:
    if missing:
        print("importing NeMo once, for all the runs", flush=True)
    with closing(Forks(sweep.path / "imports.log")) as forks:
        for place, (cell, repeat) in enumerate(missing, 1):
            folder, could_fork = sweep.new_run(cell, repeat), forks.can_fork
            with with_variables(local_variables(cell.verdict.launch)):
                state = forks.run(folder)["state"]
            if could_fork and not forks.can_fork:
                print(f"  ranks cannot be forked here, so each run imports NeMo for itself; see {forks.log}")
            _show(folder, place, len(missing))
            if state == "interrupted":
                print("the same command goes on from here", file=sys.stderr)
                raise KeyboardInterrupt


def _submitted(sweep: SweepFolder, missing: list[Turn]) -> Iterator[Job]:
    for cell, repeat in missing:
        assert cell.verdict.cluster
        folder = sweep.new_run(cell, repeat)
        try:
            job = submit(folder, cell.verdict.cluster, str(cell.verdict.sbatch))
        except RecipeError as error:  # such as a limit on the jobs of one user
            folder.finish("failed", error={"rank": None, "message": error.faults[0].message, "log": str(folder.path)})
            print(f"  {printable(cell.name)} #{repeat}: {error.faults[0].message}", flush=True)
        else:
            print(f"  job {job.id}: {printable(cell.name)} #{repeat}", flush=True)
            yield job


def _follow(jobs: list[Job]) -> None:
    waiting, pause = list(jobs), 0.5
    try:
        while waiting:
            time.sleep(pause := min(1.2 * pause, 15 + len(waiting)))  # a large sweep must not keep the controller busy
            for job in [job for job in waiting if job.result()["state"] not in WAITING.values()]:
                waiting.remove(job)
                _show(job.folder, len(jobs) - len(waiting), len(jobs))
    except KeyboardInterrupt:
        login = waiting[0].login if waiting else None
        stop = f"{f'ssh {quote(login.host)} ' if login and login.host else ''}scancel {' '.join(j.id for j in waiting)}"
        print(f"\nthe jobs go on, and the same command follows them again; to stop them: {stop}", file=sys.stderr)
        raise


def _show(folder: RunFolder, place: int, count: int) -> None:
    run = figures_of(read_run(folder))
    speed = f"{run.step_seconds:.3f} s a step ({run.device})" if run.step_seconds and run.state in FINISHED else ""
    line = f"  {place:>{len(str(count))}}/{count}  {run.name}: {run.state}"
    print(printable(", ".join(filter(None, [line, speed, run.error]))[:400]), flush=True)
