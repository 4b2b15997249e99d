from inspect import signature
from pathlib import Path
from unittest import mock

import pytest

from tests.upstream.helpers import in_ranks


@in_ranks()
def test_keep_job_lists_in(tmp_path):
    import nemo_run as run
    from nemo_run.run.torchx_backend.schedulers import local, slurm

    with run.Experiment("one", base_dir=str(tmp_path), skip_status_at_exit=True):
        assert not any(Path(path).is_relative_to(tmp_path) for path in (local.LOCAL_JOB_DIRS, slurm.SLURM_JOB_DIRS))


@in_ranks()
def test_state_of():
    import nemo_run as run
    from nemo_run.run.job import Job

    from launchers.nemo_run_patches import state_of

    runner = signature(Job.status).parameters["runner"]
    assert runner.default is runner.empty and not hasattr(run.Experiment, "runner")
    job, experiment = mock.Mock(), mock.Mock()
    experiment._runner.status.side_effect = KeyboardInterrupt
    assert Job.status(job, experiment._runner) is job.state
    with pytest.raises(KeyboardInterrupt):
        state_of(job, experiment)


@in_ranks()
def test_script_executor():
    import nemo_run as run
    from nemo_run.run.torchx_backend.schedulers.api import get_executor_str

    class Own(run.SlurmExecutor):
        pass

    with pytest.raises(KeyError):
        get_executor_str(Own(account=""))
    settings = signature(run.SlurmExecutor).parameters
    assert [name for name in settings if "script" in name or "template" in name] == ["ray_template"]
