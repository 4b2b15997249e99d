"""A GPU's process builds the same model whatever it imported first, and whatever its site has or lacks."""

import sys

from tests.gpu.runs import gpu_variables
from tests.helpers import run

RANK = {"RANK": "0", "LOCAL_RANK": "0", "GROUP_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
RANK |= {"TORCHELASTIC_RUN_ID": "test", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
OWN_SCRIPT = """
from nemo.collections import vlm
from nemo.collections.diffusion.models.flux import model
from recipes import flux, llama4, neva

for family in (flux, neva, llama4):
    recipe = family.pretrain_recipe("tiny", gpu="h100", num_gpus=1, compile=False, max_steps=1, loader_processes=0)
    model, data, trainer, _ = recipe.build()
    trainer.fit(model, data)
    assert trainer.global_step == 1
"""


def test_a_script_may_import_nemo_first_and_no_compile_needs_no_compiler(tmp_path):
    variables = gpu_variables(tmp_path) | RANK | {"CC": "no-such-cc", "CXX": "no-such-cxx"}
    variables |= {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "empty"), "TRITON_CACHE_DIR": str(tmp_path / "empty")}
    outcome = run(sys.executable, "-c", OWN_SCRIPT, env=variables, cwd=tmp_path)
    assert outcome.status == 0, outcome.stderr[-5000:]
