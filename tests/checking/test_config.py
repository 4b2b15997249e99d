import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from perf_scripts.planning.config import option_keys
from tests.helpers import FAMILIES, PRESETS, call, dry_run

CONFIG = """model: flux-dev
num_gpus: 16
nccl-ub: no
optimizer:
  lr: 1e-4
  weight_decay: .5
sharding:
  fsdp_double_buffer: yes
"""
FLAGS = "flux --model flux-dev --num-gpus 16 --no-nccl-ub --lr 0.0001 --weight-decay 0.5 --fsdp-double-buffer"


@pytest.fixture
def with_config(tmp_path):
    def call_with(content, line="flux", *more):
        (tmp_path / "a.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return dry_run(line, "--config", tmp_path / "a.yaml", *more)

    return call_with


def values(outcome):
    assert outcome.json["faults"] == []
    return {name: value for name, value in outcome.json["plan"].items() if name != "origins"}


@pytest.mark.parametrize(
    "content",
    [
        CONFIG,
        CONFIG.replace("\n", "\r\n").encode("utf-8-sig"),
        CONFIG.encode("utf-16"),
        CONFIG.upper(),
        CONFIG.replace("  ", "\t").replace(": ", ":\t"),
        CONFIG.replace(" ", "\xa0"),
        "---\n# a comment\n" + CONFIG.replace("16", "'16'").replace("no\n", "Off\n") + "data:\nseed:\n",
        CONFIG.replace("sharding:\n  fsdp_double_buffer: yes", "use_fsdp_double_buffer: t").replace("16", "1.6e1"),
        '{\n\t"model": "flux-dev", "hardware": {"num_gpus": 16}, "lr": 1e-4, '
        '"weight_decay": 0.5,\n\t"fsdp_double_buffer": true}',
    ],
    ids=["plain", "bom-crlf", "utf-16", "upper", "tabs", "no-break-spaces", "quoted", "nemo", "json"],
)
def test_a_config_means_what_the_flags_do(with_config, content):
    assert values(with_config(content)) == values(dry_run(FLAGS))


def test_flags_win_and_each_value_names_its_origin(with_config):
    outcome = with_config(CONFIG, "flux --num-gpus 32 --set optimizer.lr=2e-4")
    plan = outcome.json["plan"]
    assert (plan["hardware"]["num_gpus"], plan["optimizer"]["lr"], plan["optimizer"]["weight_decay"]) == (32, 2e-4, 0.5)
    shown = [" ".join(line.split()) for line in outcome.stderr.splitlines()]
    assert "--num-gpus 32 given preset: 8" in shown
    assert "--weight-decay 0.5 given in a.yaml preset: 0.0" in shown
    assert "--global-batch-size 256 implied by the layout preset: 64" in shown


def test_all_faults_of_a_file_are_listed(with_config):
    outcome = with_config("lr: 1\noptimizer:\n  lr: 2\n  wieght_decay: 1\ntp: [1]\nfamily: llm\nseed: 1,5\n")
    assert outcome.rules == ["config", "repeated", "unknown-option", "value", "value"]
    assert "did you mean optimizer.weight_decay?" in outcome.stderr


@pytest.mark.parametrize(
    ("content", "detail"),
    [
        ("lr: 1\nlr: 2", "line 2: lr is given twice"),
        ("lr = 1", "not a mapping"),
        ("# nothing\n", "holds no settings"),
        ("a: [", "not valid YAML"),
        ("a: 1\n---\nb: 2", "not valid YAML"),
        ("a: " + "[" * 5000, "more than 8 levels"),
        ("a: &a [*a]", "more than 8 levels"),
        ("#" * 2**21, "larger than the limit"),
        (b"abc\x00\x01", "not text"),
    ],
    ids=range(9),
)
def test_a_broken_file_is_named(with_config, content, detail):
    outcome = with_config(content)
    assert outcome.status == 2 and detail in outcome.stderr


@pytest.mark.parametrize(("family", "model"), PRESETS)
def test_a_saved_plan_runs_again(with_config, family, model):
    first = dry_run(f"{family} --model {model} --nccl-ub --seed 7 --finetune lora")
    assert values(with_config(json.dumps(first.json["plan"]), family)) == values(first)


def test_a_saved_plan_follows_flags_and_edits(with_config):
    plan = dry_run("llm --model llama3-8b --seed 7").json["plan"]
    plan["optimizer"]["clip_grad"] = 0.5
    changed = with_config(json.dumps(plan), "llm --num-gpus 16").json["plan"]
    assert (changed["training"]["seed"], changed["optimizer"]["clip_grad"]) == (7, 0.5)
    assert changed["batch"]["global_batch_size"] == 256
    assert with_config(json.dumps(plan), "flux").rules == ["config"]
    plan["architecture"]["text"]["layers"] = 2
    assert with_config(json.dumps(plan), "llm").rules == ["config"]


def test_set_reaches_every_field_of_a_plan():
    for family in FAMILIES:
        plan = dry_run(f"{family.name} --model tiny").json["plan"]
        assert {f"{part}.{name}" for part in family.parts for name in plan[part]} <= set(option_keys(family))
    assert dry_run("flux --set lr=1 --lr 2 --set nothing").rules == ["repeated", "unknown-option"]


def test_a_profile_turns_slurm_on_and_yields_to_flags(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (folder := tmp_path / "megarecipes" / "clusters").mkdir(parents=True)
    (folder / "big.yaml").write_text(
        "account: 007\npartition: no\ntime_limit: 4:00:00\ngpu: h200\nsbatch: {mem: 0, exclusive: }"
    )
    report = dry_run("flux --cluster big -p other").json
    expected = ["--account=007", "--partition=other", "--time=4:00:00", "--mem=0", "--exclusive"]
    assert {f"#SBATCH {line}" for line in expected} <= set(report["sbatch"].splitlines())
    assert report["plan"]["hardware"]["gpu"] == "h200"
    assert (dry_run("flux --cluster big --launcher local").json["sbatch"], dry_run("flux --cluster bog").status) == (
        None,
        2,
    )


KEYS = st.sampled_from([*option_keys(FAMILIES[0]), "model", "family", "version", "architecture", "optimizer", "data"])
SCALARS = st.sampled_from([0, -1, 2, 1e400, 10**30, None, True, "", "no", "é"]) | st.text(max_size=5)
TREES = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3))


@settings(max_examples=300)
@given(st.dictionaries(KEYS, TREES, max_size=4).map(json.dumps) | st.text(":- \n[]{}&*a!lr1é'", max_size=20))
def test_any_file_gives_a_verdict(tmp_path_factory, content):
    path = tmp_path_factory.getbasetemp() / "any.yaml"
    path.write_text(content)
    outcome = call(FAMILIES[0].name, "--config", path, "--dry-run", "--json")
    assert outcome.status == (2 if outcome.json["faults"] else 0)
