"""An export is used again only if it is of the checkpoint that was named, and one that is cut off leaves nothing."""

import os
import shutil
import signal
import sys
from pathlib import Path
from unittest import mock

import pytest

from recipes.stored.checkpoints import last_checkpoint
from tests.helpers import call, recipe_of
from tests.ranks import on_ranks, trained_in


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    folders = [tmp_path_factory.mktemp("run") for _ in range(2)]
    for seed, folder in enumerate(folders):
        trained_in(folder, recipe_of("llm", seed=seed, max_steps=1, num_gpus=1, save=True))
    return [last_checkpoint(folder).path for folder in folders]


def exported_in_turn(checkpoints, copy):
    def weights():
        file = Path(call("export", copy, "--json").json["output"], "model.safetensors")
        return file, file.stat().st_mtime_ns, file.read_bytes()

    shutil.copytree(checkpoints[0], copy)
    first = weights()
    assert weights() == first
    shutil.rmtree(copy)
    shutil.copytree(checkpoints[1], copy)
    second = weights()
    assert second[2] != first[2] == first[0].read_bytes()
    second[0].unlink()
    assert weights()[2] == second[2]


def test_an_export_is_not_taken_by_its_name(tmp_path, checkpoints):
    on_ranks(1, exported_in_turn, checkpoints, tmp_path / "kept")


def terminated_while_exporting(checkpoint, output):
    from perf_scripts.cli.main import console
    from recipes.backend.hf import export

    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    sys.argv = ["megarecipes", "export", str(checkpoint), "--output", str(output)]
    with (
        mock.patch.object(export, "write_tensors", lambda *_: os.kill(os.getpid(), signal.SIGTERM)),
        pytest.raises(SystemExit) as stop,
    ):
        console()
    return stop.value.code


def test_sigterm_leaves_no_draft(tmp_path, checkpoints):
    assert on_ranks(1, terminated_while_exporting, checkpoints[0], tmp_path / "model") == [130]
    assert list(tmp_path.iterdir()) == []
