"""torch's record of each rank's last collectives, and its time limits for them."""

import json
from datetime import timedelta
from typing import Any

import torch
from torch.distributed import distributed_c10d

from recipes.backend.patches import Changes, Patch

LONG_WAIT = timedelta(days=1)  # a group with a limit of this or more is meant to wait, as for the encoding of data


def _records(with_collectives: bool) -> list[dict[str, Any]]:
    """NCCL's, where torch is built with it, and gloo's."""
    dumps = (getattr(torch._C._distributed_c10d, f"_dump_{kind}_trace_json", None) for kind in ("nccl", "fr"))
    return [json.loads(dump(with_collectives, False)) for dump in dumps if dump]


def _open(entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Those after their group's last finished one. The parts of a batch of sends are never marked as finished."""
    last = {entry["pg_id"]: entry["record_id"] for entry in entries if entry["retired"]}
    return [entry for entry in entries if entry["record_id"] > last.get(entry["pg_id"], -1)]


def collectives_counted() -> list[Any]:
    """How many each group has queued and finished. The recorder has no public name. This asks nothing of the device."""
    return [record.get("pg_status") for record in _records(False)]


def unfinished_collectives() -> list[str]:
    """This rank's, the oldest first, in words. torch writes them out only as it aborts a process."""
    entries = (entry for record in _records(True) for entry in _open(record.get("entries", [])))
    return [
        f"{entry['profiling_name']} number {entry['p2p_seq_id' if entry['is_p2p'] else 'collective_seq_id']} "
        f"of the group {entry['process_group'][1].replace('undefined', entry['process_group'][0])}"
        for entry in sorted(entries, key=lambda entry: entry["time_created_ns"])
        if timedelta(milliseconds=entry["timeout_ms"]) < LONG_WAIT
    ]


def patient_groups(seconds: float) -> Patch:
    """NeMo gives no way to set its groups' time limits. At such a limit torch aborts, and names no absent rank."""
    make = distributed_c10d._new_process_group_helper

    def with_time(*args: Any, timeout: timedelta, **options: Any) -> Any:
        return make(*args, timeout=max(timeout, timedelta(seconds=seconds)), **options)

    def changes() -> Changes:
        yield distributed_c10d, "_new_process_group_helper", with_time

    return Patch(changes)
