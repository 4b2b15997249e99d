"""Reports of run folders."""

import csv
import io
import json
import re
from html.parser import HTMLParser

import pytest

from tests.helpers import ROOT, call, recipe_of, run
from tests.runs import stored_run

AWKWARD = "=1+1 <b>&_%"
WORSE = '[a]\\input{x} $^~#|`*"--\n\x1b[2J é 猫 \udcff'
FORMATS = ("table", "markdown", "csv", "json", "latex", "html")


@pytest.fixture
def runs(tmp_path):
    folder = tmp_path / "runs"
    stored_run(folder, [9, 1, 2, 3]).path.rename(folder / AWKWARD)
    stored_run(folder, [1, 1], label={"name": WORSE}, state="failed")
    stored_run(folder, [], label={"name": "waiting"}, state="unfinished")
    return folder


def reported(*arguments):
    outcome = call("report", *arguments)
    assert (outcome.status, outcome.stderr) == (0, "")
    return outcome.stdout


def figures(*paths):
    return json.loads(reported(*paths, "--format", "json"))["runs"]


def test_the_figures_follow_from_the_timings(tmp_path):
    recipe = recipe_of("llm", "llama3-8b", global_batch_size=128)
    folder = stored_run(tmp_path, [60, 30, 7, 8, 10, 8, 9, 8], recipe)
    ranks = [{"step_seconds": 8 + (n == 5), "data_wait": n / 100, "watts": 600, "peak_bytes": n} for n in range(8)]
    folder.finish("succeeded", effective={"device": "NVIDIA H100", "peak_bytes": 7, "by_rank": ranks})
    (found,) = figures(folder.path)
    expected = {"timed_steps": 6, "step_seconds": 8, "step_spread_seconds": 0.75, "samples_per_second": 16}
    expected |= {"tokens_per_second": 16 * 8192, "slowest_rank": 5, "slowest_rank_seconds": 9, "data_wait": 0.07}
    expected |= {"watts_per_device": 600, "peak_bytes_by_rank": list(range(8)), "loss": 2.125, "grad_norm": 0.5}
    assert {name: found[name] for name in expected} == expected
    # Six FLOPs for each weight outside the embedding, and twelve for each layer, channel and position of attention.
    tflops = (6 * 7.505e9 + 12 * 32 * 4096 * 8192) * 16 * 8192 / 8 / 1e12
    assert (found["tflops_per_device"], found["utilization"]) == pytest.approx((tflops, tflops / 989), rel=0.01)


def test_profiled_steps_are_not_timed(tmp_path):
    recipe = recipe_of("llm", max_steps=6, torch_profile=True)
    assert figures(stored_run(tmp_path, [9, 1, 1, 5, 5, 5], recipe).path)[0]["step_seconds"] == 1


@pytest.mark.parametrize("chosen", FORMATS)
def test_failed_unfinished_and_unreadable_runs_appear_as_such(runs, chosen):
    (stored_run(runs, [1, 1]).path / "result.json").write_text("{")
    text = reported(runs, "--format", chosen)
    assert all(word in text for word in ("succeeded", "failed", "unfinished", "unreadable", "RuntimeError", "CPU"))
    assert "\x1b" not in text and text.encode()


def test_a_name_stays_text_in_csv(runs):
    rows = list(csv.DictReader(io.StringIO(reported(runs, "--format", "csv"))))
    assert len(rows) == 3 and (rows[-1]["name"], rows[-1]["step_seconds"]) == (f"'{AWKWARD}", "2")


def test_a_name_stays_text_in_markdown(runs):
    lines = reported(runs, "--format", "md").splitlines()[:5]
    assert len({len(re.findall(r"(?<!\\)\|", line)) for line in lines}) == 1
    assert lines[-1].startswith(r"| =1+1 &lt;b&gt;&amp;\_% |")


def test_a_name_stays_text_in_a_page_that_loads_nothing(runs):
    tags, texts, attributes = [], [], set()

    class Reader(HTMLParser):
        def handle_starttag(self, tag, pairs):
            tags.append(tag)
            attributes.update(dict(pairs))

        def handle_data(self, data):
            texts.append(data)

    reported(runs, "-o", runs / "page.html")
    Reader().feed((runs / "page.html").read_text())
    assert AWKWARD in texts and not {"b", "memory", "script", "link"} & set(tags) and not {"src", "href"} & attributes
    assert (tags.count("svg"), tags.count("polyline")) == (5, 8) and "1.0 GB measured" in texts


def test_the_latex_compiles(runs, tmp_path):
    reported(runs, "--output", tmp_path / "report.tex")
    assert r"=1+1 \textless{}b\textgreater{}\&\_\% &" in (tmp_path / "report.tex").read_text()
    outcome = run("pdflatex", "-halt-on-error", "-interaction=nonstopmode", "report.tex", cwd=tmp_path)
    assert outcome.status == 0 and "Overfull" not in outcome.stdout, outcome.stdout[-2000:]


@pytest.mark.parametrize("chosen", FORMATS)
def test_torn_lines_of_metrics_are_left_out(tmp_path, chosen):
    folder = stored_run(tmp_path, [1, 2, 3], state="unfinished")
    whole, path = reported(tmp_path, "--format", chosen), folder.path / "metrics.jsonl"
    path.write_bytes(b'{"version": 1, "st\xff\0\0\n' + path.read_bytes() + b'{"version": 1, "step": 4, "lo')
    assert reported(tmp_path, "--format", chosen) == whole


def test_stored_folders_of_version_1_report():
    fixtures = ROOT / "tests" / "fixtures"
    old, *swept = figures(fixtures / "run-v1", fixtures / "sweep-v1")
    assert (old["name"], old["step_seconds"], old["data_wait"]) == ("run-v1", pytest.approx(0.90297, abs=1e-5), None)
    assert [each["name"] for each in swept] == ["fsdp=off #1", "fsdp=on #1"]
    assert all(len(each["peak_bytes_by_rank"]) == 2 and each["data_wait"] < 1 for each in swept)


@pytest.mark.parametrize(
    ("flags", "rule"), [("no-such-folder", "run"), ("--format pdf", "usage"), ("-o no/such/report.csv", "output")]
)
def test_bad_input_is_refused(runs, flags, rule, monkeypatch):
    monkeypatch.chdir(runs)
    assert call("report", ".", *flags.split(), "--json").rules == [rule]
