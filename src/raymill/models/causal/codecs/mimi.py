"""Mimi's encoder on many recordings at once, each with the codes that it gets alone.

transformers' own batches change a recording's last codes, as every layer pads what it is given. Here each layer pads
each recording, and then runs over them end to end, with channels last.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_CACHED_VALUES = 1 << 16
# Layers with fewer weights than this take a recording at a time, so that its values stay in the CPU's cache.
_MANY_WEIGHTS = 300_000
# Rounding moves the gap between two codes' squared distances by less than this, times the length of the frame's vector
# and the distance between the codes. It is twice the 99th percentile on speech.
_NEAR_TIE = 5e-6
_MOST_CODES = 2000  # a recording with more has a near tie so often that trying does not pay
_BATCH_SECONDS = {False: 16, True: 256}  # on a CPU and on a GPU


def suits(model: Any) -> bool:
    config = model.config
    plain = config.model_type == "mimi" and (own := config.encoder_config).use_causal_conv and not own.use_conv_shortcut
    return bool(plain and own.pad_mode == "constant" and own.num_residual_layers == 1 and model.encoder.downsample)


def _elu(values: Tensor, out: Tensor) -> None:
    """On CPU, torch's ELU takes three times as long as this."""
    rows = _CACHED_VALUES // values.shape[1] if values.is_cpu else len(values)
    for part, target in zip(values.split(rows), out.split(rows), strict=True):
        torch.clamp(part, max=0, out=target).mul_(1 / math.log(2)).exp2_().sub_(1).clamp_(min=part)


def _convolve(conv: Any, recordings: Sequence[Tensor], after_elu: bool = True) -> list[Tensor]:
    """A causal convolution of each `[time, channels]`."""
    (size,), (stride,) = conv.kernel_size, conv.stride
    context, counts = size - stride, [-(-len(values) // stride) for values in recordings]
    spans = [context + count * stride for count in counts]
    joined = recordings[0].new_empty(sum(spans), conv.in_channels)
    for values, span in zip(recordings, joined.split(spans), strict=True):
        before, inside, after = span.tensor_split([context, context + len(values)])
        before.zero_()
        after.zero_()
        _elu(values, inside) if after_elu else inside.copy_(values)
    if not hasattr(conv, "channels_last"):  # a copy, as the layout decides how transformers' own pass rounds
        conv.channels_last = conv.weight.mT.contiguous()[:, None].permute(0, 3, 1, 2)
    weight = conv.channels_last
    result = nn.functional.conv2d(joined[None, None].permute(0, 3, 1, 2), weight, conv.bias, (1, stride))[0, :, 0].T
    starts = [sum(spans[:at]) // stride for at in range(len(spans))]
    return [result[start : start + count] for start, count in zip(starts, counts, strict=True)]


def _through(layers: Sequence[Any], recordings: list[Tensor]) -> list[Tensor]:
    for layer in layers:
        if hasattr(layer, "block"):
            changes = _convolve(layer.block[3].conv, _convolve(layer.block[1].conv, recordings))
            recordings = [change.add_(values) for change, values in zip(changes, recordings, strict=True)]
        else:
            recordings = _convolve(layer.conv, recordings, after_elu=layer.layer_idx > 0)
    return recordings


def _latents(encoder: Any, sounds: Sequence[Tensor]) -> list[Tensor]:
    layers = [layer for layer in encoder.encoder_seanet.layers if not isinstance(layer, nn.ELU)]
    large = (at for at, layer in enumerate(layers) if sum(map(torch.numel, layer.parameters())) > _MANY_WEIGHTS)
    first = next(large, 0)
    frames = _through(layers[first:], [_through(layers[:first], [sound[:, None]])[0] for sound in sounds])
    # The transformer is causal, so padding at the end changes nothing.
    hidden = encoder.encoder_transformer(nn.utils.rnn.pad_sequence(frames, batch_first=True), use_cache=False)[0]
    conv, padded = encoder.downsample.conv, []
    (stride,) = conv.stride
    for row, own in zip(hidden, frames, strict=True):  # the last layer pads by repeating the ends
        padded.append(row[torch.arange(-stride, len(own) + -len(own) % stride).clamp(0, len(own) - 1)])
    return [result[1:] for result in _convolve(conv, padded, after_elu=False)]


def _quantize(quantizer: Any, frames: Tensor, codebooks: int) -> tuple[Tensor, Tensor]:
    """The codes, and for each frame whether it has a near tie."""
    codes, tied = list[Tensor](), frames.new_zeros(len(frames), dtype=torch.bool)
    for part in (quantizer.semantic_residual_vector_quantizer, quantizer.acoustic_residual_vector_quantizer):
        residual = frames @ part.input_proj.weight[..., 0].T if part.input_proj else frames
        noise = residual.norm(dim=1) * _NEAR_TIE
        for layer in part.layers[: codebooks - len(codes)]:
            book = layer.codebook.embed
            distances, nearest = torch.addmm(book.square().sum(1), residual, book.T, alpha=-2).topk(2, largest=False)
            best, second = book[nearest.T]
            tied |= distances[:, 1] - distances[:, 0] <= noise * (best - second).norm(dim=1)
            codes.append(nearest[:, 0])
            residual = residual - best
    return torch.stack(codes), tied


def encode(model: Any, sounds: Sequence[np.ndarray], codebooks: int) -> dict[int, Tensor]:
    """`[codebooks, frames]` by the recording's number. Those in which rounding might decide a code are left out."""
    longest = _MOST_CODES / codebooks / model.config.frame_rate * model.config.sampling_rate
    room, found = _BATCH_SECONDS[model.device.type == "cuda"] * model.config.sampling_rate, dict[int, Tensor]()
    waiting = sorted((at for at, sound in enumerate(sounds) if len(sound) <= longest), key=lambda at: -len(sounds[at]))
    while waiting:
        size = max(1, room // len(sounds[waiting[0]]))
        batch, waiting = waiting[:size], waiting[size:]
        latents = _latents(model.encoder, [torch.from_numpy(sounds[at]).to(model.device) for at in batch])
        (codes, tied), counts = _quantize(model.quantizer, torch.cat(latents), codebooks), list(map(len, latents))
        results = zip(batch, codes.cpu().split(counts, 1), tied.cpu().split(counts), strict=True)
        found |= {at: own for at, own, ties in results if not ties.any()}
    return found
