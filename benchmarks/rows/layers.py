"""raymill's CPU layers against torch's and transformers', forward and backward, on 1,000 tokens of SmolLM2's width."""

from collections.abc import Callable, Iterator
from functools import partial

from benchmarks.harness import Comparison, Sample, Setting, timed

TOKENS, HEADS, SIZE, WIDE = 1000, 9, 64, 1536
NAMES = ("linear", "rms-norm", "dropout", "rotary")


def layers(name: str) -> tuple[Callable, Callable]:
    import torch
    from torch.nn import functional
    from transformers.models.llama.modeling_llama import rotate_half

    from raymill.ops import cpu, rotary

    matrix, vector = (torch.randn(*rows, HEADS * SIZE, requires_grad=True) for rows in ([WIDE], []))
    angles = torch.randn(TOKENS, SIZE // 2).repeat(1, 2)
    cos, sin = angles.cos(), angles.sin()

    def stock_rotary(values):
        heads = values.view(TOKENS, HEADS, SIZE).transpose(0, 1)
        return (heads * cos + rotate_half(heads) * sin).transpose(0, 1)

    return {
        "linear": (lambda x: cpu.linear(x, matrix), lambda x: functional.linear(x, matrix)),
        "rms-norm": (
            lambda x: cpu.rms_norm(x, vector, 1e-5),
            lambda x: functional.rms_norm(x, vector.shape, vector, 1e-5),
        ),
        "dropout": (lambda x: cpu.dropout(x, 0.1), lambda x: functional.dropout(x, 0.1)),
        "rotary": (lambda x: rotary.rotate(x.view(TOKENS, HEADS, SIZE), cos, sin), stock_rotary),
    }[name]


def passes(name: str, stock: bool, setting: Setting) -> Iterator[Sample]:
    import torch

    from raymill import process

    process.claim()
    process.keep_freed_memory()  # on both sides
    torch.manual_seed(0)
    layer, values = layers(name)[stock], torch.randn(TOKENS, HEADS * SIZE, requires_grad=True)
    grad = torch.randn_like(layer(values))
    layer(values).backward(grad)
    check = None if name == "dropout" else values.grad.norm().item()
    while True:
        yield Sample(min(timed(lambda: layer(values).backward(grad))[0] for _ in range(30)), check=check)


def comparisons(device: str) -> Iterator[Comparison]:
    for name in NAMES if device == "cpu" else ():
        yield Comparison(
            f"layers-{name}", "passes", {"raymill": partial(passes, name, False), "stock": partial(passes, name, True)}
        )
