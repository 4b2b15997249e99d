"""Submit a script of your own to Slurm, on the devices of a recipe."""

from pathlib import Path

import nemo_run as run

from launchers import RunFolder, slurm_executor
from recipes import flux

recipe = flux.pretrain_recipe(model="tiny", fsdp_double_buffer=True, max_steps=5)
folder = RunFolder.create(recipe, log_dir="runs")
script = run.Script(str(Path(__file__).with_name("own_trainer.py")), entrypoint="python")

with run.Experiment("my-script", skip_status_at_exit=True) as experiment:
    experiment.add(script, executor=slurm_executor(folder, time_limit="00:10:00"), name="flux")
    experiment.run(detach=True)

print(f"follow it with: megarecipes status --wait {folder.path}")
