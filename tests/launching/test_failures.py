import json
import re
import shlex
import shutil
import signal
import subprocess
import time

import psutil
import pytest
from PIL import Image

from launchers import RunFolder
from recipes.stored.checkpoints import last_checkpoint
from tests.helpers import call, recipe_of, run, script
from tests.ranks import trained


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def alive(processes):
    return [p for p in processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]


@pytest.fixture(scope="module")
def endless(tmp_path_factory):
    """Four runs that start at once in one log folder, and are all training. Each test ends one of them."""
    log_dir = tmp_path_factory.mktemp("runs")
    command = script("llm", "--gpu", "cpu", "--max-steps", 1_000_000, "--save", "--json", "--log-dir", log_dir)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    ranks = {"interrupted": 2, "interrupted twice": 1, "rank killed": 2, "launcher killed": 1}
    runs = {name: psutil.Popen([*command, "--num-gpus", str(n), "--label", name], **pipes) for name, n in ranks.items()}
    started = list(runs.values())
    try:
        wait_until(lambda: len(list(log_dir.glob("*/metrics.jsonl"))) == len(runs) or len(alive(started)) < len(runs))
        folders = {RunFolder(path).label()["name"]: path for path in log_dir.iterdir()}
        families = {name: launcher.children(recursive=True) for name, launcher in runs.items()}
        started += [process for family in families.values() for process in family]
        assert [len(families[name]) for name in ranks] == [count + 1 for count in ranks.values()]  # with torchrun
        yield {name: (runs[name], families[name], folders[name]) for name in runs}
    finally:
        for process in alive(started):
            process.kill()


def test_ctrl_c_saves_and_leaves_no_process_behind(endless):
    launcher, family, folder = endless["interrupted"]
    while not (first := launcher.stderr.readline()).lstrip().startswith("step "):
        assert first
    launcher.send_signal(signal.SIGINT)
    stdout, stderr = launcher.communicate(timeout=60)
    report = json.loads(stdout)
    assert (launcher.returncode, report["state"], alive(family)) == (130, "interrupted", [])
    assert last_checkpoint(folder).step == len(report["losses"]) and "Traceback" not in stderr
    assert re.search(r"step +1/1000000  loss \S+  lr 1.00e-03  grad norm \S+  \S+ s  \S+ tokens/s \(CPU\)", first)
    command = shlex.split(re.search("to resume +megarecipes (.*)", stderr)[1])
    resumed = call(*command, "--dry-run", "--json")
    assert (resumed.status, resumed.json["plan"]["saving"]["resume"]) == (0, str(folder))
    assert f"--log-dir={folder.parent}" in command


def test_a_second_ctrl_c_does_not_wait_for_a_step_that_hangs(endless):
    launcher, family, _ = endless["interrupted twice"]
    next(process for process in family if process.environ().get("RANK") == "0").suspend()
    launcher.send_signal(signal.SIGTERM)
    while "Ctrl-C again stops at once" not in (line := launcher.stderr.readline()):
        assert line
    launcher.send_signal(signal.SIGINT)
    stdout, stderr = launcher.communicate(timeout=30)
    assert (launcher.returncode, json.loads(stdout)["checkpoint"], alive(family)) == (130, None, [])
    assert "nothing was saved" in stderr


def test_a_killed_rank_is_named(endless):
    launcher, family, _ = endless["rank killed"]
    next(process for process in family if process.environ().get("RANK") == "1").kill()
    stdout, stderr = launcher.communicate(timeout=90)
    report = json.loads(stdout)
    assert (launcher.returncode, report["state"], report["error"]["rank"], alive(family)) == (1, "failed", 1, [])
    assert "killed by SIGKILL" in stderr and "rank-1.log" in stderr


def test_workers_save_and_stop_when_their_launcher_is_killed(endless):
    launcher, family, folder = endless["launcher killed"]
    launcher.kill()
    wait_until(lambda: not alive(family), seconds=30)
    assert last_checkpoint(folder).step == len(RunFolder(folder).steps())


def test_a_ranks_error_is_shown_with_its_log(tmp_path, photos):
    data = shutil.copytree(photos, tmp_path / "data")
    # Without the check of each file, only the rank that draws this image finds that the pixels are missing.
    Image.open(data / "rocket.png").save(data / "rocket.jpg")
    (data / "rocket.png").unlink()
    (data / "rocket.jpg").write_bytes((data / "rocket.jpg").read_bytes()[:900])
    outcome = run(*script("flux", "--data", data, "--no-data-check", "--json"), cwd=tmp_path)
    error = outcome.json["error"]
    assert (outcome.status, outcome.json["state"]) == (1, "failed")
    assert f"cannot decode {data / 'rocket.jpg'}" in error["message"] and error["message"] in outcome.stderr
    assert error["log"].endswith(f"rank-{error['rank']}.log") and error["log"] in outcome.stderr


def test_a_loss_that_is_not_finite_stops_the_run():
    with pytest.raises(AssertionError, match=r"FloatingPointError: step \d+ has loss"):
        trained(recipe_of("flux", num_gpus=1, lr=1000, clip_grad=0))
