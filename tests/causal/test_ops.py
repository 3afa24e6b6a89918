import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from raymill.objectives.next_token import Logits, cross_entropy
from raymill.ops.attention import attend
from raymill.ops.cpu import linear
from raymill.ops.segments import Segments


def assert_same(ours, theirs, inputs, tolerance=1e-4):
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)
    outer = torch.randn_like(ours)
    for mine, wanted in zip(*(torch.autograd.grad(y, inputs, outer) for y in (ours, theirs)), strict=True):
        torch.testing.assert_close(mine, wanted, rtol=tolerance, atol=tolerance)


def random(*shapes, scale=1.0):
    torch.manual_seed(0)
    return [(torch.randn(shape) * scale).requires_grad_() for shape in shapes]


@settings(max_examples=40)
@given(
    st.lists(st.integers(1, 90), min_size=1, max_size=6),
    st.booleans(),
    st.sampled_from([None, 3]),
    st.sampled_from([None, 2.0]),
)
def test_attention_equals_a_dense_mask(lengths, causal, window, cap):
    count, window = sum(lengths), window if causal else None
    inputs = query, key, value = random((count, 4, 8), (count, 2, 8), (count, 2, 8))
    example, distance = (
        torch.repeat_interleave(torch.tensor(lengths)),
        torch.arange(count)[:, None] - torch.arange(count),
    )
    seen = (example[:, None] == example) & ((distance >= 0) | (not causal)) & (distance < (window or count))
    scores = torch.einsum("qhd,khd->hqk", query, key.repeat_interleave(2, 1)) / 8**0.5
    weights = (torch.tanh(scores / cap) * cap if cap else scores).masked_fill(~seen, -torch.inf).softmax(-1)
    ours = attend(*inputs, Segments(np.array(lengths), query.device), causal=causal, window=window, softcap=cap)
    assert_same(ours, torch.einsum("hqk,khd->qhd", weights, value.repeat_interleave(2, 1)), inputs)


def test_attention_dropout_is_applied_and_keeps_the_mean():
    (query,), ones = random((400, 2, 8)), torch.ones(400, 2, 8)
    result = attend(query, query * 0, ones, Segments(np.array([200, 200]), query.device), causal=False, dropout=0.3)
    assert result.std() > 0.02
    assert result.mean().item() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("scale, cap, smoothing", [(1, None, 0), (0.5, 3.0, 0.1)])
def test_the_chunked_loss_equals_whole_logits(scale, cap, smoothing):
    inputs = hidden, *weights = random((1100, 64), (6000, 64), (3000, 64), scale=0.5)
    targets, logits = torch.randint(9000, (1100,)), scale * hidden @ torch.cat(weights).T
    logits = cap * torch.tanh(logits / cap) if cap else logits
    ours = cross_entropy(Logits(hidden, weights, scale, cap), targets, smoothing=smoothing)[0]
    assert_same(ours, functional.cross_entropy(logits, targets, reduction="sum", label_smoothing=smoothing), inputs)
    with torch.no_grad():
        assert cross_entropy(Logits(hidden, weights), logits.argmax(1))[2] >= 1095


@pytest.mark.parametrize("transposed", [False, True])
def test_large_products(transposed):
    inputs = rows, weight, bias = random((2, 150, 256), (256, 256), (256,), scale=0.3)
    weight = weight.T if transposed else weight
    assert_same(linear(rows, weight, bias), functional.linear(rows, weight, bias), inputs)
