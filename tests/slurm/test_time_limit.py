"""The end of the job that has run beside the earlier files' tests."""

import json
from pathlib import Path


def test_a_job_outlives_minutes_without_accounting_and_its_time_out_is_named(cluster, long_job):
    attached, started = long_job
    assert cluster.run("sacct").status != 0
    report = json.loads(attached.communicate(timeout=330)[0])
    assert attached.returncode == 1 and "reached its time limit" in report["error"]["message"]
    ended = Path(report["run_dir"], "result.json")
    assert ended.stat().st_mtime - started > 180
    # Once Slurm has forgotten the job, its log still tells.
    ended.unlink()
    job = Path(report["run_dir"], "job.json")
    job.write_text(json.dumps(json.loads(job.read_text()) | {"id": "99999"}))
    assert "reached its time limit" in cluster.megarecipes("status", report["run_dir"]).json["error"]["message"]
