"""Ways to call the product, shared by the tests."""

import contextlib
import hashlib
import io
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from perf_scripts.cli.main import main
from recipes.api.factories import make_recipe
from recipes.checks import faults_of
from recipes.spec.family import family_names, find_family

ROOT = Path(__file__).resolve().parents[1]
SITE_PYTHON = (ROOT / ".venv").resolve() / "site" / "bin" / "python"
OVERLAY = ROOT / "tests" / "fixtures" / "overlay"  # the record of one with today's versions, without its packages
H100_BYTES = 81_559 * 2**20  # as nvidia-smi reports it
FAMILIES = [find_family(name) for name in family_names()]
PRESETS = [(family.name, preset.name) for family in FAMILIES for preset in family.presets]
# These share one mechanism, and test_pipelines.py holds each against its pipeline.
PIPELINES = [("flux", f"tiny-{name}") for name in ("flux-kontext", "flux2-dev", "flux2-klein")]
PIPELINES += [("diffusion", f"tiny-{name}") for name in ("qwen-image", "qwen-image-edit", "z-image")]
PIPELINES += [("diffusion", f"tiny-wan2.2-{name}") for name in ("5b", "14b", "i2v-14b")]
ALL_TWINS = [twin for twin in PRESETS if twin[1].startswith("tiny") and twin not in PIPELINES]
# These two differ from another in one respect each, so only the tests of weights and of golden losses take them.
VARIANTS = [("llm", "tiny-tied"), ("llm", "tiny-qwen3")]
TWINS = [twin for twin in ALL_TWINS if twin not in VARIANTS]
FULL_PRESETS = [preset for preset in PRESETS if not preset[1].startswith("tiny")]


def recipe_of(family, model="tiny", **options):
    return make_recipe(find_family(family), model, options)


def faults(family, model="tiny", **options):
    return faults_of(recipe_of(family, model, **options))


@dataclass
class Outcome:
    status: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)

    @property
    def rules(self):
        return sorted(fault["rule"] for fault in self.json["faults"])


def call(*arguments):
    """`megarecipes ARGUMENTS`, in this process."""
    stdout, stderr = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
    return Outcome(status, stdout.getvalue(), stderr.getvalue())


def dry_run(line, *more):
    return call(*line.split(), *more, "--dry-run", "--json")


def run(*command, **options):
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, timeout=600, **options)
    return Outcome(done.returncode, done.stdout, done.stderr)


def script(family, *arguments):
    return [sys.executable, str(ROOT / "perf_scripts" / f"{family}.py"), *map(str, arguments)]


def put_in_cache(folder, cache, name):
    """Lay a folder's files out as huggingface_hub does: blobs, and a snapshot of links to them."""
    home = cache / f"models--{name.replace('/', '--')}"
    snapshot = home / "snapshots" / ("c0" * 20)
    for part in ("blobs", "refs"):
        (home / part).mkdir(parents=True)
    (home / "refs" / "main").write_text(snapshot.name)
    for file in filter(Path.is_file, folder.rglob("*")):
        blob, link = home / "blobs" / hashlib.sha256(file.read_bytes()).hexdigest(), snapshot / file.relative_to(folder)
        blob.write_bytes(file.read_bytes())
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(os.path.relpath(blob, link.parent))
    return snapshot
