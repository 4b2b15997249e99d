"""The reserve's parts, the record of measured peaks, and where `--trace` is refused."""

import json
import shutil
import sys

import pytest

from launchers import trace
from launchers.peaks import note_launch
from launchers.run_folder import RunFolder
from launchers.slurm.cluster import Cluster
from perf_scripts.sizing.observations import from_runs
from recipes.spec.accelerators import EMULATOR
from tests.helpers import call, dry_run, recipe_of
from tests.runs import stored_run

LINE = "llm --model smollm2-135m --gpu h100"


def test_the_reserve_follows_the_layout():
    alone, node, split = (
        recipe_of("llm", "llama3-8b", finetune="lora", cp=1, **layout).estimate()
        for layout in ({"num_gpus": 1}, {}, {"tp": 2, "pp": 2})
    )
    assert 0 == alone.reserve.nccl < node.reserve.nccl < split.reserve.nccl
    assert sum(vars(node.reserve).values()) == node.bytes.reserve
    assert recipe_of("llm").estimate().bytes.reserve == 0


@pytest.fixture
def launched(tmp_path, monkeypatch):
    """Notes a launch, whose run then reports this multiple of its estimate. No GPU has measured these."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def launch(factor, gpu="h100", cluster=None):
        recipe = recipe_of("llm", "smollm2-135m", gpu=gpu)
        folder = RunFolder.create(recipe, tmp_path / "runs")
        note_launch(recipe, folder, cluster)
        if factor:
            folder.finish("succeeded", effective={"peak_bytes": round(factor * recipe.estimate().peak_bytes)})
        return folder

    return launch


def test_a_later_estimate_says_how_far_off_this_sites_earlier_ones_were(launched, tmp_path):
    assert dry_run(LINE).json["earlier_peaks"] == []
    launched(1.25), launched(0.8), launched(None), launched(2, gpu="a100"), launched(2, cluster=Cluster())
    said = "in 2 earlier runs on h100 here, the estimate was 20.0% too low to 25.0% too high"
    assert said in dry_run(LINE).stderr
    shutil.rmtree(tmp_path / "runs")
    assert len(dry_run(LINE).json["earlier_peaks"]) == 2


@pytest.mark.parametrize("content", [b"", b"[]", b'{"version": 1}', json.dumps({"version": 2}).encode()])
def test_a_record_that_cannot_be_used_stops_nothing(launched, tmp_path, content):
    launched(1.25)
    (file,) = (tmp_path / "cache").rglob("*.json")
    file.write_bytes(content)
    assert dry_run(LINE).json["earlier_peaks"] == []


@pytest.mark.parametrize(
    ("line", "said"),
    [
        (f"{LINE} --precision fp8", "--trace runs the plan here, and --precision fp8 needs Transformer Engine"),
        ("llm --model tiny --ab fsdp", "--trace is for one plan"),
        ("sweep llm --model tiny --vary lr=0.1,0.2", "--trace is for one plan"),
    ],
)
def test_a_trace_is_refused_where_it_could_not_take_effect(line, said):
    outcome = call(*line.split(), "--trace", "--dry-run")
    assert outcome.status == 2 and said in outcome.stderr


def test_a_trace_that_dies_is_a_refusal_and_leaves_no_run(tmp_path, monkeypatch):
    python = tmp_path / "python"
    python.write_text(f"#!{sys.executable}\nraise SystemExit('no such module')")
    python.chmod(0o755)
    monkeypatch.setattr(trace, "worker_python", lambda: str(python))
    outcome = call("llm", "--model", "tiny", "--trace", "--log-dir", tmp_path / "runs")
    assert outcome.status == 2 and "no such module" in outcome.stderr and not (tmp_path / "runs").exists()


def test_a_command_that_is_said_to_pass_can_be_traced():
    outcome = dry_run("llm --model smollm2-135m --precision fp8 --global-batch-size 50 --trace")
    assert outcome.rules == ["global-batch", "trace"] and "--trace" not in outcome.json["command"]


@pytest.mark.parametrize(
    ("line", "is_remote", "said"),
    [
        ("llm tiny", False, "was traced with --gpu h100"),
        ("llm llama3-8b", True, "files are on the cluster"),
        ("llm llama3-8b", False, "the tokenizer is not in the cache"),
    ],
)
def test_what_cannot_be_traced_as_it_is_is_named(text, tmp_path, monkeypatch, line, is_remote, said):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    recipe, differences = trace.traceable(recipe_of(*line.split(), data=text), is_remote)
    assert recipe.hardware.gpu == "h100" and len(differences) == 1 and said in differences[0]
    assert (recipe.data.path is None) == ("synthetic" in differences[0])


def test_an_emulated_run_is_no_record_and_no_reading(tmp_path, monkeypatch):
    recipe = recipe_of("llm", gpu="h100")
    for is_emulated in (False, True):
        stored_run(tmp_path / "runs", [1.0], recipe, peak=10**9 + is_emulated, environment={"emulated": is_emulated})
    assert [each.bytes for each in from_runs(tmp_path / "runs", None, recipe)] == [10**9]
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv(EMULATOR, "1")
    note_launch(recipe, stored_run(tmp_path / "runs", [1.0], recipe), None)
    assert not (tmp_path / "cache").exists()
