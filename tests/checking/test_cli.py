import os
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launchers import machine
from perf_scripts.cli.reference import reference
from perf_scripts.planning.parser import all_options
from recipes.checks import warnings_of
from tests.helpers import FAMILIES, FULL_PRESETS, PRESETS, ROOT, call, dry_run, recipe_of, run, script


@pytest.mark.parametrize(("family", "model"), FULL_PRESETS)
def test_every_preset_passes_with_its_default_layout(family, model):
    outcome = dry_run(f"{family} --model {model}")
    assert (outcome.status, outcome.json["faults"], outcome.json["plan"]["model"]) == (0, [], model)
    assert outcome.json["estimate"]["parameters"] > 10**8 < outcome.json["estimate"]["peak_bytes"]


@pytest.mark.parametrize("finetune", ["none", "full", "lora"])
@pytest.mark.parametrize(("family", "model"), FULL_PRESETS)
def test_no_preset_warns_of_its_own_memory(family, model, finetune):
    assert "little-room" not in [each.rule for each in warnings_of(recipe_of(family, model, finetune=finetune))]


@pytest.mark.parametrize(
    ("line", "count", "per_node"),
    [
        ("diffusion --model wan-1.3b --cp 3", 6, 6),
        ("vlm --model qwen25vl-7b --pp 7", 7, 7),
        ("vlm --model qwen25vl-7b --pp 14", 56, 8),
        ("llm --model llama3-70b --pp 5", 80, 8),
        ("llm --model llama3-8b --gpus-per-node 6", 12, 6),
        ("diffusion --model wan-1.3b --cp 3 --gpu gb200", 12, 4),
    ],
)
def test_the_number_of_gpus_follows_the_layout(line, count, per_node):
    report = dry_run(line).json
    hardware = report["plan"]["hardware"]
    assert (report["faults"], hardware["num_gpus"], hardware["gpus_per_node"]) == ([], count, per_node)


def test_list_shows_every_preset():
    rows = [tuple(line.split()[:2]) for line in call("list").stdout.splitlines()[1:]]
    assert rows == PRESETS


def test_with_no_gpu_and_no_model_the_first_line_says_what_was_chosen():
    first, *rest = call("flux", "--dry-run").stdout.splitlines()
    assert first == "flux tiny on 2 CPU ranks (no --model was given, and no GPU was found)"
    assert any("synthetic" in line for line in rest)


def test_a_refusal_lists_all_kinds_of_fault_and_leaves_nothing_behind(tmp_path):
    line = "flux --sed 3 --lr fast --fsdp --no-fsdp --global-batch-size 3 --json --log-dir"
    outcome = call(*line.split(), tmp_path / "runs")
    assert (outcome.status, outcome.json["state"]) == (2, "refused")
    assert outcome.rules == ["global-batch", "repeated", "usage", "value"]
    assert "did you mean --seed?" in outcome.stderr
    assert list(tmp_path.iterdir()) == []


def test_a_refused_value_causes_no_fault_of_its_default():
    assert dry_run("llm --model llama3-8b --num-gpus 0 --tp 4 --pp 4").rules == ["value"]


def test_a_plan_for_gpus_is_refused_where_there_are_none():
    outcome = call("flux", "--model", "flux-dev", "--json")
    assert (outcome.status, outcome.rules) == (2, ["machine"])
    assert "--rehearse" in outcome.json["faults"][0]["fix"]


def test_a_rehearsal_checks_the_full_plan_first():
    assert dry_run("flux --model flux-dev --rehearse --num-gpus 12").rules == ["nodes"]


def test_a_log_dir_that_is_a_file_is_refused(tmp_path):
    (tmp_path / "file").touch()
    assert call("flux", "--json", "--log-dir", tmp_path / "file").rules == ["log-dir"]


@pytest.mark.parametrize("flag", ["--help", "--dry-run"])
@pytest.mark.parametrize("family", [family.name for family in FAMILIES])
def test_checking_imports_nothing_heavy(family, flag):
    python, *rest = script(family, "--fsdp-double-buffer", "--launcher", "slurm", flag)
    outcome = run(python, "-X", "importtime", *rest)
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in outcome.stderr.splitlines()}
    assert outcome.status == 0 and "recipes" in imported
    assert not imported & {"torch", "nemo", "nemo_run", "megatron", "numpy"}


def test_without_the_stack_checking_works_and_training_says_what_to_install():
    python, *rest = script("flux", "--json")
    assert run(python, "-S", *rest, "--dry-run").status == 0
    outcome = run(python, "-S", *rest)
    assert (outcome.status, outcome.rules) == (2, ["nemo-run", "stack", "stack"])
    doctor = run(python, "-S", "-m", "perf_scripts", "doctor", cwd=ROOT)
    assert doctor.status == 2 and "megatron-core 0.15.3 (found none)" in doctor.stderr


def test_a_rehearsal_lists_what_only_gpus_can_do():
    report = dry_run("llm --model llama3-70b --precision fp8 --cuda-graphs --sharp --rehearse").json
    assert {"--precision fp8", "--cuda-graphs", "--sharp"} <= set(report["not_exercised"])
    assert (report["faults"], report["plan"]["training"]["precision"]) == ([], "bf16")


AWKWARD = st.sampled_from(
    ["0", "-1", "1", "2", "3", "1024", "131072", "2147483647", "9" * 5000, "", " ", "nan", "1e400"]
)


@settings(max_examples=400)
@given(st.data())
def test_any_value_gives_a_verdict(data):
    family = data.draw(st.sampled_from(FAMILIES))
    flags = [option.flag for option in all_options(family).values()] + ["--model", "--set", "--config", "--cluster"]
    pairs = data.draw(st.lists(st.tuples(st.sampled_from(flags), AWKWARD | AWKWARD | st.text(max_size=8)), max_size=4))
    model = data.draw(st.sampled_from(family.presets)).name
    extra = data.draw(st.sampled_from(["", "--rehearse"]))
    outcome = dry_run(f"{family.name} --model {model} {extra}", *(f"{flag}={value}" for flag, value in pairs))
    assert outcome.status == (2 if outcome.json["faults"] else 0)


@pytest.fixture
def gpus(tmp_path, monkeypatch):
    """Puts an nvidia-smi on the path that lists these GPUs, in the format of the real one."""

    def install(count, name="NVIDIA H100 80GB HBM3", mib=81559):
        rows = "".join(f"{index}, GPU-{index}abc, {name}, {mib}\n" for index in range(count))
        tool = tmp_path / "nvidia-smi"
        tool.write_text(f"#!{sys.executable}\nprint({rows!r}, end='')\n")
        tool.chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        machine.local_gpus.cache_clear()

    return install


def hardware_and_model(line):
    plan = dry_run(line).json["plan"]
    return plan["hardware"]["gpu"], plan["hardware"]["num_gpus"], plan["model"]


def test_the_largest_preset_that_fits_the_gpus_is_chosen(gpus):
    gpus(8)
    assert hardware_and_model("flux") == ("h100", 8, "flux-dev")
    assert hardware_and_model("flux --gpu cpu") == ("cpu", 2, "tiny")
    gpus(1, "NVIDIA GeForce RTX 4090", 24564)
    assert hardware_and_model("flux --fsdp-double-buffer") == ("rtx-4090", 1, "tiny")


@pytest.mark.parametrize(
    ("name", "kind", "earlier"),
    [
        ("NVIDIA A100-SXM4-40GB", "a100-40gb", "a100"),
        ("NVIDIA A100-SXM4-80GB", "a100", "a100"),
        ("NVIDIA H100 PCIe", "h100-pcie", "h100"),
        ("NVIDIA H100 NVL", "h100-nvl", "h100"),
        ("NVIDIA GH200 480GB", "gh200", "nvidia-gh200-480gb"),
        ("NVIDIA L4", "l4", "nvidia-l4"),
        ("NVIDIA L40S", "l40s", "nvidia-l40s"),
        ("NVIDIA L40", "nvidia-l40", "nvidia-l40"),
        ("NVIDIA A10", "a10", "nvidia-a10"),
        ("NVIDIA GeForce RTX 5090", "rtx-5090", "nvidia-geforce-rtx-5090"),
        ("NVIDIA RTX 6000 Ada Generation", "rtx-6000-ada", "nvidia-rtx-6000-ada-generation"),
        ("NVIDIA RTX PRO 6000 Blackwell", "rtx-pro-6000", "nvidia-rtx-pro-6000-blackwell"),
    ],
)
def test_a_card_is_known_by_its_drivers_name_and_still_takes_plans_under_its_earlier_one(gpus, name, kind, earlier):
    gpus(2, name)
    assert hardware_and_model("llm --model tiny") == (kind, 2, "tiny")
    report = dry_run(f"llm --model tiny --num-gpus 2 --gpu {earlier}").json
    assert report["faults"] == report["warnings"] == []


def test_a_layout_takes_as_many_of_the_machines_gpus_as_it_can_use(gpus):
    gpus(8)
    report = dry_run("diffusion --model wan-1.3b --cp 3").json
    assert (report["faults"], report["plan"]["hardware"]["num_gpus"]) == ([], 6)
    assert [each["rule"] for each in report["warnings"]] == ["idle-gpus"]


@pytest.mark.parametrize(("visible", "count"), [("3,1", 2), ("0,9,1", 1), ("GPU-2a", 1), ("-1", 0)])
def test_only_visible_gpus_count(gpus, monkeypatch, visible, count):
    gpus(4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert len(machine.local_gpus()) == count


def test_more_or_other_gpus_than_the_machine_has_are_refused(gpus):
    gpus(2)
    assert call("flux", "--model", "tiny", "--num-gpus", "4", "--json").rules == ["machine"]
    assert call("flux", "--model", "tiny", "--gpu", "b200", "--json").rules == ["machine"]


def test_the_reference_is_current():
    assert (ROOT / "docs" / "reference.md").read_text() == reference(), "run python -m perf_scripts.cli.reference"


@pytest.mark.parametrize(("family", "model"), [("flux", "flux-dev"), ("diffusion", "wan-14b"), ("llm", "llama3-8b")])
def test_a_newer_and_larger_preset_does_not_take_the_place_of_the_default(family, model):
    assert dry_run(family, "--gpu", "h200", "--num-gpus", 8).json["plan"]["model"] == model
