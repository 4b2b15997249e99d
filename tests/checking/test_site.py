"""What a job needs of its site: mounts, cached models, disk space and a network; and what the doctor has found."""

import os
import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from launchers import RunFolder, network
from launchers.overlay.folder import Overlay
from launchers.settings import Launch
from launchers.slurm.cluster import Cluster
from launchers.slurm.findings import Findings
from perf_scripts.terminal import outcome as summary
from recipes.datasets.text.vocabulary import tokenizer_of_bytes
from recipes.stored.hub import cache_folder
from tests.helpers import OVERLAY, call, dry_run, put_in_cache, run


def mounted(outcome):
    assert outcome.rules == []
    return re.search(r'mounts="\$run_dir:\$run_dir",?(\S*)', outcome.json["sbatch"])[1].split(",")


def files(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f'{{"name": "{name}"}}')
    return folder


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path / "hub"


@pytest.fixture
def tokenizer(tmp_path, cache):
    tokenizer_of_bytes().save(str(files(tmp_path / "words", "tokenizer_config.json") / "tokenizer.json"))
    return put_in_cache(tmp_path / "words", cache, "org/words")


@pytest.mark.parametrize("name", ["HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "XDG_CACHE_HOME", "HOME"])
def test_the_cache_is_where_huggingface_hub_has_it(monkeypatch, name):
    for other in ("HF_HOME", "HF_HUB_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(other, raising=False)
    monkeypatch.setenv(name, "/some/where")
    theirs = run(sys.executable, "-c", "from huggingface_hub import constants; print(constants.HF_HUB_CACHE)")
    assert str(cache_folder()) == theirs.stdout.strip()


def test_the_cache_is_mounted_with_a_model_that_was_moved_out_of_it(tmp_path, cache, tokenizer, text):
    home = tokenizer.parents[1]
    home.symlink_to(shutil.move(home, tmp_path / "big-disk"))
    outcome = dry_run("llm -i image --tokenizer org/words --data", text)
    assert mounted(outcome) == [f"{path}:{path}" for path in (text.parent, cache, tmp_path / "big-disk")]
    assert f"HF_HUB_CACHE={cache} " in outcome.json["sbatch"] and "download" not in outcome.stderr


def test_a_snapshots_blobs_are_mounted_where_its_links_lead_inside(tmp_path, tokenizer, text):
    blobs = tokenizer.parents[1] / "blobs"
    assert mounted(dry_run("llm -i image --data", text, "--tokenizer", tokenizer))[-1] == f"{blobs}:{blobs}"
    (tmp_path / "a/b/c").mkdir(parents=True)
    (tmp_path / "a/b/c/short").symlink_to(tokenizer)
    assert f"{blobs}:{tmp_path}/a/b/blobs" in mounted(
        dry_run("llm -i image --data", text, "--tokenizer", tmp_path / "a/b/c/short")
    )


def test_links_to_links_and_into_many_folders(tmp_path, photos):
    data = shutil.copytree(photos, tmp_path / "data")
    (tmp_path / "between").mkdir()
    (data / "rocket.png").unlink()
    (tmp_path / "between/rocket.png").symlink_to(photos / "rocket.png")
    (data / "rocket.png").symlink_to(tmp_path / "between/rocket.png")
    (data / "loop").symlink_to(data)
    line = "flux --model tiny --gpu h100 -i image --data"
    assert mounted(dry_run(line, data)) == [f"{path}:{path}" for path in (data, tmp_path / "between", photos)]
    for number in range(101):
        (data / f".note{number}").symlink_to(files(tmp_path / "notes" / str(number), "note") / "note")
    assert "give --mounts a folder that holds them all" in dry_run(line, data).stderr
    assert len(mounted(dry_run(line, data, "--mounts", tmp_path / "notes"))) == 4


def test_a_dry_run_names_what_is_not_cached_and_refuses_it_offline(tmp_path, cache, photos, monkeypatch):
    models = [
        f"{part}/{name}" for part in ("text_encoder", "text_encoder_2") for name in ("config.json", "model.safetensors")
    ]
    models += ["vae/config.json", "vae/diffusion_pytorch_model.safetensors"]
    tokenizers = [
        f"{part}/{name}" for part in ("tokenizer", "tokenizer_2") for name in ("vocab.json", "tokenizer_config.json")
    ]
    snapshot = put_in_cache(files(tmp_path / "pipeline", *models, *tokenizers), cache, "org/pipeline")
    line = f"flux -p P --no-save --encoders org/pipeline --data {photos}"
    assert "download" not in dry_run(line).stderr
    (snapshot / "text_encoder_2/model.safetensors").resolve().unlink()
    warned = dry_run(line)
    assert (
        warned.status == 0 and "text_encoder_2/model.safetensors of org/pipeline is not in the cache" in warned.stderr
    )
    assert dry_run(line, "--skip_import_checkpoint", "--skip_dataset_download").rules == ["download"]
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert (dry_run(line).rules, dry_run("flux -p P").rules) == (["download"], [])


def test_a_launch_fetches_a_tokenizer_before_it_writes_the_job(tmp_path, cache, text):
    flags = ["--data", text, "--tokenizer", "HuggingFaceTB/SmolLM2-135M-Instruct", "--no-save", "-l", tmp_path]
    assert call("llm", "--model", "smollm2-135m", "--launcher", "slurm", "--write-only", *flags).status == 0
    (snapshot,) = cache.glob("*/snapshots/*")
    assert {"tokenizer.json", "tokenizer_config.json"} <= set(os.listdir(snapshot)) and not list(
        snapshot.glob("*.safetensors")
    )


def test_a_dry_run_refuses_too_small_a_disk_where_the_job_would_be_submitted(tmp_path, monkeypatch):
    line = "llm --model llama3-70b -p P --max-steps 5000 --save-every 1 --keep-last 1999"
    monkeypatch.setenv("PATH", str(tmp_path))
    elsewhere = dry_run(line)
    assert elsewhere.status == 0 and "disk" in [each["rule"] for each in elsewhere.json["warnings"]]
    (tmp_path / "sbatch").touch(0o755)
    assert dry_run(line).rules == ["disk"]


@pytest.mark.parametrize(
    "flags", ["", "-p P --dry-run", "-p P --detach", "-p P --rehearse", "-p P --ab fsdp", "-p P -l it's"]
)
def test_write_only_is_refused_where_it_would_write_no_job(tmp_path, monkeypatch, flags):
    monkeypatch.chdir(tmp_path)
    assert call("flux", "--write-only", *flags.split()).status == 2 and not os.listdir()


SOUND = Findings("2026-01-02", None, Overlay.open(OVERLAY).stack, "x86_64", {}, ["CC", "nsys"], ["H100"] * 8, "IB")


@pytest.mark.parametrize(
    ("found", "flags", "said"),
    [
        ({}, "--precision fp8", "needs Transformer Engine"),
        ({"import_errors": {"NeMo": "ImportError: libx.so"}}, "", "cannot import NeMo: ImportError: libx.so"),
        ({"programs": []}, "", "--no-compile"),
        ({"programs": []}, "--no-compile --nccl-ub", "--nccl-ub needs a C compiler, and the nodes have none"),
        ({"lacking": ["Python.h"]}, "", "python3-dev"),
        ({"lacking": ["libcuda"]}, "", "--env TRITON_LIBCUDA_PATH"),
        ({"kernel": "PTXASError: sm_121"}, "", "cannot compile and run a kernel: PTXASError"),
        ({"programs": ["CC"]}, "--nsys", "--torch-profile"),
        ({"devices": []}, "", "finds no GPU"),
        ({"network": "Socket"}, "--num-gpus 16 --sharp", "falls back on TCP"),
    ],
)
def test_findings_hold_for_their_image_until_it_is_rewritten(tmp_path, monkeypatch, found, flags, said):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    image = files(tmp_path, "a.sqsh") / "a.sqsh"
    site, line = (Cluster(container_image=str(image)), Launch()), f"llm {flags} -i"
    SOUND.remember(*site)
    assert dry_run(line, image).status == (0 if found else 2)
    replace(SOUND, **found).remember(*site)
    outcome = dry_run(line, image)
    assert outcome.status == 2 and said in outcome.stderr and "doctor, 2026-01-02" in outcome.stderr
    assert dry_run(line, "other.sqsh").status == 0
    os.utime(image, (0, 0))
    assert dry_run(line, image).status == 0


def test_tcp_between_nodes_is_foretold_and_damaged_findings_are_forgotten(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    replace(SOUND, network="Socket").remember(Cluster(container_image="image"), Launch())
    assert ["over TCP" in dry_run(f"flux -i image --num-gpus {count}").stderr for count in (8, 16)] == [False, True]
    (file,) = tmp_path.rglob("*.json")
    earlier = replace(SOUND, network="Socket", stack=Overlay.open(OVERLAY.with_name("overlay-v1")).stack)
    for version in (1, 2):
        shutil.copy(OVERLAY.with_name(f"findings-v{version}.json"), file)
        found = Findings.remembered(Cluster(container_image="image"), Launch())
        assert replace(found, lacking=tuple(found.lacking)) == earlier
    file.write_text("[")
    assert dry_run("flux -i image --num-gpus 16").json["warnings"] == []


@pytest.mark.parametrize(
    ("given", "expected"),
    [({}, "INIT"), ({"NCCL_DEBUG": "WARN"}, "INIT"), ({"NCCL_DEBUG": "info", "NCCL_DEBUG_SUBSYS": "NET"}, "NET,INIT")],
)
def test_nccl_is_made_to_log_its_network(monkeypatch, given, expected):
    monkeypatch.setattr(os, "environ", dict(given))
    network.log_the_choice()
    assert (os.environ["NCCL_DEBUG"].upper(), os.environ["NCCL_DEBUG_SUBSYS"]) == ("INFO", expected)


def test_a_run_over_tcp_says_so(tmp_path, monkeypatch):
    (nccl,) = Path(sys.prefix).glob("lib/*/site-packages/nvidia/nccl/lib/libnccl.so.2")
    assert run("grep", "-c", "Using network %s", nccl).status == 0
    (tmp_path / "out").write_text("n1:7:9 [0] NCCL INFO Using network IB\n")
    (tmp_path / f"own.{os.getpid()}").write_text("n1:7:9 [0] NCCL INFO Using network Socket\n")
    assert network.chosen_network(tmp_path / "out") == "IB"
    monkeypatch.setenv("NCCL_DEBUG_FILE", f"{tmp_path}/own.%p")
    result = call("status", OVERLAY.parent / "run-v1", "--json").json
    result["effective"]["network"] = network.chosen_network(tmp_path / "out")
    assert "NCCL fell back on TCP" in summary.outcome(result, RunFolder(OVERLAY.parent / "run-v1"))
