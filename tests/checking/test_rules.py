"""Each rule fires on a command line that breaks it, and the fix that it prints clears the fault."""

import pkgutil
import re
from importlib import import_module

import pytest

from recipes.spec.rules import RULES
from tests.checking import rule_cases
from tests.helpers import H100_BYTES, dry_run

CASES = [import_module(f"{rule_cases.__name__}.{each.name}") for each in pkgutil.iter_modules(rule_cases.__path__)]
BROKEN, UNWISE, ENVIRONMENT, ON_FILES = (
    [case for module in CASES for case in getattr(module, kind, [])]
    for kind in ("BROKEN", "UNWISE", "ENVIRONMENT", "ON_FILES")
)


def with_fix(line, fix):
    """The command line with the fix's first suggestion in place of what it said about that flag."""
    drop, name, value = re.search(
        r"(drop )?--([a-z8-]+)(?: (?!to |would )([\w.]+(?:,[a-z]+)*(?:-\w+)*))?", fix
    ).groups()
    stem = name.removeprefix("no-")
    rest = re.sub(rf" --(no-)?{stem}(?![\w-])( (?!--)\S+)?", "", line)
    return rest if drop else f"{rest} --{name} {value or ''}"


@pytest.mark.parametrize(("rule", "line", "detail"), BROKEN)
def test_a_fault_is_refused_and_its_fix_clears_it(rule, line, detail):
    outcome = dry_run(line)
    assert outcome.status == 2
    (fault,) = (fault for fault in outcome.json["faults"] if fault["rule"] == rule and detail in fault["message"])
    assert not {rule, "usage", "value", "repeated"} & set(dry_run(with_fix(line, fault["fix"])).rules)


@pytest.mark.parametrize(("rule", "line"), UNWISE)
def test_what_is_unwise_is_a_warning(rule, line):
    outcome = dry_run(line)
    assert outcome.status == 0
    assert rule in [warning["rule"] for warning in outcome.json["warnings"]]


@pytest.mark.parametrize(("rule", "line", "name", "value"), ENVIRONMENT)
def test_a_variable_that_defeats_a_flag_is_refused(monkeypatch, rule, line, name, value):
    assert dry_run(line).status == 0
    monkeypatch.setenv(name, value)
    assert [(fault["rule"], fault["fix"]) for fault in dry_run(line).json["faults"]] == [(rule, f"unset {name}")]


@pytest.mark.parametrize(
    "line",
    [
        "flux --model flux-dev --no-fsdp --tp 1",
        "llm --model llama3-70b --num-gpus 4 --tp 4",
        "llama4 --model llama4-maverick --num-gpus 8",
    ],
)
def test_a_state_that_is_too_large_gets_a_change_that_fits(line):
    (fault,) = dry_run(line).json["faults"]
    words = fault["fix"].partition(";")[0]
    outcome = dry_run(re.sub(r" --num-gpus \d+( --tp 4)?| --no-fsdp", "", line) + " " + words).json
    assert outcome["faults"] == [] and outcome["estimate"]["peak_bytes"] <= 0.9 * H100_BYTES


@pytest.mark.parametrize(("name", "status"), [("TOKENIZERS_PARALLELISM", 0), ("NCCL_IB_PKEY", 0), ("MY_APIKEY", 2)])
def test_only_secrets_are_refused_as_variables(name, status):
    assert dry_run(f"flux --env {name}=1").status == status


def test_every_rule_has_a_case():
    assert sorted(rule.name for rule in RULES) == sorted(
        {case[0] for case in BROKEN + UNWISE + ENVIRONMENT} | set(ON_FILES)
    )


@pytest.mark.parametrize(
    "line",
    [
        "llm --min-lr 0.5 --lr fast",
        "llm --warmup-steps 50 --max-steps many",
        "llm --lora-rank 8 --finetune lorra",
        "llm --vp 2 --pp two",
        "llm --sequence-parallel --tp two",
        "llm --wandb-name x -wd perhaps",
        "llm --save-every 50 --max-steps many",
        "llm --model llama3-8b --fp8-recipe cs --precision f8",
        "flux --model flux-dev --no-fsdp --tp 1 --num-gpus 6x4",
        "flux --model flux-dev --gpu a40 --gpu-memory-gb 48GB",
    ],
)
def test_the_default_that_stands_in_for_a_refused_value_causes_no_fault(line):
    without_it = line.rsplit(" ", 2)[0]
    assert dry_run(without_it).status == 2 and dry_run(line).rules == ["value"]


def test_a_refused_value_hides_no_fault_of_a_flag_whose_name_starts_alike():
    assert dry_run("flux --recompute some --recompute-layers 99").rules == ["layer-count", "value"]
