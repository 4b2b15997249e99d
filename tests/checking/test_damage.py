"""A stored file that is missing, empty, cut short or lacks a key gives a refusal that names it, and no traceback."""

import json
import shutil

import pytest

from tests.helpers import ROOT, call

FIXTURES = ROOT / "tests" / "fixtures"
OF_A_RUN = ["status RUN", "logs RUN", "report RUN", "report RUN --format html", "compare RUN RUN"]
COMMANDS = {
    "run-v1": [*OF_A_RUN, "flux --config RUN/plan.json --dry-run"],
    "checkpoint-v1": ["llm --resume RUN --dry-run", "export RUN --adapter-only", "sample RUN --prompt a --steps 0"],
    "cache-v1/buckets": ["flux --height 32 --width 32 --text-length 2 --data RUN --dry-run"],
    "sweep-v1": ["report RUN", "report RUN --format csv"],
}
FILES = [
    (name, str(path.relative_to(FIXTURES / name)))
    for name in COMMANDS
    for path in sorted((FIXTURES / name).rglob("*"))
    if path.is_file() and path.name != "losses.json" and "2-fsdp" not in str(path)
]


def damaged_forms(whole, suffix):
    yield from (None, b"", whole[: len(whole) // 2], b"[]")
    if suffix in (".json", ".jsonl"):
        objects = [json.loads(whole)] if suffix == ".json" else list(map(json.loads, whole.splitlines()))
        for key in list(objects[0])[:20]:
            yield "".join(json.dumps({k: v for k, v in each.items() if k != key}) + "\n" for each in objects).encode()


@pytest.mark.parametrize(("name", "file"), FILES)
def test_no_command_ends_in_a_traceback(tmp_path, name, file):
    folder = shutil.copytree(FIXTURES / name, tmp_path / "run")
    path, raised = folder / file, []
    for content in damaged_forms(path.read_bytes(), path.suffix):
        path.unlink() if content is None else path.write_bytes(content)
        for line in COMMANDS[name]:
            try:
                call(*line.replace("RUN", str(folder)).split())
            except Exception as error:
                raised.append(f"{line}: {error!r}")
    assert sorted(set(raised)) == []


@pytest.mark.parametrize(
    ("file", "content", "complaint"),
    [
        ("index.json", None, "index.json: No such file"),
        ("checkpoint.json", '{"version": 1}', "has no usable step, position"),
    ],
)
def test_a_checkpoint_that_cannot_load_is_refused_before_launch(tmp_path, file, content, complaint):
    folder = shutil.copytree(FIXTURES / "checkpoint-v1", tmp_path / "run")
    (path,) = folder.rglob(file)
    path.unlink() if content is None else path.write_text(content)
    outcome = call("llm", "--resume", folder, "--dry-run")
    assert outcome.status == 2 and complaint in outcome.stderr
