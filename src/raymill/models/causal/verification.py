"""Checks a model against transformers' own forward pass, so that an architecture that no test knows is safe too."""

import numpy as np
import torch
from torch import Tensor, nn

from raymill.engine.recipe import Batch
from raymill.errors import InputError
from raymill.models.causal.model import CausalLM
from raymill.models.causal.spec import quietly
from raymill.objectives.next_token import next_token
from raymill.sources import tokens

_TEXT = "The mill stands where the river bends, and its wheel turns 12 times a minute."
_MOST_TOKENS = 16


def verify(model: CausalLM, key: str) -> str | None:
    """Refuses a model that sees its labels. One that packing would wrong gets each example in a pass of its own."""
    ids = np.array(model.encoder.ids([_TEXT])[0][: min(_MOST_TOKENS, model.context or _MOST_TOKENS)], np.int32)
    if (half := len(ids) // 2) < 2:
        return None
    device = model.lm.get_input_embeddings().weight.device
    exact = not torch.is_autocast_enabled(device.type)

    def logits(given: np.ndarray) -> Tensor:
        with model.unpacked() as lm, quietly():
            return lm(input_ids=torch.tensor(given[None], device=device).long(), use_cache=False).logits[0].float()

    # Two examples in a pack, so that a leak between them shows. FSDP needs the outermost module to run first.
    pack = [np.concatenate([~ids[:half], ids[half:]]), ids[:half]]
    with quietly():
        ours = float(model(Batch(tokens.collate(pack), device), next_token)["loss"]) / (len(ids) - 1)
    own, other = logits(ids), logits(np.concatenate([ids[:half], ids[: len(ids) - half]]))
    # An expert's rounding depends on which other tokens it gets.
    routed = any("expert" in name for name, _ in model.named_parameters())
    if (own - other)[:half].abs().max() > own.abs().max() * ((1e-3 if routed else 2e-5) if exact else 5e-2):
        raise InputError(
            f"{key}: this {model.config.model_type} model is not causal: its predictions depend on later tokens, "
            "so it would read its labels. Choose a decoder"
        )
    theirs = nn.functional.cross_entropy(own[:-1], torch.tensor(ids[1:], device=device).long()).item()
    if not (model.packed and abs(ours - theirs) > (1e-3 if exact else 5e-2) * max(1.0, theirs)):
        return None
    model.stop_packing()
    return (
        f"packed, this model's loss would be {ours:.4g} where transformers has {theirs:.4g}; "
        "each example gets a forward pass of its own, which is slower"
    )
