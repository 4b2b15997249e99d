"""Which stacks can train, what an overlay adds to them, and launches that name one."""

import json
import shutil
import tarfile
import venv

import pytest

from launchers.overlay.install import clashing, lacking
from recipes.checks.installed import REQUIRED, Stack, stack_faults
from tests.helpers import OVERLAY, call, dry_run, recipe_of

# NVIDIA's NeMo images, from Megatron-Bridge's docs/releases/software-versions.md.
IMAGES = {
    "25.09": ("2.8.0a0+5228986c39.nv25.6", "2.5.0", "0.14.0", "2.7.0"),
    "25.11": ("2.9.0a0", "2.6.0", "0.15.0", "2.9"),
    "26.02": ("2.10.0a0", "2.7.0", "0.16.0", "2.12"),
    "26.04": ("2.11.0a0+eb65b36914.nv26.02", "2.8.0", "0.17.0", "2.14"),
}


def stack_of(image, python="3.12.3", **more):
    versions = dict(zip(("torch", "nemo_toolkit", "megatron-core", "transformer_engine"), IMAGES[image], strict=True))
    return Stack("/usr/bin/python", python, versions | {"torchvision": "0.24.0a0"} | more)


def refusals(stack, **options):
    return " ".join(f"{f.message}; {f.fix}" for f in stack_faults(recipe_of("llm", "llama3-8b", **options), stack))


@pytest.mark.parametrize("image", ["25.11", "26.02", "26.04"])
def test_an_nvidia_image_is_told_to_add_an_overlay_and_passes_with_it(image):
    assert "megarecipes overlay FOLDER --python /usr/bin/python" in refusals(stack_of(image))
    assert refusals(stack_of(image, **REQUIRED)) == ""


def test_what_no_overlay_mends_is_named():
    assert "torch 2.9 to 2.14" in refusals(stack_of("25.09", **REQUIRED)) and "overlay" not in refusals(
        stack_of("25.09")
    )
    assert "Python 3.11 or 3.12" in refusals(stack_of("25.11", "3.13.0", **REQUIRED))
    assert "no torchvision" in refusals(stack_of("25.11", torchvision=None, **REQUIRED))
    assert refusals(stack_of("25.11", **REQUIRED), precision="fp8") == ""
    assert "Transformer Engine 2.9, and /usr/bin/python has 2.12" in refusals(
        stack_of("26.02", **REQUIRED), precision="fp8"
    )


@pytest.mark.parametrize(
    ("found", "serves"), [("0.15.0", False), ("0.15.3rc1", False), ("0.15.3", True), ("0.15.10", True)]
)
def test_an_earlier_release_of_a_patched_package_is_refused_and_replaced(tmp_path, found, serves):
    assert ("megatron-core 0.15.3" not in refusals(stack_of("25.11", **REQUIRED | {"megatron-core": found}))) == serves
    site = site_with(tmp_path, ("megatron_core", found))
    assert (lacking({"megatron-core": "0.15.3"}, [site]) == set()) == serves


def site_with(folder, *packages):
    for name, version, *needs in packages:
        lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {need}" for need in needs)]
        (folder / f"{name}-{version}.dist-info").mkdir(parents=True)
        (folder / f"{name}-{version}.dist-info" / "METADATA").write_text("\n".join(lines))
    return str(folder)


def test_the_sites_packages_stay_where_their_series_and_their_requirements_allow(tmp_path):
    pinned = {"same-series": "1.2.9", "older": "2.1.0", "absent": "1.0", "tied": "3.0.4", "too-early": "4.0.5"}
    site = site_with(
        tmp_path / "site",
        ("Same_Series", "1.2.0rc1", "older<1; extra == 'dev'", "torch==1"),
        ("older", "2.0.9"),
        ("tied", "3.0.1", "older==2.0.9"),
        ("too_early", "4.0.1"),
    )
    assert lacking(pinned, [site]) == {"older", "absent"}
    ours = site_with(tmp_path / "ours", ("older", "2.1.0"), ("absent", "1.0", "too-early>=4.0.3", "same-series>=1"))
    assert clashing(pinned, [ours, site]) - {"older", "absent"} == {"tied", "too-early"}


def test_a_python_without_torch_gets_no_overlay_and_an_earlier_one_stays(tmp_path):
    venv.create(tmp_path / "bare")
    earlier = shutil.copytree(OVERLAY, tmp_path / "overlay")
    outcome = call("overlay", earlier, "--python", tmp_path / "bare/bin/python", "--json")
    assert outcome.rules == ["stack"] and "bare/bin/python has none" in outcome.stderr
    assert sorted(path.name for path in (*tmp_path.iterdir(), *earlier.iterdir())) == [
        "bare",
        "overlay",
        "overlay.json",
    ]


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["taken"], "is not an overlay"),
        (["new", "--python", "no-such-python"], "there is no program no-such-python"),
        (["new", "--python", "false"], "made no overlay"),
        (["new", "--partition", "P"], "--partition has no effect"),
        (["new", "--archive", "new.zip"], ".tar.gz"),
        (["new:er"], "plainer name"),
        ([], "FOLDER"),
    ],
)
def test_bad_requests_for_an_overlay_change_nothing(tmp_path, monkeypatch, flags, said):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken/mine").touch()
    outcome = call("overlay", *flags)
    assert outcome.status == 2 and said in outcome.stderr
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["mine", "taken"]


@pytest.mark.parametrize(
    ("program", "flags", "expected"),
    [
        ("apptainer", "--container apptainer", "exec --bind DRAFT:DRAFT,/data an.img python -c"),
        ("srun", "-a A", "--account=A --container-image=an.img --container-mounts=DRAFT:DRAFT,/data python -c"),
    ],
)
def test_an_overlay_is_made_inside_the_image(tmp_path, monkeypatch, program, flags, expected):
    (tmp_path / program).write_text('#!/bin/sh\necho "$@" >"$0.called"\necho no such image >&2\n')
    (tmp_path / program).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    outcome = call("overlay", tmp_path / "new", "-i", "an.img", "--mounts", "/data", *flags.split())
    called = (tmp_path / f"{program}.called").read_text()
    (draft,) = (word for word in called.split() if word.endswith(".tmp") and ":" not in word)
    assert expected in called.replace(draft, "DRAFT") and "no such image" in outcome.stderr


def test_an_overlay_is_packed_under_its_name(tmp_path):
    assert call("overlay", OVERLAY, "--archive", tmp_path / "o.tar.xz").status == 0
    with tarfile.open(tmp_path / "o.tar.xz", "r:xz") as archive:
        assert archive.getnames() == ["overlay", "overlay/overlay.json"]


@pytest.mark.parametrize("container", ["pyxis", "apptainer"])
def test_a_profiles_overlay_is_mounted_and_comes_after_the_runs_code(tmp_path, container):
    profile = {"overlay": str(OVERLAY), "container_image": "image", "container": container}
    (tmp_path / "site.yaml").write_text(json.dumps(profile))
    script = dry_run("flux --cluster", tmp_path / "site.yaml").json["sbatch"]
    assert f",{OVERLAY}:{OVERLAY}" in script and f"PYTHONPATH=code:{OVERLAY}" in script
    assert script.endswith(" /usr/bin/python -m launchers.worker .\n")


@pytest.mark.parametrize(
    ("flags", "rule", "said"),
    [
        (f"--overlay {OVERLAY.parent}", "overlay", "is not an overlay"),
        (f"--overlay {OVERLAY.parent} -p P", "overlay", "is not an overlay"),
        (f"--overlay {OVERLAY}-v1 -i image", "stack", "transformers 5.27.0 (found 4.57.6)"),
        (f"--overlay {OVERLAY} -p P", "overlay", "give --container-image"),
        (f"--overlay {OVERLAY} -i image --precision fp8", "stack", "needs Transformer Engine"),
        ("--overlay mine --host login", "slurm", "mine is relative"),
    ],
)
def test_a_launch_that_its_overlay_cannot_serve_is_refused(flags, rule, said):
    outcome = dry_run(f"flux {flags}")
    assert outcome.rules == [rule] and said in outcome.stderr


@pytest.mark.parametrize("launcher", ["local", "slurm"])
def test_an_overlay_from_another_kind_of_machine_is_refused(tmp_path, launcher):
    record = json.loads((OVERLAY / "overlay.json").read_text()) | {"image": None, "machine": "riscv64"}
    record["stack"]["executable"] = "/no/such/python"
    (tmp_path / "overlay.json").write_text(json.dumps(record))
    outcome = dry_run("flux --launcher", launcher, "--overlay", tmp_path)
    assert outcome.rules == ["overlay"] and "is for Python 3.12.3 on riscv64" in outcome.stderr
