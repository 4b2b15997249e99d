"""Ends a job that hangs, and says which ranks the others were waiting for.

Each rank watches its own flight recorder. The first to wait too long makes a folder, into which all ranks then write
where they are. Files are used since the job's collectives no longer work.
"""

import faulthandler
import json
import os
import socket
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

from launchers.run_folder import CUT_SHORT, HUNG, RunFolder
from recipes.backend.patches import flight_recorder
from recipes.files.atomic import write_bytes, write_json
from recipes.spec.faults import some
from recipes.stored.stopping import can_be_requeued, data_wait

MOST_POLL_SECONDS = 10
POLLS_FOR_ANSWERS = 3
SPARE_SECONDS = 300  # after which torch's own time limit ends a job that this could not
VERDICT = "verdict.txt"

Report = Mapping[str, Any]  # a rank's "node", and what it "waits" for, if anything
DATA = "its next batch of data"


class Watchdog(threading.Thread):
    def __init__(self, folder: RunFolder, rank: int, minutes: float) -> None:
        super().__init__(daemon=True)
        self.folder, self.rank, self.minutes = folder, rank, minutes
        self.limit = 60 * minutes
        self.pause = min(self.limit / 4, MOST_POLL_SECONDS)
        self.reports: Path = folder.path / "logs" / f"hang-{int(os.getenv('SLURM_RESTART_COUNT', '0')) + 1}"
        flight_recorder.patient_groups(self.limit + SPARE_SECONDS).apply()

    def run(self) -> None:
        seen, since = None, time.monotonic()
        while not os.path.exists(self.reports):
            time.sleep(self.pause)
            if seen != (seen := flight_recorder.collectives_counted()):
                since = time.monotonic()
            is_still = time.monotonic() - since > self.limit
            if data_wait.seconds() > self.limit or (is_still and flight_recorder.unfinished_collectives()):
                break
        try:
            self._report()
        finally:
            os._exit(1)

    def _report(self) -> None:
        faulthandler.dump_traceback()  # into the rank's log
        try:
            self.reports.mkdir()
            is_first = True
        except FileExistsError:
            is_first = False
        waits = DATA if data_wait.seconds() else next(iter(flight_recorder.unfinished_collectives()), None)
        write_json(self.reports / f"rank-{self.rank}.json", {"node": socket.gethostname(), "waits": waits})
        time.sleep(POLLS_FOR_ANSWERS * self.pause)
        if is_first:
            self._judge()
        time.sleep(POLLS_FOR_ANSWERS * self.pause)  # a rank that ends takes the others with it

    def _judge(self) -> NoReturn:
        files = (self.reports / f"rank-{rank}.json" for rank in range(int(os.environ["WORLD_SIZE"])))
        rank, cause = verdict([json.loads(file.read_bytes()) if file.exists() else None for file in files])
        message = f"{HUNG} for {self.minutes:g} minutes: {cause}. If it was only slow, raise --hang-minutes"
        write_bytes(self.reports / VERDICT, f"{message}\n".encode())  # a new start clears the errors
        self.folder.save_error(rank, message)
        if can_be_requeued():
            (self.folder.path / CUT_SHORT).touch()
        os._exit(1)


def verdict(reports: list[Report | None]) -> tuple[int, str]:
    """The rank whose log to read first, and the cause. A rank that has written no report has None."""
    by_wait: dict[str | None, list[int]] = {}
    for rank, report in enumerate(reports):
        by_wait.setdefault(report["waits"] if report else "", []).append(rank)

    def named(ranks: list[int]) -> str:
        nodes = sorted({report["node"] for rank in ranks if (report := reports[rank])})
        where = f" on {some(nodes, most=4)}" if nodes else ""
        return f"rank{'s' if len(ranks) > 1 else ''} {some([str(rank) for rank in ranks], most=8)}{where}"

    causes = {"": "gave no answer", DATA: "got no batch of data", None: "joined no collective"}
    absent = [(ranks, cause) for wait, cause in causes.items() if (ranks := by_wait.pop(wait, []))]
    waiting = [(ranks, f"waited in {wait}") for wait, ranks in sorted(by_wait.items(), key=lambda each: len(each[1]))]
    found = [*absent, *waiting[-1:]] if absent else waiting[:3]
    return found[0][0][0], "; ".join(f"{named(ranks)} {cause}" for ranks, cause in found)
