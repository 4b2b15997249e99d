"""Published weights in and a model out, through the real commands."""

import contextlib
import io
import os
import re
import shlex
import shutil
import sys
from glob import glob

import pytest

from launchers import RunFolder
from perf_scripts.planning.parser import parse
from perf_scripts.planning.verdict import judge
from recipes.spec.family import find_family
from tests.helpers import ROOT, call, run
from tests.ranks import on_ranks, train_in


def test_smollm2_starts_at_transformers_loss_and_exports_what_it_learns(tmp_path):
    variables = os.environ | {"PYTHONPATH": str(ROOT)}
    outcome = run(sys.executable, ROOT / "examples" / "finetune_smollm2.py", cwd=tmp_path, env=variables)
    shutil.rmtree(tmp_path / "runs", ignore_errors=True)  # 2 GB
    assert outcome.status == 0, outcome.stderr[-3000:]
    published, first_step, exported = (float(line.split()[-1]) for line in outcome.stdout.splitlines())
    assert first_step == pytest.approx(published, abs=1e-4) and exported < 0.7 * published
    assert "FSDP, double buffering" in outcome.stderr


def follow_the_walk_through():
    """Each rank of these tests has imported NeMo already, so this one is the worker that the command would start."""
    page = (ROOT / "docs" / "fine-tuning.md").read_text()
    commands, program = (re.search(f"```{kind}\n(.*?)```", page, re.DOTALL)[1] for kind in ("sh", "python"))
    (_, *train), (_, *export) = map(shlex.split, commands.replace("\\\n", "").splitlines())
    os.symlink(ROOT / "examples", "examples")
    verdict = judge(family := find_family(train[0]), parse(family, train[1:]))
    assert not verdict.faults
    steps = train_in(RunFolder.create(verdict.recipe, verdict.launch.log_dir).path, verdict.recipe).steps
    assert call(export[0], *glob(export[1]), *export[2:]).status == 0
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(program)
    return [step["val_loss"] for step in steps if "val_loss" in step], printed.getvalue()


def test_the_walk_through_ends_in_the_answer_that_was_taught():
    ((losses, reply),) = on_ranks(1, follow_the_walk_through)
    assert losses[-1] < losses[0] / 2 and reply == "A grey parrot.\n"
