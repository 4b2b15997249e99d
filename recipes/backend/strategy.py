"""From a recipe to NeMo's strategy, precision plugin and optimizer."""

from math import ceil
from typing import Any

from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig
from nemo import lightning as nl
from nemo.lightning.pytorch.optim import CosineAnnealingScheduler, WarmupAnnealingScheduler
from nemo.lightning.pytorch.optim.lr_scheduler import WarmupHoldAnnealScheduler

from recipes.backend.device import dtype_of
from recipes.backend.optim.step import ShardedOptimizer
from recipes.spec.features.fsdp import shard_size
from recipes.spec.features.optimizer import WSD_DECAY
from recipes.spec.plan import Plan

FP8_RECIPES = {"ds": "delayed", "cs": "tensorwise", "mxfp8": "mxfp8", "ss": "blockwise"}


def fp8_of(plan: Plan) -> dict[str, Any]:
    """Transformer Engine's FP8 under Megatron's names, which the precision plugin and the model's config share."""
    if plan.fp8_library != "te":
        return {}
    scaling = FP8_RECIPES[plan.kernels.fp8_recipe]
    return {"fp8": "hybrid", "fp8_recipe": scaling, "fp8_amax_history_len": 1024, "fp8_amax_compute_algo": "max"}


def layout_of(plan: Plan) -> dict[str, Any]:
    """The layout under Megatron's names, which the strategy and every model config share."""
    layout = plan.parallelism
    return {
        "tensor_model_parallel_size": layout.tp,
        "pipeline_model_parallel_size": layout.pp,
        "virtual_pipeline_model_parallel_size": layout.vp if layout.vp > 1 else None,
        "context_parallel_size": layout.cp,
        "expert_model_parallel_size": layout.ep,
        "expert_tensor_parallel_size": layout.etp if plan.architecture.expert_dimensions() else None,
        "sequence_parallel": layout.sequence_parallel,
        "pipeline_dtype": dtype_of(plan),
    }


def make_strategy(plan: Plan) -> nl.MegatronStrategy:
    sharding, communication = plan.sharding, plan.communication
    ddp = DistributedDataParallelConfig(
        use_megatron_fsdp=sharding.fsdp,
        data_parallel_sharding_strategy="optim_grads_params" if sharding.fsdp else "no_shard",
        fsdp_double_buffer=sharding.fsdp_double_buffer,
        # For the weights outside the blocks. In one bucket, their gradients would take memory all through backward.
        bucket_size=2**22 if sharding.fsdp_double_buffer else None,
        nccl_ub=sharding.nccl_ub,
        use_distributed_optimizer=sharding.distributed_optimizer,
        overlap_grad_reduce=communication.overlap_grad_reduce,
        overlap_param_gather=communication.overlap_param_gather,
        keep_fp8_transpose_cache=plan.kernels.keep_fp8_transpose_cache,
        # FSDP would keep fp32 weights twice, and master weights on the GPU.
        preserve_fp32_weights=plan.training.precision != "fp32" and not plan.memory.offload_optimizer,
        grad_reduce_in_fp32=plan.training.grad_precision == "fp32",
        disable_symmetric_registration=not sharding.nccl_symmetric,
    )
    return nl.MegatronStrategy(
        **layout_of(plan),
        ddp=ddp,
        num_distributed_optimizer_instances=plan.data_parallel_size * plan.parallelism.cp // shard_size(plan),
        fsdp="megatron" if sharding.fsdp else None,
        save_ckpt_format="fsdp_dtensor" if sharding.fsdp else "torch_dist",
        use_sharp=communication.sharp,
        nccl_communicator_config_path=communication.nccl_communicator_config,
        use_te_rng_tracker=plan.kernels.cuda_graphs,
        ckpt_async_save=False,
        process_group_backend="gloo" if plan.hardware.is_cpu else "nccl",
    )


def make_precision(plan: Plan) -> nl.MegatronMixedPrecision:
    name = "32" if plan.training.precision == "fp32" else "bf16-mixed"
    return nl.MegatronMixedPrecision(
        precision=name,
        params_dtype=dtype_of(plan),
        grad_reduce_in_fp32=plan.training.grad_precision == "fp32",
        **fp8_of(plan),
    )


def make_optimizer(plan: Plan) -> ShardedOptimizer:
    settings = plan.optimizer
    config = OptimizerConfig(
        optimizer="adam",
        lr=settings.lr,
        weight_decay=settings.weight_decay,
        adam_beta1=settings.adam_beta1,
        adam_beta2=settings.adam_beta2,
        adam_eps=settings.adam_eps,
        clip_grad=settings.clip_grad,
        use_distributed_optimizer=plan.sharding.distributed_optimizer,
    )
    return ShardedOptimizer(config=config, lr_scheduler=_scheduler(plan)).follow(plan)


def _scheduler(plan: Plan) -> Any:
    settings, steps = plan.optimizer, plan.training.max_steps
    floor = settings.lr if settings.lr_schedule == "constant" else settings.min_lr
    if settings.lr_schedule == "wsd":
        held = max(steps - ceil(WSD_DECAY * steps) - settings.warmup_steps, 0)
        # NeMo takes these as shares of the run, and rounds them down to steps.
        warmup, hold = ((count + 0.5) / steps for count in (settings.warmup_steps, held))
        return WarmupHoldAnnealScheduler(warmup, hold, steps, min_lr=floor)
    course = {"max_steps": steps, "warmup_steps": settings.warmup_steps, "min_lr": floor}
    is_linear = settings.lr_schedule == "linear"
    return WarmupAnnealingScheduler(**course) if is_linear else CosineAnnealingScheduler(**course, constant_steps=0)
