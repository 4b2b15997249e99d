"""Rules for tensor, pipeline, context and expert parallelism."""

from math import gcd

from recipes.checks.registry import divisors, rule, warning
from recipes.estimate.devices import devices
from recipes.spec.faults import Findings
from recipes.spec.fixes import drop, one_of, use
from recipes.spec.options import as_typed
from recipes.spec.plan import Plan


@rule
def unsupported_layout(plan: Plan) -> Findings:
    """The model can run with each kind of parallelism that is asked for."""
    reasons = dict(plan.architecture.ruled_out)
    if not plan.architecture.expert_dimensions():
        reasons |= dict.fromkeys(("ep", "etp"), "it has no experts")
    for name, reason in reasons.items():
        value = getattr(plan.parallelism, name)
        off = False if isinstance(value, bool) else 1
        if value != off:
            yield f"{plan.model} cannot run with {as_typed(name, value)}: {reason}", use(**{name: off})


@rule
def tensor_parallel(plan: Plan) -> Findings:
    """TP divides the attention heads, the key-value groups and the split layers of every tower."""
    tp, sizes = plan.parallelism.tp, plan.architecture.split_dimensions()
    if uneven := [f"{size} {name}" for name, size in sizes.items() if size % tp]:
        yield f"--tp {tp} does not divide {', '.join(uneven)}", one_of("tp", divisors(gcd(*sizes.values())))


@rule
def sequence_parallel(plan: Plan) -> Findings:
    """Sequence parallelism needs TP. Experts under TP need sequence parallelism."""
    layout = plan.parallelism
    if layout.sequence_parallel and layout.tp == 1 and "sequence_parallel" not in plan.architecture.ruled_out:
        yield (
            "--sequence-parallel splits across tensor parallel ranks, and --tp is 1",
            use(sequence_parallel=False),
            "tp",
        )
    if not layout.sequence_parallel and layout.tp > 1 and plan.architecture.expert_dimensions():
        yield f"experts under --tp {layout.tp} need sequence parallelism", use(sequence_parallel=True), "tp"


@rule
def pipeline(plan: Plan) -> Findings:
    """PP x VP divides the layers, and VP needs PP."""
    layout, layers = plan.parallelism, plan.architecture.pipeline_layers
    if layout.vp > 1 and layout.pp == 1:
        yield f"--vp {layout.vp} interleaves pipeline stages, and --pp is 1", use(vp=1), "pp"
    elif layers % layout.pp:
        yield f"--pp {layout.pp} does not divide {layers} layers", one_of("pp", divisors(layers))
    elif layers % (layout.pp * layout.vp):
        yield (
            f"{layout.pp} (--pp) x {layout.vp} (--vp) = {layout.pp * layout.vp} does not divide {layers} layers",
            one_of("vp", divisors(layers // layout.pp)),
            "pp",
            "vp",
        )


@rule
def experts(plan: Plan) -> Findings:
    """EP divides the number of experts, and ETP their hidden size."""
    if dimensions := plan.architecture.expert_dimensions():
        count, hidden = dimensions
        layout = plan.parallelism
        if count % layout.ep:
            yield f"--ep {layout.ep} does not divide {count} experts", one_of("ep", divisors(count))
        if hidden % layout.etp:
            yield (
                f"--etp {layout.etp} does not divide the experts' {hidden} hidden units",
                one_of("etp", divisors(hidden)),
            )


@warning
def tensor_parallel_across_nodes(plan: Plan) -> Findings:
    """Tensor parallel ranks talk in every layer, so they should share a node."""
    tp, per_node = plan.parallelism.tp, plan.hardware.gpus_per_node
    if plan.hardware.nodes > 1 and per_node % tp:
        yield f"--tp {tp} spans nodes of {per_node} GPUs", use(tp=gcd(tp, per_node)) | "none, if NVLink joins the nodes"


@warning
def no_nvlink(plan: Plan) -> Findings:
    """TP and EP exchange activations in every layer, and user buffers are for switches. PCIe serves neither well."""
    gpu = plan.hardware.gpu
    if not (joined := getattr(devices().get(gpu), "nvlink_gpus", None)):
        return
    lack = f"{gpu} has no NVLink" if joined == 1 else f"NVLink joins at most {joined} of {gpu}"
    for name in ("tp", "ep"):
        if (size := getattr(plan.parallelism, name)) > joined:
            yield f"{as_typed(name, size)} waits for PCIe in every layer: {lack}", use(**{name: gcd(size, joined)})
    if plan.sharding.nccl_ub and not plan.communication.sharp:
        yield f"--nccl-ub has no NVLink switch to reduce in: {lack}", drop("nccl_ub")
