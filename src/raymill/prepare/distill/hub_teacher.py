"""A teacher that transformers runs."""

from typing import Any

import numpy as np
import torch
import transformers
from torch import nn

from raymill.engine import hardware
from raymill.errors import InputError, blame
from raymill.models.causal.spec import loading, readable
from raymill.ops.cpu import Linear
from raymill.prepare.distill.teacher import Teacher, TeacherFiles


def load(source: TeacherFiles) -> tuple[Any, int]:
    """The model, and the number of its layers that come before the vectors."""
    with loading(source.key, source.name):
        folder = readable(source.name)
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        layers, wanted = config.num_hidden_layers, -1 if source.layer is None else source.layer
        if not -layers - 1 <= wanted <= layers:
            raise InputError(f"--layer: {source.name} has the layers 0 (the embeddings) to {layers}, not {wanted}")
        depth = wanted % (layers + 1)
        # One more than is read, since some models put a norm after whichever layer is their last.
        config.num_hidden_layers = min(layers, depth + 1)
        model, found = transformers.AutoModel.from_pretrained(
            folder,
            config=config,
            dtype=torch.float32,
            trust_remote_code=False,
            use_kernels=False,
            output_loading_info=True,
        )
    # Of a model such as T5 only the encoder runs, and a sentence encoder made from one has no decoder's weights.
    two_halves = hasattr(model, "encoder") and hasattr(model, "decoder")
    unused = ("pooler.", "decoder.") if two_halves else ("pooler.",)
    if missing := sorted(name for name in found["missing_keys"] if not name.startswith(unused)):
        raise InputError(f"{source.key}: {source.name} has no weights for {missing[0]}")
    return model.get_encoder() if two_halves else model, depth


class TransformersTeacher(Teacher):
    def __init__(self, source: TeacherFiles, device: str) -> None:
        with blame("--device"):
            self._device = hardware.local_device(device)
        self.name, self.on_gpu = source.name, self._device.type == "cuda"
        model, self._layer = load(source)
        for module in model.modules():
            if type(module) is nn.Linear:
                module.__class__ = Linear
        self._model = model.to(self._device).eval()

    @torch.inference_mode()
    def vectors(self, ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
        given, seen = (torch.from_numpy(array).to(self._device) for array in (ids, mask))
        states = self._model(input_ids=given, attention_mask=seen, output_hidden_states=True).hidden_states
        return np.asarray(states[self._layer].cpu())
