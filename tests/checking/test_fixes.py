"""A refusal ends with a command line that passes, and shows no fix that is refused in turn."""

import builtins
import io
import os
import pickle
import random
import re
import shlex
import shutil

import pytest

from perf_scripts.planning.advice import advise
from perf_scripts.planning.parser import parse
from perf_scripts.planning.verdict import judge
from recipes import Fault, RecipeError
from recipes.spec.family import find_family
from tests.helpers import PRESETS, call, dry_run, recipe_of, run

SIZES = [1, 2, 2, 3, 4, 4, 5, 6, 7, 8, 16]
VALUES = {
    **{f"--{axis}": SIZES for axis in ("tp", "pp", "vp", "cp", "ep", "etp", "micro-batch-size")},
    "--num-gpus": [1, 2, 3, 4, 6, 8, 12, 16, 20, 64, 100],
    "--gpus-per-node": [1, 3, 4, 8],
    "--gpu": ["a100", "h200", "gb200", "l40s", "rtx-5090", "a10", "mi300x", "cpu"],
    "--global-batch-size": [1, 3, 8, 30, 126, 1000],
    "--per-device-batch-size": [0.25, 0.3, 1, 1.5],
    "--precision": ["bf16", "fp32", "fp8"],
    "--grad-precision": ["bf16"],
    "--fp8-recipe": ["cs", "mxfp8", "ss"],
    "--kernels": ["te", "torch"],
    "--recompute": ["none", "full", "selective"],
    "--recompute-layers": [0, 2, 99],
    "--offload-layers": [1, 99],
    "--finetune": ["full", "lora"],
    "--lora-rank": [3, 8],
    "--freeze": ["vision", "language", "vision,projector,language"],
    "--warmup-steps": [5, 500],
    "--min-lr": [1e-6, 0.5],
    "--save-every": [10, 1000],
    "--seq-length": [50, 1000, 4097, 16384],
    "--height": [100, 512],
    "--frames": [2, 5, 80],
}
SWITCHES = [
    *("fsdp", "fsdp-double-buffer", "nccl-ub", "distributed-optimizer", "sequence-parallel", "compile", "cuda-graphs"),
    *("overlap-grad-reduce", "overlap-param-gather", "tp-comm-overlap", "sharp", "te-op-fuser", "nsys"),
]


def faults_of_line(family, words):
    return judge(family, parse(family, words)).faults


def random_refusals(count, seed):
    draw = random.Random(seed)
    while count:
        name, model = draw.choice(PRESETS)
        family = find_family(name)
        known, words = {option.flag for option in family.options.values()}, ["--model", model, "--dry-run"]
        for flag in draw.sample([*VALUES, *SWITCHES], draw.choice([1, 2, 2, 3, 4])):
            if flag in SWITCHES:
                words.append(draw.choice(["--", "--no-"]) + flag)
            elif flag in known:
                words += [flag, str(draw.choice(VALUES[flag]))]
        if faults := judge(family, parse(family, words), is_trial=True).faults:
            count -= 1
            yield family, words, faults


def test_random_refusals_each_end_with_a_command_that_passes():
    """MEGARECIPES_REFUSALS=2000 tries more."""
    for family, words, faults in random_refusals(int(os.getenv("MEGARECIPES_REFUSALS", "500")), seed=20):
        command = advise(family, words, faults).command
        assert command, words
        assert faults_of_line(family, shlex.split(command)[2:]) == [], (words, command)


def each_way(line, fix):
    """The line with each way that the text of a fix names, read as a user would."""
    for way in fix.split("; or "):
        sets = way.partition("drop ")[0]
        first, *others = re.split(r", (?!and)| or ", sets.removesuffix(", and "))
        rest = line
        for name in re.findall(r"--(?:no-)?([a-z8-]+)", way):
            rest = re.sub(rf" --(no-)?{name}(?![\w-])( (?!--)\S+)?", "", rest)
        if way.startswith(("--", "drop")) and not way.endswith("anyway"):
            yield from (f"{rest} {each}" for each in [first, *(f"{first.split()[0]} {value}" for value in others)])


def test_each_way_that_is_shown_for_a_single_fault_passes():
    tried = 0
    for family, words, faults in random_refusals(150, seed=21):
        if len(faults) == 1:
            for line in each_way(" " + " ".join(words), advise(family, words, faults).faults[0].fix):
                assert faults_of_line(family, line.split()) == [], (words, line)
                tried += 1
    assert tried > 80


def command_for(line, *more):
    """What a refusal ends with, once it has been seen to pass."""
    outcome = dry_run(line, *more)
    command = outcome.json["command"]
    assert outcome.status == 2 and outcome.stderr.splitlines()[-1].strip() == command
    assert call(*shlex.split(command)[1:]).status == 0
    return command.removeprefix("megarecipes ").replace(" --dry-run --json", "")


@pytest.mark.parametrize(
    ("line", "before", "after"),
    [
        # The devices and the losses stay, where they can.
        ("diffusion --model wan-1.3b --cp 3 --num-gpus 8", "--cp 3", "--cp 4"),
        ("llama4 --model llama4-scout --cp 3", "--cp 3", "--cp 4"),
        ("vlm --model qwen25vl-7b --pp 7 --num-gpus 8", "--pp 7", "--pp 4"),
        ("flux --model flux-dev --tp 1 --no-fsdp", "--no-fsdp", "--fsdp"),
        (
            "diffusion --model wan-14b --frames 161 --cp 1 --offload-layers 0 --no-offload-optimizer",
            "layers 0",
            "layers 40",
        ),
        ("llm --model llama3-8b --micro-batch-size 3 --global-batch-size 128", "size 3", "size 2"),
        ("llm --model llama3-8b --num-gpus 12", "12", "12 --gpus-per-node 6"),
        # A slip is mended in place, and so is what --set or a flag of NeMo's gave.
        (
            "flux --model flux-dve --sed 3 --finetune lorra",
            "dve --sed 3 --finetune lorra",
            "dev --seed 3 --finetune lora",
        ),
        ("llm --model smollm2-135m --gpu rtx-409", "rtx-409", "rtx-4090"),
        ("llm --model llama3-8b --set parallelism.pp=5 -c bf16", "--set parallelism.pp=5", "--pp 4"),
        ("llm --model llama3-8b -pp=5 --seed 1", "-pp=5", "--pp 4"),
        ("llm --model tiny --show-samples 2 --tp 3", "--show-samples 2 --tp 3", "--tp 2"),
        # These rules give their fixes as plain text.
        ("flux --model tiny --height 100", "100", "96"),
        ("llm --model tiny --hf-tokenizer", " --hf-tokenizer", ""),
    ],
)
def test_the_command_is_the_users_with_the_mildest_change(line, before, after):
    assert command_for(line) == line.replace(before, after)


def test_the_command_is_quoted_for_a_shell():
    label = "it's $(two) words"
    words = run("sh", "-c", "printf '%s\\n' " + command_for("flux --warmup-steps 50 --label", label)).stdout
    assert words.splitlines() == ["flux", "--warmup-steps", "2", "--label", label]


def test_a_flag_mends_what_a_config_file_gave(tmp_path):
    (tmp_path / "run.yaml").write_text("model: llama3-8b\npp: 5\n")
    assert command_for("llm --config", tmp_path / "run.yaml").endswith("run.yaml --pp 4")
    (tmp_path / "run.yaml").write_text("model: llama3-8b\nsharp: yes\n")
    assert command_for("llm --config", tmp_path / "run.yaml").endswith("run.yaml --no-sharp")


def test_what_only_an_edit_of_the_file_mends_has_its_fix_and_no_command(tmp_path):
    (tmp_path / "run.yaml").write_text("model: llama3-8b\nfp8_recipe: cs\n")
    report = dry_run("llm --config", tmp_path / "run.yaml").json
    assert (report["faults"][0]["fix"], report["command"]) == ("drop --fp8-recipe", None)


@pytest.mark.parametrize("line", ["llm --model tiny --tp 3 --data /no/such/file", "llm --model tiny --tp 3 --zzz 1"])
def test_there_is_no_command_while_a_fault_needs_the_user(line):
    outcome = dry_run(line)
    assert outcome.json["command"] is None and "passes" not in outcome.stderr


def test_the_command_repeats_no_secret():
    outcome = dry_run("llm --model tiny --tp 3 --hf-token opensesame")
    assert "opensesame" not in outcome.stdout + outcome.stderr and "export HF_TOKEN first" in outcome.stderr
    for slip in ("--hf-tokn", "--HF_TOKEN"):
        outcome = dry_run(f"llm --model tiny {slip} opensesame")
        assert outcome.status == 2 and "opensesame" not in outcome.stdout + outcome.stderr


def test_the_search_reads_the_data_no_more_than_an_accepted_plan_does(text, monkeypatch):
    opened, real = [], builtins.open

    def count(*line):
        opened.clear()
        return dry_run("llm --model tiny --epochs 2 --data", shutil.copy(text, text.with_stem(line[1])), *line), len(
            opened
        )

    def counting(file, *more, **named):
        opened.extend([file] if str(file).startswith(str(text.parent)) else [])
        return real(file, *more, **named)

    for module in (builtins, io):
        monkeypatch.setattr(module, "open", counting)
    (_, accepted), (outcome, refused) = count("--tp", "2"), count("--tp", "3")
    assert 0 < refused <= accepted
    assert "--tp 2" in outcome.json["command"] and outcome.json["command_unchecked"] == []


def test_a_command_says_if_it_makes_other_samples_of_the_data(photos):
    outcome = dry_run("flux --model tiny --height 100 --data", photos)
    assert outcome.json["command_unchecked"] == ["the samples of --data"] and "not tried on" in outcome.stderr


def test_a_recipe_made_in_python_has_tried_fixes_too():
    with pytest.raises(RecipeError) as refused:
        recipe_of("llama4", "llama4-scout", cp=3).check()
    (fault,) = refused.value.faults
    assert fault.fix.startswith("--cp 4; or ") and fault.fix.changes[0] == {"cp": 4}
    assert pickle.loads(pickle.dumps(fault)) == fault == Fault(fault.rule, fault.message, str(fault.fix))
