"""Ranks that stop, or are slow, are named. tests/slurm/test_hang.py has a whole job that hangs."""

import os
import socket
import time
from unittest import mock

import pytest

from launchers import RunFolder
from perf_scripts.terminal.outcome import outcome
from tests.helpers import recipe_of
from tests.ranks import on_ranks

DATA = "its next batch of data"
GATHER, SUM = "nccl:all_gather number 7 of the group DP", "nccl:all_reduce number 7 of the group DP"
CAUSES = [
    ([GATHER, GATHER, None], 2, f"rank 2 on n1 joined no collective; ranks 0, 1 on n0 waited in {GATHER}"),
    ([GATHER, DATA, GATHER], 1, f"rank 1 on n0 got no batch of data; ranks 0, 2 on n0, n1 waited in {GATHER}"),
    ([GATHER, GATHER, ..., ...], 2, f"ranks 2, 3 gave no answer; ranks 0, 1 on n0 waited in {GATHER}"),
    ([GATHER, SUM, GATHER], 1, f"rank 1 on n0 waited in {SUM}; ranks 0, 2 on n0, n1 waited in {GATHER}"),
    ([GATHER, GATHER], 0, f"ranks 0, 1 on n0 waited in {GATHER}"),
]


def verdicts():
    from launchers.watchdog import verdict

    return [
        verdict([None if each is ... else {"node": f"n{rank // 2}", "waits": each} for rank, each in enumerate(waits)])
        for waits, *_ in CAUSES
    ]


def test_the_verdict_starts_with_the_ranks_that_the_others_wait_for():
    assert on_ranks(1, verdicts)[0] == [(rank, cause) for _, rank, cause in CAUSES]


def waiting_for_data(folder):
    from launchers.watchdog import Watchdog
    from recipes.stored.stopping import data_wait

    with mock.patch.object(os, "_exit") as exit:
        (watchdog := Watchdog(folder, 0, minutes=0.005)).start()
        time.sleep(1)
        is_patient = not watchdog.reports.exists()
        with data_wait:
            watchdog.join(20)
    return is_patient, exit.called


def test_a_rank_that_gets_no_data_is_ended_and_one_that_only_computes_is_not(tmp_path):
    folder = RunFolder.for_checked(recipe_of("llm", num_gpus=1), tmp_path)
    assert on_ranks(1, waiting_for_data, folder) == [(True, True)]
    assert f"rank 0 on {socket.gethostname()} got no batch of data" in folder.result()["error"]["message"]


def with_a_slow_rank(folder, recipe):
    from lightning.pytorch.callbacks import LambdaCallback

    from recipes.backend.train import train

    def slow_down(trainer, model):
        for block in model.towers[-1].blocks[-1:] * (trainer.global_rank == 1):
            block.mlp.register_forward_hook(lambda *_: time.sleep(0.05))

    train(recipe, folder.path, lambda step: None, [LambdaCallback(on_train_start=slow_down)])


def test_a_rank_that_is_steadily_slower_is_named_with_its_node(tmp_path):
    recipe = recipe_of("llm", max_steps=20, global_batch_size=2, fsdp=True)
    folder = RunFolder.for_checked(recipe, tmp_path)
    on_ranks(2, with_a_slow_rank, folder, recipe)
    (slow,) = folder.slow_ranks()
    assert slow.startswith(f"rank 1 on {socket.gethostname()} took") and slow in outcome(folder.result(), folder)


def slownesses(cases):
    from recipes.backend.callbacks.stragglers import slowness

    return [slowness(own, [[10.0] * 20, [9.0, 11.0] * 10, [10.0] * 20]) for own in cases]


def test_a_rank_that_is_slow_now_and_then_or_only_a_little_is_not_named():
    cases = [[12.0] * 20, [10.5] * 20, [10.0, 30.0] * 10, [30.0] * 3]
    assert on_ranks(1, slownesses, cases) == [[pytest.approx(1.2), None, None, None]]
