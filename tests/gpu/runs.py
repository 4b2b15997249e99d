"""Trains cases on the emulated GPU, or on this machine's cards where `scripts/test gpu` finds any."""

import json
import os
import sys
import sysconfig
from collections import Counter
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from unittest import mock

from launchers import RunFolder
from launchers.emulator.build import library_for
from launchers.emulator.machine import Machine
from launchers.forks import Forks
from launchers.machine import local_gpus
from tests.helpers import ROOT, recipe_of

# Read before any test hides the cards.
CARDS = local_gpus() if os.getenv("MEGARECIPES_TEST_ON_CARDS") else ()
OWN_VARIABLES = dict(os.environ)
PROBE = f"{Path(__file__).with_name('probe.py')}:probe"
TRANSFORMER_ENGINE = (ROOT / ".venv").resolve() / "transformer-engine"


@dataclass
class Run:
    folder: RunFolder

    def __post_init__(self):
        result = self.folder.result()
        error = result["error"]
        assert result["state"] == "succeeded", error and f"{error}\n{Path(error['log']).read_text()[-9000:]}"
        self.losses, self.effective, self.validation = result["losses"], result["effective"], result["validation"]
        self.grad_norms = [step["grad_norm"] for step in self.folder.steps()]

    def assert_steady(self, may_wait=False):
        """From the third step on, no rank compiles a graph, has cuDNN plan a kernel, or waits for the device.

        Nor has NCCL connected a group of one rank.
        """
        steps = [step for rank in self.ranks for step in rank[2:]]
        counts = sum((Counter(step["counts"]) for step in steps), Counter())
        assert steps and (CARDS or counts["launches"] > 0)
        assert (counts["graphs"], counts["cudnn_plans"]) == (0, 0)
        assert self.effective["nccl_ub"] or not [step for step in steps if 1 in step["connected"]]
        assert may_wait or (counts["waits"], [line for step in steps for line in step["waits_at"]]) == (0, [])

    @property
    def ranks(self):
        """What probe.py wrote down for each step of each rank."""
        files = [self.folder.path / "custom" / f"rank-{rank}.json" for rank in range(self.effective["ranks"])]
        return [json.loads(file.read_text()) for file in files]


def emulated(home, gpu="h100", num_gpus=2, with_transformer_engine=False, **settings):
    """The environment of an emulated machine, which has Transformer Engine only if asked."""
    variables = {"TORCHINDUCTOR_COMPILE_THREADS": "1"} | (transformer_engine() if with_transformer_engine else {})
    with mock.patch.dict(os.environ, variables):
        os.environ.pop("PYTEST_CURRENT_TEST", None)  # or each test would take a fork server of its own
        return Machine(gpu, num_gpus, **settings).variables(_library(with_transformer_engine), home)


@cache
def _library(with_transformer_engine):
    return library_for(sys.executable, os.environ)


def transformer_engine():
    """The variables under which a process finds it."""
    assert (TRANSFORMER_ENGINE / "built").exists(), "run scripts/build-transformer-engine"
    return {"PYTHONPATH": str(TRANSFORMER_ENGINE), "CUDA_HOME": f"{sysconfig.get_path('purelib')}/nvidia/cu13"}


def gpu_variables(home, gpu="h100", num_gpus=2, **settings):
    """The environment of this machine's cards, or else of emulated ones."""
    return OWN_VARIABLES if CARDS else emulated(home, gpu, num_gpus, **settings)


class Runs:
    """Ranks are forked as a sweep's are, so NeMo is imported once for each kind of machine."""

    def __init__(self, home):
        self.home, self.forks, self.done = home, Forks(home / "forks.log"), {}

    def train(self, family, model="tiny", values=False, **options):
        """Four steps on one GPU, unless the options say otherwise. Equal cases share a run."""
        options = {"gpu": "h100", "num_gpus": 1, "max_steps": 4, "loader_processes": 0, "customize": PROBE} | options
        if CARDS and options["gpu"] != "cpu":
            options |= {"gpu": CARDS[0].kind, "gpu_memory_gb": CARDS[0].memory_gb}
            options |= {"gpus_per_node": 1} if options["num_gpus"] > len(CARDS) else {}
        recipe = recipe_of(family, model, **options)
        if (recipe, values) not in self.done:
            with mock.patch.dict(os.environ, self._variables(recipe, values), clear=True):
                self.done[recipe, values] = folder = RunFolder.create(recipe, self.home)
                self.forks.run(folder)
            assert CARDS or self.forks.can_fork, self.forks.log.read_text()[-500:]
        return Run(self.done[recipe, values])

    def _variables(self, recipe, values):
        if recipe.hardware.is_cpu:
            return OWN_VARIABLES
        needs = recipe.kernels.library == "te"
        return gpu_variables(self.home, recipe.hardware.gpu, 8, with_transformer_engine=needs, values=values)
