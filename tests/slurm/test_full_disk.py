"""A disk that fills up. It is here because, like the cluster, it takes root."""

import shlex
import shutil

import pytest

from recipes.stored.checkpoints import checkpoints_of
from tests.helpers import recipe_of, run, script
from tests.ranks import on_ranks, trained, trained_in


def on_a_small_disk(folder, recipe, size):
    """A real file system that fills up, in a mount namespace of this process's own."""
    import ctypes
    import subprocess

    from recipes.backend.train import train

    assert ctypes.CDLL(None).unshare(0x20000) == 0, "a mount namespace takes root"
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", folder / "disk"], check=True)
    with pytest.raises(Exception) as raised:
        train(recipe, folder / "disk", lambda metrics: None)
    shutil.copytree(folder / "disk", folder / "copy")
    return str(raised.value), raised.value.__notes__


def test_a_full_disk_is_named_and_leaves_the_earlier_checkpoint_whole(tmp_path):
    options = {"max_steps": 4, "num_gpus": 1}
    recipe = recipe_of("llm", **options, save_every=1, keep_last=1)
    (tmp_path / "disk").mkdir()
    room = 18 * recipe.estimate().parameters  # a checkpoint takes 12 bytes for each
    ((message, notes),) = on_ranks(1, on_a_small_disk, tmp_path, recipe, room)
    assert "cannot save step 2" in message and "No space left on device; free some space" in message
    assert notes == [f"the last good checkpoint is {tmp_path}/disk/checkpoints/step-000001"]
    assert [each.step for each in checkpoints_of(tmp_path / "copy")] == [1]
    resumed = trained_in(tmp_path / "next", recipe_of("llm", **options, resume=tmp_path / "copy"))
    assert resumed.losses == trained(recipe_of("llm", **options)).losses[1:]


def test_the_launcher_ends_with_the_error(tmp_path):
    flags = ["--gpu", "cpu", "--num-gpus", 1, "--max-steps", 10**6, "--save-minutes", 0.03, "--json"]
    line = f"""
        mkdir runs && mount -t tmpfs -o size=20M tmpfs runs
        (
            until compgen -G 'runs/*/checkpoints/*/checkpoint.json'; do sleep 0.1; done
            while :; do cat /dev/zero >>runs/filler; sleep 0.05; done
        ) >/dev/null 2>&1 &
        trap "kill $!" EXIT
        {shlex.join(script("llm", *flags))}
    """
    outcome = run("unshare", "--mount", "bash", "-c", line, cwd=tmp_path)
    assert (outcome.status, outcome.json["state"]) == (1, "failed"), outcome.stderr
    assert "No space left on device" in outcome.json["error"]["message"] and "to resume" in outcome.stderr
