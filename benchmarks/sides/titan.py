"""torchtitan's own trainer on random tokens, as one rank on the emulated GPU: `titan.py FLAG ...`, with its flags.

It leaves the work of a step with two micro batches in step.log, that of a step with one in half.log, and measured.json.
"""

import json
import os
import sys
from dataclasses import replace
from itertools import repeat
from pathlib import Path

import torch
from torchtitan.config import ConfigManager
from torchtitan.protocols import train_spec
from torchtitan.train import Trainer

from launchers.emulator.inside.work import logged

if __name__ == "__main__":
    config = ConfigManager().parse_args([*sys.argv[1:], "--compile.enable", "--metrics.log_freq=1000"])
    spec = replace(train_spec.get_train_spec(config.model.name), build_tokenizer_fn=None, build_dataloader_fn=None)
    train_spec.register_train_spec("synthetic", replace(spec, state_dict_adapter=None))
    config.model.name = "synthetic"
    trainer = Trainer(config)
    tokens = torch.randint(1000, (config.training.local_batch_size, config.training.seq_len))
    batches = (({"input": each}, each) for each in repeat(tokens))
    for trainer.step, trainer.gradient_accumulation_steps, log in ((2, 1, "first"), (3, 2, "step"), (4, 1, "half")):
        with logged(Path(f"{log}.log")):
            trainer.train_step(batches)
            torch.cuda.synchronize()
        if log == "first":
            torch.cuda.reset_peak_memory_stats()
    peaks = {"peak": torch.cuda.max_memory_allocated(), "reserved": torch.cuda.max_memory_reserved()}
    Path("measured.json").write_text(json.dumps(peaks))
    os._exit(0)
