"""The parts of a recipe that every family shares. Presets override the defaults given here."""

import re
from dataclasses import dataclass

from recipes.spec.options import option

MOST_DEVICES = 131_072
AUTO = "auto"
CPU = "cpu"
PRESET_GPU = "h100"
TE = "transformer_engine"
WSD_DECAY = 0.1  # the share of a run in which the rate falls
REPLICA_AXES = ("tp", "pp", "cp")


def gpu_name(text: str) -> str:
    """A GPU's name as the table has it: `NVIDIA GeForce RTX 4090` and `rtx4090` are rtx-4090."""
    words = re.sub(r"^(nvidia[\s_-]+)?(geforce[\s_-]+)?", "", text.strip().lower())
    return re.sub(r"^rtx(?=\d|pro)", "rtx-", re.sub(r"\s+|(?<=^rtx)_", "-", words))


@dataclass(frozen=True)
class Hardware:
    gpu: str = option(
        PRESET_GPU,
        "GPU type, or cpu for CPU ranks; detected for a local run",
        full_size=True,
        aliases=("-g",),
        normalize=gpu_name,
    )
    num_gpus: int = option(
        8, "number of devices, one rank on each", most=MOST_DEVICES, full_size=True, aliases=("-ng", "--num_gpus")
    )
    gpus_per_node: int = option(
        8, "devices on each node", most=MOST_DEVICES, full_size=True, aliases=("-gn", "--gpus_per_node")
    )
    gpu_memory_gb: float | None = option(
        None, "memory of one GPU in GB; needed for a type that is not in the table", most=100_000, full_size=True
    )

    @property
    def is_cpu(self) -> bool:
        return self.gpu == CPU

    @property
    def nodes(self) -> int:
        return -(-self.num_gpus // self.gpus_per_node)

    def __str__(self) -> str:
        if self.is_cpu:
            return f"{self.num_gpus} CPU rank{'s' if self.num_gpus > 1 else ''}"
        return f"{self.num_gpus} x {self.gpu}"


@dataclass(frozen=True)
class Parallelism:
    tp: int = option(1, "tensor parallel size", most=1024, aliases=("-tp", "--tensor_parallel_size"))
    pp: int = option(1, "pipeline parallel size", most=1024, aliases=("-pp", "--pipeline_parallel_size"))
    vp: int = option(
        1,
        "virtual pipeline stages on each pipeline rank",
        most=1024,
        aliases=("-vp", "--virtual_pipeline_parallel_size"),
    )
    cp: int = option(1, "context parallel size", most=1024, aliases=("-cp", "--context_parallel_size"))
    ep: int = option(1, "expert parallel size", most=1024, aliases=("-ep", "--expert_parallel_size"))
    etp: int = option(
        1,
        "tensor parallel size within experts; follows --tp when unset",
        most=1024,
        aliases=("-et", "--expert_tensor_parallel_size"),
    )
    sequence_parallel: bool = option(False, "split the sequence across tensor parallel ranks; follows --tp when unset")

    @property
    def replica_size(self) -> int:
        """Devices that together hold one copy of the model."""
        return self.tp * self.pp * self.cp

    @property
    def expert_replica_size(self) -> int:
        """Devices that together hold one copy of the experts."""
        return self.etp * self.ep * self.pp


@dataclass(frozen=True)
class Sharding:
    fsdp: bool = option(
        False, "shard weights, gradients and optimizer state with Megatron-FSDP", aliases=("-fsdp", "--use_mcore_fsdp")
    )
    fsdp_double_buffer: bool = option(
        False,
        "gather FSDP's weights in two persistent buffers, and reduce its gradients in a third; turns FSDP on",
        aliases=("-fsdp_db", "--use_fsdp_double_buffer"),
    )
    double_buffer_pool: str = option(
        "all", "double-buffer all blocks, or only the most numerous kind as Megatron does", choices=("all", "megatron")
    )
    nccl_ub: bool = option(
        False,
        "register communication buffers with NCCL; under FSDP, turns double buffering on",
        aliases=("-ubr", "--use_user_buffer_registration"),
    )
    distributed_optimizer: bool = option(True, "shard the optimizer state across data parallel ranks")


@dataclass(frozen=True)
class Communication:
    overlap_grad_reduce: bool = option(True, "reduce gradients during the backward pass")
    overlap_param_gather: bool = option(
        False, "gather updated weights during the forward pass; on under FSDP, and in most full presets"
    )
    tp_comm_overlap: bool = option(
        False, "overlap tensor parallel collectives with their matrix products", needs=TE, offered=True
    )
    sharp: bool = option(
        False, "reduce data parallel gradients in InfiniBand switches", needs="gpu", aliases=("-sharp", "--use_sharp")
    )
    nccl_communicator_config: str | None = option(
        None,
        "YAML file of NCCL settings for each of Megatron's process groups",
        path=True,
        needs="gpu",
        aliases=("--nccl_communicator_config_path",),
    )


@dataclass(frozen=True)
class Kernels:
    # Unset on CPU ranks, and in plans from before the option. Those take Transformer Engine if it can be imported.
    library: str | None = option(
        None,
        "whose layers run: torch's, or Transformer Engine's; te where a flag needs it, and else torch",
        name="kernels",
        choices=("te", "torch"),
        synonyms={"transformer_engine": "te", "transformer-engine": "te", "pytorch": "torch"},
    )
    compile: bool = option(False, "compile each repeated block; on for GPUs, in the layouts that allow it")
    fp8_recipe: str = option(
        "ds",
        "FP8 scaling: delayed, current, MXFP8, or by sub-channel blocks",
        choices=("ds", "cs", "mxfp8", "ss"),
        synonyms={"delayed": "ds", "tensorwise": "cs", "blockwise": "ss"},
        needs=TE,
        aliases=("-fr", "--fp8_recipe"),
    )
    keep_fp8_transpose_cache: bool = option(
        False,
        "keep the transposed FP8 weights when FSDP releases a block",
        needs=TE,
        aliases=("--keep_fsdp_fp8_transpose_cache",),
    )
    cuda_graphs: bool = option(
        False, "replay each language block as a CUDA graph", needs=TE, offered=True, aliases=("-cg", "--cuda_graphs")
    )
    te_op_fuser: bool = option(
        False, "fuse each MLP with Transformer Engine's fuser", needs=TE, offered=True, aliases=("--use_te_op_fuser",)
    )
    te_activation: bool = option(
        False, "use Transformer Engine's activation function", needs=TE, offered=True, aliases=("--use_te_act_func",)
    )
    fp8_activation_input: bool = option(
        False,
        "save the activation function's input for backward in FP8",
        needs=TE,
        offered=True,
        aliases=("--act_func_fp8_input_store",),
    )


@dataclass(frozen=True)
class Batch:
    micro_batch_size: int = option(
        1,
        "samples in one forward pass of one replica; auto takes the most that fit",
        words=(AUTO,),
        most=2**20,
        full_size=True,
        aliases=("-mb", "--micro_batch_size"),
    )
    global_batch_size: int = option(
        1, "samples in one optimizer step", full_size=True, aliases=("-gb", "--global_batch_size")
    )
    per_device_batch_size: float | None = option(
        None,
        "the global batch over the number of devices; at 0.25, four devices split the sequence of each sample",
        least=0.0019,
        most=2**20,
        full_size=True,
    )


@dataclass(frozen=True)
class Training:
    max_steps: int = option(100, "optimizer steps to run; follows the size of --data", aliases=("-ms", "--max_steps"))
    epochs: float | None = option(
        None, "passes over --data; sets --max-steps", least=0.000001, most=100_000, full_size=True
    )
    max_tokens: int | None = option(
        None, "tokens to train on, such as 10B; sets --max-steps", most=10**15, full_size=True
    )
    val_every: int | None = option(
        None, "validate every N steps, and at the end; about ten times when unset", full_size=True
    )
    seed: int = option(1234, "seed of the weights, the data order and the noise", least=0)
    precision: str = option(
        "bf16",
        "type of the arithmetic; fp8 keeps bf16 weights",
        choices=("bf16", "fp32", "fp8"),
        aliases=("-c", "--compute_dtype"),
    )
    grad_precision: str = option(
        "fp32", "type in which gradients are summed and reduced; bf16 halves their bytes", choices=("fp32", "bf16")
    )


@dataclass(frozen=True)
class Optimizer:
    lr: float = option(1e-4, "AdamW's peak learning rate", least=0, most=1000)
    lr_schedule: str = option(
        "constant",
        "how the rate falls after warm-up; wsd holds it, and falls in the last tenth; cosine with --min-lr",
        choices=("constant", "cosine", "linear", "wsd"),
        synonyms={"warmup_stable_decay": "wsd", "constant_with_warmup": "constant"},
    )
    min_lr: float = option(0.0, "the floor at which the rate's decay ends", least=0, most=1000)
    warmup_steps: int = option(0, "steps of linear warm-up", least=0)
    warmup_ratio: float | None = option(None, "the warm-up's share of the run; sets --warmup-steps", least=0, most=0.9)
    weight_decay: float = option(0.0, "AdamW's weight decay", least=0, most=1000)
    adam_beta1: float = option(0.9, "decay of AdamW's mean of gradients", least=0, most=0.999999)
    adam_beta2: float = option(0.999, "decay of AdamW's mean of squares", least=0, most=0.999999)
    adam_eps: float = option(1e-8, "added to AdamW's denominator", least=1e-30, most=1)
    clip_grad: float = option(1.0, "largest gradient norm; 0 turns clipping off", least=0)
    ema: float | None = option(
        None, "keep a moving average of the trained weights, with this decay, for export", least=0.01, most=0.999999
    )


@dataclass(frozen=True)
class Memory:
    recompute: str = option(
        "none", "recompute whole blocks, or selected modules, in every tower", choices=("none", "full", "selective")
    )
    recompute_layers: int | None = option(
        None,
        "recompute only the first N blocks of each tower and pipeline stage; turns recompute on",
        aliases=("-rl", "--recompute_layers"),
        least=0,
    )
    recompute_modules: tuple[str, ...] = option(
        (),
        "what selective recompute covers, both when unset; turns it on",
        choices=("core_attn", "mlp"),
        aliases=("-rm", "--recompute_modules"),
    )
    offload_layers: int = option(
        0,
        "keep the activations of each tower's first N blocks in host memory",
        least=0,
        aliases=("-ol", "--activation_offload_layers"),
    )
    memory_check: bool = option(True, "choose unset options to fit the GPU, and refuse a plan whose peak exceeds it")


@dataclass(frozen=True)
class Tuning:
    finetune: str = option(
        "none",
        "fine-tune all weights, or LoRA adapters",
        choices=("none", "full", "lora"),
        aliases=("-f", "--finetuning"),
        synonyms={"sft": "full"},
    )
    freeze: tuple[str, ...] = option(
        (), "towers that are not trained, or none", choices=("vision", "projector", "language")
    )
    lora_rank: int = option(16, "rank of the LoRA adapters", most=4096)
    lora_alpha: float = option(32.0, "LoRA's scale is alpha over rank", least=0.001, most=100_000)
    lora_targets: tuple[str, ...] = option(
        (), "the layers that get adapters; all when unset", choices=("attention", "mlp", "modulation")
    )
    lora_dropout: float = option(0.0, "the share of an adapter's inputs that training drops", least=0, most=0.9)
    lora_separate: bool = option(False, "give q, k and v, and an MLP's gate, adapters of their own, as peft does")
    lora_tokens: tuple[str, ...] = option(
        (),
        "the ids of tokens whose embeddings LoRA trains too, or none; when unset, the chat marks that the model lacks",
        separator=",",
    )

    @property
    def token_ids(self) -> list[int]:
        return sorted({int(each) for each in self.lora_tokens if each.isdecimal() and len(each) < 10})
