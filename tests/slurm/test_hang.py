"""A job that hangs says where, and goes on from its last checkpoint."""

import re
from pathlib import Path

from tests.inputs import STALL
from tests.launching.test_failures import wait_until
from tests.slurm.test_requeue import start_again


def test_a_job_that_hangs_names_the_rank_and_the_collective_and_is_requeued(cluster):
    (cluster.home / "stall.py").write_text(STALL)
    line = "llm --gpu cpu --num-gpus 2 --max-steps 5 --save-every 2 --hang-minutes 0.2 --time-limit 60 --detach"
    job = cluster.megarecipes(*line.split(), "--customize", f"{cluster.home}/stall.py:customize").json
    logs = Path(job["run_dir"], "logs")
    wait_until((logs / "hang-1/verdict.txt").exists)
    cause = r"rank 1 on \S+ joined no collective; rank 0 on \S+ waited in gloo:\w+ number \d+ of the group \w+"
    assert re.match(rf"the job hung for 0.2 minutes: {cause}", (logs / "hang-1/verdict.txt").read_text())
    assert re.search(r'stall.py", line 8 in stall', (logs / "rank-1.log").read_text())
    start_again(cluster, job)
    outcome = cluster.megarecipes("status", job["run_dir"], "--wait")
    assert (outcome.status, len(outcome.json["losses"])) == (0, 5), outcome.stderr
