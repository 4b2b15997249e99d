"""The scripts, end to end: nemo-run, torchrun and real workers."""

import json
import math
import os
import re
from contextlib import closing
from pathlib import Path

import pytest

from launchers import RunFolder
from launchers.forks import Forks
from recipes import Recipe
from recipes.stored.plans import plan_from_json
from tests.helpers import FAMILIES, ROOT, recipe_of, run, script
from tests.ranks import trained

SECRET = "hf_not0a0real0token"


def test_the_main_job(tmp_path, photos):
    log_dir = tmp_path / "it's $HOME `id` ${app_id} 100% é"
    (tmp_path / "recipes.py").write_text("raise SystemExit('the working folder was imported')")
    variables = os.environ | {"HF_TOKEN": SECRET, "NCCL_SECRET_KEY": SECRET, "NCCL_DEBUG": "WARN"}
    command = script("flux", "--fsdp-double-buffer", "--data", photos, "--json", "--log-dir", log_dir)
    outcome = run(*command, cwd=tmp_path, env=variables)
    report = outcome.json
    assert (outcome.status, report["state"], report["synthetic_data"]) == (0, "succeeded", False)
    assert report["effective"]["fsdp"] is report["effective"]["fsdp_double_buffer"] is True
    assert report["losses"] == pytest.approx(trained(recipe_of("flux", data=photos, num_gpus=1)).losses, rel=1e-4)

    assert outcome.stderr.startswith("flux tiny on 2 CPU ranks") and "step 20/20" in outcome.stderr
    assert "[NeMo" not in outcome.stderr and "Warning" not in outcome.stderr
    assert len([line for line in outcome.stderr.splitlines() if not line.startswith("  step ")]) < 50

    folder = Path(report["run_dir"])
    assert folder.parent == log_dir
    assert json.loads((folder / "plan.json").read_text()) == report["plan"]
    assert json.loads((folder / "result.json").read_text())["losses"] == report["losses"]
    assert len((folder / "metrics.jsonl").read_text().splitlines()) == 20
    assert sorted(path.name for path in (folder / "logs").iterdir()) == ["rank-0.log", "rank-1.log"]
    environment = json.loads((folder / "environment.json").read_text())
    assert (environment["packages"]["megatron-core"], environment["variables"]["NCCL_DEBUG"]) == ("0.15.3", "WARN")
    written = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
    assert SECRET.encode() not in written and SECRET not in outcome.stdout + outcome.stderr


@pytest.fixture(scope="module")
def forks(tmp_path_factory):
    with closing(Forks(tmp_path_factory.mktemp("forks") / "server.log")) as forks:
        yield forks


@pytest.mark.parametrize("family", [family.name for family in FAMILIES if family.name != "flux"])
def test_every_other_script_plans_a_twin_that_the_worker_trains(tmp_path, monkeypatch, forks, family):
    """From the plan on, all scripts launch as FLUX's does. These workers are forked, to import NeMo once."""
    monkeypatch.delenv("PYTEST_CURRENT_TEST")  # each environment has a server of its own
    flags = ["--model", "tiny", "--fsdp-double-buffer", "--max-steps", 2, "--dry-run", "--json"]
    outcome = run(*script(family, *flags), cwd=tmp_path)
    assert outcome.status == 0 and outcome.json["synthetic_data"] and "synthetic batches" in outcome.stderr
    report = forks.run(RunFolder.create(Recipe.of(plan_from_json(outcome.json["plan"], Path())), tmp_path))
    assert (report["state"], report["effective"]["fsdp_double_buffer"]) == ("succeeded", True)
    assert len(report["losses"]) == 2 and all(map(math.isfinite, report["losses"]))


def test_a_rehearsal_of_a_full_preset_without_double_buffering(tmp_path):
    flags = "--model flux-dev --gpu h200 --num-gpus 16 --no-fsdp --nccl-ub --max-steps 2 --rehearse --json"
    outcome = run(*script("flux", *flags.split()), cwd=tmp_path)
    report, live = outcome.json, outcome.json["effective"]
    assert (outcome.status, report["plan"]["model"], report["rehearsed"]["model"]) == (0, "tiny", "flux-dev")
    assert (live["fsdp"], live["fsdp_double_buffer"], live["precision"], live["device"]) == (
        False,
        False,
        "bf16",
        "cpu",
    )
    assert report["plan"]["sharding"]["nccl_ub"] and any("--nccl-ub" in item for item in report["not_exercised"])


@pytest.mark.parametrize("example", sorted(path.name for path in (ROOT / "examples").glob("own_*.py")))
def test_an_example_trains_as_one_rank_does(tmp_path, example):
    variables = os.environ | {"NEMORUN_HOME": str(tmp_path), "PYTHONPATH": str(ROOT)}
    outcome = run(script("flux")[0], ROOT / "examples" / example, cwd=tmp_path, env=variables)
    assert outcome.status == 0, outcome.stderr[-3000:]
    losses = [*map(float, re.findall(r"step \d+: loss (\d\.\d+)", outcome.stdout + outcome.stderr))]
    assert losses == pytest.approx(trained(recipe_of("flux", num_gpus=1, max_steps=5)).losses, rel=1e-4)
