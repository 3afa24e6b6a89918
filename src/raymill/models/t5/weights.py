"""`model/`: a transformers T5, the layers before it, and the settings of its features."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from raymill import storage
from raymill.config.seq2seq import Config, Model
from raymill.errors import InputError, blame
from raymill.models.t5.model import EPSILON, MAX_DISTANCE, Frontend, Transcriber
from raymill.sources.frames import audio
from raymill.sources.frames.layout import FLOOR, FrameLayout, read_layout
from raymill.sources.frames.notes import EOS

FEATURES = "features.json"
_T5, _FRONTEND = "model.safetensors", "frontend.safetensors"


def write_features(layout: FrameLayout, scaling: dict[str, Any], sound: audio.Spectrogram | None, folder: Path) -> None:
    settings = asdict(sound) | {"log_floor": FLOOR} if sound and layout.features != "plain" else {}
    (folder / FEATURES).write_bytes(layout.as_json(**settings, mean=scaling["mean"], std=scaling["std"]))


def read_features(folder: str) -> tuple[FrameLayout, dict[str, Any]]:
    if not storage.exists(location := storage.join(folder, FEATURES)):
        raise InputError(f"{folder} is no seq2seq model: it lacks {FEATURES}")
    with blame(location):
        return read_layout(storage.read_bytes(location))


def _attention(prefix: str, projections: list[Tensor], out: Tensor) -> Iterator[tuple[str, Tensor]]:
    parts = [part for fused in projections for part in fused.split(out.shape[1])]
    return ((f"{prefix}.{name}.weight", part) for name, part in zip("qkvo", [*parts, out], strict=True))


def t5_weights(model: Transcriber) -> dict[str, Tensor]:
    """Views of the weights, by their names in transformers' `T5ForConditionalGeneration`."""
    named: dict[str, Tensor] = {"shared.weight": model.embedding}
    for stack in ("encoder", "decoder"):
        first = f"{stack}.block.0.layer.0.SelfAttention"
        named[f"{first}.relative_attention_bias.weight"] = getattr(model, f"{stack}_bias").weight
        named[f"{stack}.final_layer_norm.weight"] = getattr(model, f"{stack}_norm").weight
        for number, layer in enumerate(getattr(model, stack)):
            at, norms = f"{stack}.block.{number}.layer", [layer.own_norm, layer.wide_norm]
            named.update(_attention(f"{at}.0.SelfAttention", [layer.own_qkv.weight], layer.own_out.weight))
            if stack == "decoder":
                projections = [layer.cross_q.weight, layer.cross_kv.weight]
                named.update(_attention(f"{at}.1.EncDecAttention", projections, layer.cross_out.weight))
                norms.insert(1, layer.cross_norm)
            named |= {f"{at}.{place}.layer_norm.weight": norm.weight for place, norm in enumerate(norms)}
            wide = f"{at}.{len(norms) - 1}.DenseReluDense"
            named |= {f"{wide}.wi.weight": layer.wide_in.weight, f"{wide}.wo.weight": layer.wide_out.weight}
    return {name: weight.detach() for name, weight in named.items()}


def _files(model: Transcriber) -> dict[str, dict[str, Tensor]]:
    return {_T5: t5_weights(model), _FRONTEND: model.frontend.state_dict()}


def _t5_config(shape: Model, layout: FrameLayout) -> dict[str, Any]:
    return {
        "architectures": ["T5ForConditionalGeneration"],
        "model_type": "t5",
        "vocab_size": layout.tokens,
        "d_model": shape.hidden,
        "d_kv": shape.head_size,
        "d_ff": shape.feed_forward,
        "num_layers": shape.layers,
        "num_heads": shape.heads,
        "relative_attention_num_buckets": shape.relative_buckets,
        "relative_attention_max_distance": MAX_DISTANCE,
        "dropout_rate": shape.dropout,
        "layer_norm_epsilon": EPSILON,
        "feed_forward_proj": "relu",
    }


def save(model: Transcriber, folder: Path, config: Config) -> None:
    for name, weights in _files(model).items():
        own = {key: weight.to("cpu", copy=True) for key, weight in weights.items()}
        safetensors.torch.save_file(own, folder / name, {"format": "pt"})
    layout, generate = model.layout, config.generate
    tokens = {"eos_token_id": EOS, "pad_token_id": layout.pad, "decoder_start_token_id": layout.pad}
    search = {"num_beams": generate.beams, "max_new_tokens": generate.max_tokens or layout.max_tokens}
    storage.write_json(str(folder / "config.json"), _t5_config(model.shape, layout) | tokens)
    storage.write_json(str(folder / "generation_config.json"), search | tokens)
    write_features(
        layout, {"mean": model.frontend.mean.tolist(), "std": model.frontend.std.tolist()}, model.sound, folder
    )


def check_same_shape(shape: Model, layout: FrameLayout, folder: str) -> None:
    """Weights of equal size can still mean another model, such as with twice the heads of half the size."""
    stored = storage.read_json(storage.join(folder, "config.json"))
    for name, value in _t5_config(shape, layout).items():
        if name != "dropout_rate" and stored.get(name) != value:
            raise InputError(f"in {folder}, T5's {name} is {stored.get(name)}, and the model keys make it {value}")


def _load(model: Transcriber, folder: Path) -> None:
    for name, weights in _files(model).items():
        with blame(str(folder / name), OSError, safetensors.SafetensorError):
            stored = safetensors.torch.load_file(folder / name)
        for key in sorted(stored.keys() | weights.keys()):
            was, now = (list(side[key].shape) if key in side else "absent" for side in (stored, weights))
            if was != now:
                raise InputError(f"{key} is {was} in {folder}, and {now} with these model keys")
            weights[key].copy_(stored[key])


def build(config: Config, assets: Path, start: str | None) -> Transcriber:
    layout, values = read_features(str(assets))
    frontend = Frontend(config.model, layout, values["mean"], values["std"])
    model = Transcriber(config.model, layout, frontend, config.train.label_smoothing)
    model.sound = audio.Spectrogram(values["sample_rate"], values["hop"], values["fft"]) if "hop" in values else None
    if start and torch.get_default_device().type != "meta":
        _load(model, storage.local_folder(start))
    return model
