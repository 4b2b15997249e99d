"""Starts the runs of all cases side by side on one card. Each test then waits for its own."""

import json
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from launchers.machine import local_gpus

ROOT = Path(__file__).resolve().parents[2]
TIME_LIMIT = 240
# Set this to try the tests themselves where there is no GPU.
ON_CPU = bool(os.getenv("MEGARECIPES_GPU_TESTS_ON_CPU"))


@dataclass(frozen=True)
class Case:
    family: str
    model: str
    options: tuple

    @classmethod
    def of(cls, family, model="tiny", **options):
        return cls(family, model, tuple(sorted(({"num_gpus": 1} | options).items())))

    def __str__(self):
        return "-".join([self.family, self.model, *(f"{name}={value}" for name, value in self.options)])


class Runs:
    def __init__(self, home):
        assert ON_CPU or local_gpus(), "these tests need a GPU, and nvidia-smi lists none"
        self.home, self.started = home, {}
        self.threads = ThreadPoolExecutor(max(len(os.sched_getaffinity(0)) // 2, 1))

    def start(self, case):
        if case not in self.started:
            self.started[case] = self.threads.submit(self.run, case, self.home / str(len(self.started)))
        return self.started[case]

    def __getitem__(self, case):
        return self.start(case).result()

    def run(self, case, folder):
        folder.mkdir()
        options = dict(case.options)
        card = {"gpu": "cpu"} if ON_CPU else {"gpu": local_gpus()[0].kind, "gpu_memory_gb": local_gpus()[0].memory_gb}
        # An expert's rank reads how many tokens to send, and CUDA graphs are captured after the first step.
        never_waits = not ({"ep", "cuda_graphs"} & options.keys()) and (case.family, options.get("tp")) != ("llama4", 2)
        options = card | {"gpus_per_node": 1, "max_steps": 4} | options
        told = json.dumps({"family": case.family, "model": case.model, "options": options, "never_waits": never_waits})
        with socket.socket() as reserved, open(folder / "log", "w") as log:
            reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reserved.bind(("", 0))
            command, count = [sys.executable, "-m", "tests.gpu.rank", folder, told], options["num_gpus"]
            ranks = [
                subprocess.Popen(command, env=_variables(rank, count, reserved), cwd=ROOT, stdout=log, stderr=log)
                for rank in range(count)
            ]
            _wait(ranks)
        assert {rank.returncode for rank in ranks} == {0}, (folder / "log").read_text()[-6000:]
        return json.loads((folder / "result.json").read_text()) | {"folder": str(folder)}


def _variables(rank, count, reserved):
    """NCCL refuses two ranks of one host on one card. So each is a node of its own, and they talk over loopback."""
    places = {"RANK": rank, "GROUP_RANK": rank, "LOCAL_RANK": 0, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": 1}
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": reserved.getsockname()[1], "TORCHELASTIC_RUN_ID": "test"}
    network = {
        "NCCL_HOSTID": f"node{rank}",
        "NCCL_SOCKET_IFNAME": "lo",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": 1,
    }
    threads = {"OMP_NUM_THREADS": 1, "TORCHINDUCTOR_COMPILE_THREADS": 1}
    return os.environ | {name: str(value) for name, value in (places | meeting | network | threads).items()}


def _wait(ranks):
    """Until all have ended, or one has failed, which would leave the others waiting."""
    deadline = time.monotonic() + TIME_LIMIT
    while None in (states := [rank.poll() for rank in ranks]) and not any(states) and time.monotonic() < deadline:
        time.sleep(0.2)
    for rank in ranks:
        rank.kill()
        rank.wait()
