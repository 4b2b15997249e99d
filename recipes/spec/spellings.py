"""What other tools call our options: torchrun, sbatch, and the training scripts of diffusers and transformers."""

from collections.abc import Collection

from recipes.spec.faults import closest

# These mean just what ours do, so a command line takes them. Of several, the one that the family has counts.
SAME = {
    "learning_rate": "lr",
    "lr_scheduler": "lr_schedule",
    "lr_scheduler_type": "lr_schedule",
    "lr_warmup_steps": "warmup_steps",
    "max_train_steps": "max_steps",
    "num_train_epochs": "epochs",
    "adam_weight_decay": "weight_decay",
    "adam_epsilon": "adam_eps",
    "max_grad_norm": "clip_grad",
    "mixed_precision": "precision",
    "rank": "lora_rank",
    "pretrained_model_name_or_path": "init_from",
    "model_name_or_path": "init_from",
    "resume_from_checkpoint": "resume",
    "checkpointing_steps": "save_every",
    "save_steps": "save_every",
    "checkpoints_total_limit": "keep_last",
    "save_total_limit": "keep_last",
    "output_dir": "log_dir",
    "train_data_dir": "data",
    "instance_data_dir": "data",
    "dataloader_num_workers": "loader_processes",
    "max_sequence_length": "text_length seq_length",
    "max_seq_length": "seq_length",
    "num_frames": "frames",
    "guidance_scale": "guidance",
    "proportion_empty_prompts": "caption_dropout",
    "prediction_type": "objective",
    "num_processes": "num_gpus",
    "ntasks": "num_gpus",
    "gpus": "num_gpus",
    "ntasks_per_node": "gpus_per_node",
    "time": "time_limit",
    "container_mounts": "mounts",
}
# These only come near, so they are suggested.
NEAR = {
    **dict.fromkeys(("nodes", "nnodes", "num_nodes", "world_size", "devices"), "num_gpus"),
    **dict.fromkeys(("nproc_per_node", "gres", "gpus_per_task"), "gpus_per_node"),
    **dict.fromkeys(("resolution", "image_size", "size"), "height"),
    **dict.fromkeys(("train_batch_size", "per_device_train_batch_size", "mbs"), "micro_batch_size"),
    **dict.fromkeys(("batch_size", "batch", "gradient_accumulation_steps", "gbs"), "global_batch_size"),
    **dict.fromkeys(("gradient_checkpointing", "activation_checkpointing"), "recompute"),
    **dict.fromkeys(("steps", "iters", "train_iters", "num_steps"), "max_steps"),
    **dict.fromkeys(("dataset", "dataset_name", "data_dir", "data_path"), "data"),
    **dict.fromkeys(("validation_steps", "eval_steps", "validation_epochs"), "val_every"),
    **dict.fromkeys(("output", "error", "chdir", "logging_dir", "out"), "log_dir"),
    **dict.fromkeys(("dtype", "bf16", "fp16", "fp8"), "precision"),
    **dict.fromkeys(("lora", "use_lora", "peft"), "finetune"),
    **dict.fromkeys(("seq_len", "max_length", "block_size"), "seq_length text_length"),
    **dict.fromkeys(("checkpoint", "weights", "pretrained"), "init_from"),
    "validation_prompt": "sample_prompt",
    "instance_prompt": "trigger",
    "report_to": "wandb",
    "warmup_ratio": "warmup_steps",
    "requeue": "requeues",
    "export": "env",
    "tensor_model_parallel_size": "tp",
    "pipeline_model_parallel_size": "pp",
    "expert_model_parallel_size": "ep",
}


def same_as(name: str, known: Collection[str]) -> str | None:
    return next((ours for ours in SAME.get(name, "").split() if ours in known), None)


def meant_by(name: str, known: Collection[str]) -> str | None:
    """The known name with that meaning. A name of another tool's is never taken for a slip of the keys."""
    if name in SAME or name in NEAR:
        return next((ours for ours in (SAME | NEAR)[name].split() if ours in known), None)
    return closest(name, known)
