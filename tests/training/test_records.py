"""Metrics, loggers and profiles of real training."""

import json
import os
import signal
import threading
import time

import pytest

from launchers import RunFolder
from tests.helpers import recipe_of
from tests.ranks import on_ranks, trained

OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}


def train_with_loggers(recipe, folder):
    """The steps, the error, and the threads that the loggers were called on."""
    from lightning.pytorch.loggers import TensorBoardLogger, WandbLogger
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    from recipes.backend.train import train

    os.environ |= OFFLINE | {"WANDB_CACHE_DIR": str(folder)}
    steps, threads, error = [], set(), None
    for logger in (TensorBoardLogger, WandbLogger):

        def slowly(*args, log=logger.log_metrics, **kwargs):
            threads.add(threading.current_thread())
            time.sleep(0.1)  # so that steps are still queued when training ends
            log(*args, **kwargs)

        logger.log_metrics = slowly
    try:
        train(recipe, folder, steps.append)
    except FloatingPointError as raised:
        error = str(raised)
    events = EventAccumulator(str(folder / "tensorboard")).Reload().Scalars("reduced_train_loss")
    return steps, {event.step: event.value for event in events}, error, threading.main_thread() in threads


@pytest.mark.parametrize("diverges", [False, True])
def test_metrics_reach_tensorboard_and_wandb_off_the_training_thread_even_on_failure(tmp_path, diverges):
    length = {"lr": 1000, "clip_grad": 0} if diverges else {"max_steps": 3}
    recipe = recipe_of("flux", num_gpus=1, tensorboard=True, wandb=True, wandb_name="named-run", **length)
    ((steps, logged, error, on_training_thread),) = on_ranks(1, train_with_loggers, recipe, tmp_path)
    assert logged == pytest.approx({step["step"]: step["loss"] for step in steps}) and not on_training_thread
    assert error.startswith(f"step {len(steps) + 1} has loss") if diverges else (error, len(steps)) == (None, 3)
    (record,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert b"named-run" in record.read_bytes() and json.dumps(steps[-1]["loss"]).encode()[:8] in record.read_bytes()


def test_a_resumed_run_logs_to_the_same_wandb_run(tmp_path):
    options = {"num_gpus": 1, "max_steps": 2, "tensorboard": True, "wandb": True}
    for name, more in {"first": {"stop_after": 1}, "second": {"resume": tmp_path / "first"}}.items():
        (tmp_path / name).mkdir()
        on_ranks(1, train_with_loggers, recipe_of("llm", **options, **more), tmp_path / name)
    first, second = (record.name for record in tmp_path.glob("*/wandb/offline-run-*/*.wandb"))
    assert first == second


def train_on_a_device_that_lags(recipe, folder):
    """CPU ranks are never behind, so the events here pass only once they are waited for."""
    from recipes.backend.device import HostEvent
    from recipes.backend.train import train

    waits, steps = [], []
    HostEvent.query = lambda event: bool(waits)
    HostEvent.synchronize = lambda event: waits.append(len(steps))
    try:
        train(recipe, folder, steps.append)
    except FloatingPointError as error:
        return waits, len(steps), str(error)


def test_no_step_waits_for_the_device_and_a_late_loss_still_names_its_step(tmp_path):
    recipe = recipe_of("flux", num_gpus=1, lr=1000, clip_grad=0, max_steps=8)
    ((waits, finite, error),) = on_ranks(1, train_on_a_device_that_lags, recipe, tmp_path)
    assert waits == [0] and 0 < finite < 7 and error.startswith(f"step {finite + 1} has loss")


def work_until_terminated(folder, once_it_fails):
    from lightning.pytorch.loggers import TensorBoardLogger
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    from launchers import worker
    from recipes.backend.callbacks.writer import MetricsWriter

    closing = threading.Event()

    def close(writer, succeeded, close=MetricsWriter.close):
        closing.set()
        close(writer, succeeded)

    def slowly(logger, metrics, step, log=TensorBoardLogger.log_metrics):
        if step == 1:
            closing.wait(60 * once_it_fails)
            os.kill(os.getpid(), signal.SIGTERM)
            closing.wait(60)
            time.sleep(0.5)
        log(logger, metrics, step)

    TensorBoardLogger.log_metrics, MetricsWriter.close = slowly, close
    status = worker.main(folder, 0)
    return status, len(EventAccumulator(str(folder.path / "tensorboard")).Reload().Scalars("reduced_train_loss"))


@pytest.mark.parametrize(("settings", "expected"), [({}, 128 + signal.SIGTERM), ({"lr": 1000, "clip_grad": 0}, 1)])
def test_a_terminated_worker_flushes_its_metrics_also_while_it_fails(tmp_path, settings, expected):
    folder = RunFolder.create(recipe_of("flux", num_gpus=1, max_steps=10**6, tensorboard=True, **settings), tmp_path)
    ((status, logged),) = on_ranks(1, work_until_terminated, folder, bool(settings))
    assert status == expected and logged == len(folder.steps()) >= 1


def test_every_rank_reports_its_time_wait_and_memory():
    run = trained(recipe_of("llm", max_steps=4))
    ranks = run.effective["by_rank"]
    assert len(ranks) == 2 and run.effective["peak_bytes"] == max(rank["peak_bytes"] for rank in ranks) > 10**8
    assert ranks[0]["step_seconds"] == sorted(step["seconds"] for step in run.steps[1:])[1]
    assert all(0 <= rank["data_wait"] < 1 and rank["watts"] is None for rank in ranks)
    assert 0 < run.steps[0]["data_seconds"] < run.steps[0]["seconds"]


def train_in(recipe, folder):
    from recipes.backend.train import train

    train(recipe, folder, lambda step: None)


def test_torchs_profiler_traces_the_chosen_steps_on_the_chosen_rank(tmp_path):
    recipe = recipe_of("llm", max_steps=5, torch_profile=True, profile_steps="2-3", profile_ranks="1")
    on_ranks(2, train_in, recipe, tmp_path)
    (trace,) = (tmp_path / "profiles").iterdir()
    events = json.loads(trace.read_text())["traceEvents"]
    steps = {event["name"]: event for event in events if event.get("name", "").startswith("step ")}
    assert (trace.name, sorted(steps)) == ("rank-1.trace.json", ["step 2", "step 3"])
    products = [event["ts"] for event in events if event.get("name") == "aten::mm"]
    within = [sum(step["ts"] <= at <= step["ts"] + step["dur"] for at in products) for step in steps.values()]
    assert within == [len(products) / 2] * 2 and products
