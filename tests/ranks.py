"""Runs functions on real gloo ranks, forked from one server that has paid for NeMo's import."""

import faulthandler
import multiprocessing
import os
import socket
import tempfile
import time
import traceback
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.preload"])
TIME_LIMIT = 300


def on_ranks(count, function, *args, seconds=TIME_LIMIT):
    """Each rank's result of `function(*args)`, in the environment that torchrun would give it."""
    with socket.socket() as reserved, tempfile.TemporaryDirectory() as logs:
        # While it is bound, only a socket that asks for this very port can have it, as rank 0 does.
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("", 0))
        port = reserved.getsockname()[1]
        pipes = [CONTEXT.Pipe(duplex=False) for _ in range(count)]
        ranks = [
            CONTEXT.Process(target=_rank, args=(rank, count, port, logs, send, function, args))
            for rank, (_, send) in enumerate(pipes)
        ]
        for process, (_, send) in zip(ranks, pipes, strict=True):
            process.start()
            send.close()
        try:
            return _collect([receive for receive, _ in pipes], Path(logs), seconds)
        finally:
            for process in ranks:
                process.kill()
                process.join()


def _collect(pipes, logs, seconds):
    results, deadline = {}, time.monotonic() + seconds
    while len(results) < len(pipes):
        ready = wait([pipe for rank, pipe in enumerate(pipes) if rank not in results], deadline - time.monotonic())
        assert ready, f"the ranks hung:\n{(logs / '0').read_text()[-12000:]}"
        rank = pipes.index(ready[0])
        try:
            error, results[rank] = ready[0].recv()
        except EOFError:
            error = f"died:\n{(logs / str(rank)).read_text()[-12000:]}"
        assert not error, f"rank {rank}: {error}"
    return [results[rank] for rank in range(len(pipes))]


def _rank(rank, count, port, logs, pipe, function, args):
    log = os.open(Path(logs, str(rank)), os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    faulthandler.enable()
    os.chdir(logs)  # where checkpoints go
    ranks = {"RANK": rank, "LOCAL_RANK": rank, "GROUP_RANK": 0, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "TORCHELASTIC_RUN_ID": "test"}
    os.environ.update({name: str(value) for name, value in (ranks | meeting).items()})
    try:
        import torch

        import tests.preload  # noqa: F401  the server hides its import errors

        torch.set_num_threads(1)
        pipe.send((None, function(*args)))
    except BaseException:
        pipe.send((traceback.format_exc(), None))
    time.sleep(TIME_LIMIT)  # an early exit would fail the other ranks, and hide the first error


@dataclass
class Run:
    steps: list
    effective: dict

    @property
    def losses(self):
        return [step["loss"] for step in self.steps]

    @property
    def grad_norms(self):
        return [step["grad_norm"] for step in self.steps]


def train_in(folder, recipe):
    from recipes.backend.train import train

    steps = []
    return Run(steps, train(recipe, folder, steps.append))


def trained_in(folder, recipe):
    """Rank 0's record of a run that leaves its checkpoints in `folder`."""
    recipe.check()
    return on_ranks(recipe.hardware.num_gpus, train_in, folder, recipe)[0]


_runs = {}


def trained(recipe):
    """Tests that ask for the same values share one run."""
    if recipe.values not in _runs:
        _runs[recipe.values] = trained_in(Path(), recipe)
    return _runs[recipe.values]


def claim_transformer_engine_version():
    """Megatron's FP8 validation compares this version with its minimums, and there is none without a GPU stack."""
    from megatron.core import utils
    from packaging.version import Version

    utils._te_version = Version("2.8.0")
