"""A sweep up to its launch."""

import json
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from launchers.forks import Forks
from perf_scripts.sweeps.running import turns
from tests.helpers import ROOT, call, dry_run, run
from tests.inputs import write_lines, write_pair

FILE = ROOT / "tests" / "fixtures" / "sweep-v1.yaml"


def names(outcome):
    return [cell["name"] for cell in outcome.json["cells"]]


def test_cells_are_dropped_with_reasons_and_merged():
    outcome = dry_run(
        "sweep flux --model flux-dev --tp 1 --cp 1 --recompute none",
        *("--vary", "fsdp=unset,on,off", "--vary", "micro-batch-size=1,8,x"),
    )
    (cell,) = outcome.json["cells"]
    assert (outcome.status, cell["same_as"]) == (0, ["fsdp=on micro-batch-size=1"])
    dropped = {each["name"]: each["faults"][0]["rule"] for each in outcome.json["dropped"]}
    assert len(dropped) == 7 and all(f"dropped {name}" in outcome.stderr for name in dropped)
    cases = ("on micro-batch-size=8", "off micro-batch-size=1", "on micro-batch-size=x")
    assert [dropped[f"fsdp={case}"] for case in cases] == ["state-fits", "state-fits", "value"]


def test_a_sweep_spans_presets_families_lists_and_variables():
    plans = [cell["plan"] for cell in dry_run("sweep --vary model=flux-dev,sdxl").json["cells"]]
    assert [(plan["family"], plan["model"]) for plan in plans] == [("flux", "flux-dev"), ("diffusion", "sdxl")]
    assert len(names(dry_run("sweep --vary family=flux,llm --vary env=A=1,A=2"))) == 4
    cells = dry_run('sweep neva --vary freeze="vision,language",none').json["cells"]
    assert [cell["plan"]["tuning"]["freeze"] for cell in cells] == [["vision", "language"], []]


def test_what_a_varied_flag_implies_is_shown():
    assert "also --fsdp" in dry_run("sweep flux --vary fsdp-double-buffer").stderr


def test_a_file_gives_what_flags_do_and_flags_win():
    flags = "--vary fsdp-double-buffer --vary micro-batch-size=1,8 --vary recompute=none,full --repeats 4"
    typed, read = dry_run(f"sweep flux --model flux-dev --num-gpus 16 {flags}"), dry_run("sweep", FILE)
    assert (names(read), read.json["dropped"], read.json["repeats"]) == (names(typed), typed.json["dropped"], 4)
    changed = dry_run("sweep --vary recompute=full --repeats 2 --num-gpus 32 --config", FILE).json
    assert {(c["plan"]["hardware"]["num_gpus"], c["plan"]["memory"]["recompute"]) for c in changed["cells"]} == {
        (32, "full")
    }


@pytest.mark.parametrize(
    "retyped",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n").replace("  ", "\t"),
        lambda text: text.replace("[", "").replace("]", "").replace("_", "-").replace("matrix", "Matrix"),
        lambda text: text.replace("[1, 8]", "\n    - 1\n    - '8'"),
    ],
)
def test_a_file_as_people_type_it(tmp_path, retyped):
    (tmp_path / "sweep.yml").write_text(retyped(FILE.read_text()), newline="")
    assert names(dry_run("sweep", tmp_path / "sweep.yml")) == names(dry_run("sweep", FILE))


@pytest.mark.parametrize(
    ("line", "rule"),
    [
        ("sweep flux --vary fsbp", "unknown-option"),
        ("sweep flux --vary tp=", "sweep"),
        ("sweep flux --vary fsdp --fsdp", "repeated"),
        ("sweep flux --vary fsdp --vary fsdp", "repeated"),
        ("sweep flux --vary log-dir=a,b", "sweep"),
        ("sweep flux --vary fsdp --no-such-flag", "usage"),
        ("sweep flux --repeats 0", "value"),
        ("sweep --vary fsdp", "family"),
        ("sweep flax", "family"),
        ("sweep missing.yaml", "config"),
        ("sweep flux " + " ".join(f"--vary {name}=1,2,3,4" for name in ("tp", "pp", "cp", "ep", "vp")), "sweep"),
        ("flux --ab tp", "ab"),
        ("flux --ab fsbp", "unknown-option"),
        ("flux --ab fsdp --max-steps 1", "ab"),
        ("flux --ab fsdp-double-buffer --no-fsdp", "double-buffer"),
        ("llm --model llama3-70b --ab sharp --rehearse", "ab"),
        ("flux --repeats 3", "usage"),
    ],
)
def test_bad_input_is_refused(line, rule):
    outcome = dry_run(line)
    assert (outcome.status, outcome.rules) == (2, [rule])


@pytest.mark.parametrize("flag", ["fsdp-double-buffer", "--fsdp-double-buffer", "nccl_ub --fsdp"])
def test_the_sides_of_an_ab_differ_in_its_flag_alone(flag):
    off, on = (cell["plan"] | {"origins": None} for cell in dry_run(f"flux --ab {flag}").json["cells"])
    name = flag.split()[0].strip("-").replace("-", "_")
    assert on["sharding"][name] and on["sharding"]["fsdp"]
    assert off == on | {"sharding": on["sharding"] | {name: False}}


def test_repeats_take_turns():
    assert "".join(cell for cell, _ in turns("abc", 3)) == "abccbaabc"


KEYS = st.sampled_from(["model", "family", "tp", "fsdp", "env", "freeze", "optimizer", "repeats", "version", "", "x"])
WORDS = st.sampled_from(["tiny", "llm", "sdxl", "1", "on", "unset", "", '"', "a,b", "a\nb", "\0", None])
VALUES = st.recursive(WORDS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2))


@settings(max_examples=150)
@given(st.dictionaries(KEYS, VALUES, max_size=2), st.dictionaries(KEYS, VALUES, max_size=1), KEYS, WORDS)
def test_any_matrix_gives_a_verdict(tmp_path_factory, matrix, others, key, word):
    path = tmp_path_factory.getbasetemp() / "any.yaml"
    path.write_text(json.dumps({"family": "llm", "matrix": matrix} | others))
    for outcome in (dry_run("sweep", path), dry_run("llm --ab", f"{key}={word},2")):
        assert outcome.status == (2 if outcome.json["faults"] else 0)


def test_no_command_loads_torch_or_a_vendors_library():
    runs = str(ROOT / "tests/fixtures/sweep-v1")
    commands = [["report", runs], ["compare", f"{runs}/1-fsdp=off", f"{runs}/2-fsdp=on"]]
    commands += [["sweep", str(FILE), "--nsys", "--memory-profile", "--dry-run"]]
    code = f"from perf_scripts.cli.main import *; assert not any(map(main, {commands})); print(*sys.modules)"
    outcome = run(sys.executable, "-c", code, cwd=ROOT)
    assert outcome.status == 0 and not {"torch", "pynvml", "nemo_run"} & set(outcome.stdout.splitlines()[-1].split())


def test_a_sweep_goes_on_only_while_its_inputs_are_unchanged(tmp_path, monkeypatch):
    monkeypatch.setattr(Forks, "run", lambda self, folder: folder.finish("succeeded"))
    write_pair(tmp_path / "pictures" / "a.png", None)
    turns_of = [{"from": "human", "value": "<image>?"}, {"from": "gpt", "value": "A flag."}]
    chats = write_lines(tmp_path / "chats.jsonl", [{"image": "pictures/a.png", "conversations": turns_of}])

    def runs_so_far():
        flags = ["--gpu", "cpu", "--data", chats, "--repeats", 1, "--log-dir", tmp_path / "runs"]
        assert call("sweep", "neva", *flags).status == 0
        return len(list(tmp_path.glob("runs/*/*/*/plan.json")))

    assert [runs_so_far(), runs_so_far()] == [1, 1]
    chats.write_text(chats.read_text().replace("A flag", "A frog"))
    assert runs_so_far() == 2
    write_pair(tmp_path / "pictures" / "a.png", None, Image.new("RGB", (64, 64)))
    assert runs_so_far() == 3
