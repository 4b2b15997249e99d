"""The main job on Python 3.12 and the oldest torch, through a real overlay."""

import json
import os
from pathlib import Path

import pytest

from launchers.overlay.install import distributions
from tests.helpers import SITE_PYTHON, recipe_of, run, script
from tests.ranks import trained


def test_flux_trains_through_an_overlay_with_the_losses_of_the_pinned_torch(overlay, photos, tmp_path):
    flags = ["--fsdp-double-buffer", "--data", photos, "--max-steps", 3, "--overlay", overlay, "--json"]
    outcome = run(*script("flux", *flags), cwd=tmp_path)
    assert (outcome.status, outcome.json["effective"]["fsdp_double_buffer"]) == (0, True), outcome.stderr
    environment = json.loads(Path(outcome.json["run_dir"], "environment.json").read_text())
    assert (environment["python"][:4], environment["packages"]["torch"][:4]) == ("3.12", "2.9.")
    here = trained(recipe_of("flux", data=photos, max_steps=3, num_gpus=1))
    assert outcome.json["losses"] == pytest.approx(here.losses, rel=1e-4)


def test_an_overlay_adds_what_the_site_lacks_and_shadows_none_of_its_torch(overlay):
    (packages,) = SITE_PYTHON.parents[1].glob("lib/*/site-packages")
    ours, theirs = distributions([str(overlay)]), distributions([str(packages)])
    assert {"torch", "triton", "nvidia-nccl-cu12", "nvidia-cublas-cu12"} <= theirs.keys() - ours.keys()
    assert not [name for name in ("torch", "torchvision", "triton", "nvidia") if (overlay / name).exists()]
    assert "nemo-toolkit" in ours and "jinja2" in theirs.keys() - ours.keys()  # of the pinned series
    assert (ours["numpy"].version[:2], theirs["numpy"].version[:2]) == ("1.", "2.")


def test_an_overlay_has_the_command_itself(overlay, tmp_path):
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    outcome = run(overlay / "bin" / "megarecipes", "doctor", "--json", cwd=tmp_path, env=variables)
    assert (outcome.status, outcome.json["packages"]["torch"][:4]) == (0, "2.9."), outcome.stderr
