"""A site with its own torch and no network: the cluster's namespace has only a loopback."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT, SITE_PYTHON, put_in_cache, recipe_of
from tests.ranks import on_ranks, trained


def publish(folder):
    from recipes.backend.data.tokenizers import byte_tokenizer
    from tests.training.published import seeded_model

    seeded_model("llm", "tiny").save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)


def test_plain_sbatch_trains_from_the_cache_through_an_overlay(cluster, overlay, text, tmp_path):
    on_ranks(1, publish, tmp_path / "model")
    put_in_cache(tmp_path / "model", tmp_path / "home" / "hub", "org/tiny")
    flags = ["llm", "--gpu", "cpu", "--num-gpus", 1, "--max-steps", 3, "--data", text, "--overlay", overlay]
    flags += ["--init-from", "org/tiny", "--launcher", "slurm", "--write-only", "--log-dir", tmp_path / "my runs"]
    home = {"HF_HOME": str(tmp_path / "home")}
    uncached = cluster.megarecipes(*flags, "--tokenizer", "org/other", **home, HF_HUB_OFFLINE="1")
    assert uncached.rules == ["download"] and "hf download org/other" in uncached.stderr

    written = cluster.megarecipes(*flags, "--tokenizer", "org/tiny", **home).json
    folder = Path(written["run_dir"])
    assert (written["state"], cluster.megarecipes("status", folder).json["state"]) == ("written", "written")
    assert cluster.run("sbatch", "--wait", written["script"]).status == 0
    report = cluster.megarecipes("status", folder, "--wait").json
    local = {"init_from": tmp_path / "model", "tokenizer": tmp_path / "model", "save": False}
    assert report["losses"] == pytest.approx(
        trained(recipe_of("llm", data=text, max_steps=3, num_gpus=1, **local)).losses, rel=1e-4
    )
    assert json.loads((folder / "environment.json").read_text())["packages"]["torch"].startswith("2.9.")
    assert "huggingface.co" not in (folder / "logs/rank-0.log").read_text()
    assert cluster.run("sbatch", "--wait", written["script"]).status == 1
    assert cluster.megarecipes("status", folder).json["losses"] == report["losses"]


def test_the_doctor_measures_two_nodes_and_names_a_path_that_they_cannot_see(cluster, photos, tmp_path):
    data, away = shutil.copytree(photos, tmp_path / "data"), f"mv {tmp_path}/data {tmp_path}/elsewhere"
    flags = ["flux", "--gpu", "cpu", "--gpus-per-node", 1, "--data", data, "--setup", away, "--log-dir", tmp_path]
    outcome = cluster.megarecipes("doctor", *flags)
    site = outcome.json["site"]
    assert (outcome.status, outcome.rules) == (1, ["paths"]), outcome.stderr
    assert site["paths"] == {".": {"n1": "writable", "n2": "writable"}, str(data): {"n1": "missing", "n2": "missing"}}
    assert (site["import_errors"], site["ranks"], site["stack"]["executable"]) == ({}, 2, sys.executable)
    assert site["bus_bytes_per_second"] > 0 and "of bus bandwidth, over 2 CPU ranks" in outcome.stderr


def test_what_the_doctor_found_is_refused_by_later_dry_runs(cluster, tmp_path):
    """A Python that has only torch, on nodes whose GPUs are only declared."""
    flags = ["--python", SITE_PYTHON, "--num-gpus", 1, "--log-dir", tmp_path]
    later = ["flux", "--model", "tiny", "--gpu", "h100", "--dry-run", *flags]
    assert cluster.megarecipes(*later).status == 0
    outcome = cluster.megarecipes("doctor", "--launcher", "slurm", *flags)
    assert (outcome.status, outcome.rules) == (1, ["site", "stack"]), outcome.stderr
    refused = cluster.megarecipes(*later)
    assert (refused.status, refused.rules) == (2, ["site", "stack"])
    assert "finds no GPU" in refused.stderr and f"megarecipes overlay FOLDER --python {SITE_PYTHON}" in refused.stderr
    assert cluster.megarecipes(*later, "--setup", "module load other").status == 0


def test_a_hidden_partition_takes_an_ordinary_users_job(cluster, tmp_path):
    """Slurm hides nothing from root. This user keeps only root's access to files."""
    user = ["setpriv", "--reuid=999", "--securebits=+no_setuid_fixup"]
    user += ["--inh-caps=+dac_override", "--ambient-caps=+dac_override"]
    cluster.run("scontrol", "create", "partitionname=hidden", "nodes=n1", "hidden=yes")
    try:
        assert "hidden" not in cluster.run(*user, "sinfo").stdout
        flags = ["llm", "--gpu", "cpu", "--partition", "hidden", "--write-only", "--log-dir", tmp_path]
        outcome = cluster.run(*user, sys.executable, "-m", "perf_scripts", *flags, PYTHONPATH=str(ROOT))
    finally:
        cluster.run("scontrol", "delete", "partitionname=hidden")
    assert outcome.status == 0, outcome.stderr
