"""A linear layer in FP8 on torch's kernel, which the CPU has too."""

from math import ceil, log2

import pytest

from tests.ranks import on_ranks


def errors(tokens):
    """How far the output and each gradient are from those of values that were rounded by hand, and from exact ones."""
    import torch

    from recipes.backend.kernels.float8 import linear

    def rounded(values, dtype, most):
        scale = 2.0 ** ceil(log2(values.abs().max() / most))
        return (values / scale).to(dtype).float() * scale

    def by_hand(x, weight, gradient):
        return x @ weight.T + bias, gradient @ weight, gradient[0].T @ x[0]

    torch.manual_seed(0)
    x, weight = (size * torch.randn(*shape) for size, shape in ((900, (1, tokens, 32)), (0.02, (48, 32))))
    bias, gradient = torch.randn(48), 1e-7 * torch.randn(1, tokens, 48)
    inputs = [each.clone().requires_grad_() for each in (x, weight)]
    output = linear(*inputs, bias)
    found = output, *torch.autograd.grad(output, inputs, gradient)
    e4m3 = [rounded(each, torch.float8_e4m3fn, 448) for each in (x, weight)]
    references = by_hand(*e4m3, rounded(gradient, torch.float8_e5m2, 57344)), by_hand(x, weight, gradient)
    return [[((a - b).norm() / b.norm()).item() for a, b in zip(found, each, strict=True)] for each in references]


@pytest.mark.parametrize("tokens", [32, 21])
def test_the_three_products_are_those_of_scaled_and_rounded_values(tokens):
    """Unscaled, the inputs would overflow and the gradient would vanish."""
    ((from_rounded, from_exact),) = on_ranks(1, errors, tokens)
    assert max(from_rounded) < 1e-5
    assert min(from_exact) > 0.01 and max(from_exact) < 0.1


def marked_layers(family, model):
    from recipes.backend.transforms.float8 import use_float8
    from tests.helpers import recipe_of

    module, data, trainer, _ = recipe_of(family, model, finetune="lora", lora_rank=16, num_gpus=1, max_steps=1).build()
    trainer.fit(module, data)
    tower = module.towers[-1]
    use_float8(tower)
    return sorted(name for name, layer in tower.blocks[0].named_modules() if hasattr(layer, "is_float8"))


def test_adapters_routers_and_routed_experts_are_left_in_bf16():
    (names,) = on_ranks(1, marked_layers, "llm", "tiny-qwen3-moe")
    assert names == ["self_attention.linear_proj.to_wrap", "self_attention.linear_qkv.to_wrap"]


def graphs_for(lengths):
    import torch

    from recipes.backend.kernels.float8 import linear

    compiled, weight = torch.compile(linear, dynamic=True, backend="aot_eager"), torch.randn(64, 32, requires_grad=True)
    for tokens in lengths:
        compiled(torch.randn(tokens, 1, 32, requires_grad=True), weight, None).sum().backward()
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def test_one_graph_takes_tokens_that_need_padding_and_those_that_do_not():
    assert on_ranks(1, graphs_for, [21, 37, 48]) == [1]
