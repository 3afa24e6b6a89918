"""A transformers model as the engine trains it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
from torch import Tensor, nn

from raymill.data.examples import Arrays
from raymill.engine.recipe import Batch, Sums
from raymill.ops.loss import cross_entropy
from raymill.ops.segments import filled, round_tokens, steady_bounds, steady_grid
from raymill.recipes.causal import fast_path, vocabulary
from raymill.recipes.causal.encoding import Encoder
from raymill.recipes.causal.source import context_of, read_notes

# With more of the tokens labelled than this, picking them out in the last block costs more than it saves.
_FEW_LABELS = 0.75
_MOST_SLOTS_PER_TOKEN = 1.5


class CausalLM(nn.Module):
    def __init__(self, lm: Any, assets: Path, base: str | None = None) -> None:
        super().__init__()
        self.lm, self.assets, self.notes = lm, assets, read_notes(assets)
        self.base = base  # the model that an adapter adapts
        self.context = context_of(lm.config)
        self.packed = fast_path.allowed(lm.config)
        self._own_attention = (
            "eager" if getattr(lm.config, "attn_logit_softcapping", None) else lm.config._attn_implementation
        )
        fast_path.swap_layers(lm)
        lm.config._attn_implementation = fast_path.PACKED if self.packed else self._own_attention
        self._last_block = fast_path.LastBlockRows(self.blocks[-1] if self.packed else nn.Module())

    @property
    def blocks(self) -> list[nn.Module]:
        lists = (module for module in self.lm.base_model.modules() if isinstance(module, nn.ModuleList))
        return list(next(lists, ()))

    @cached_property
    def encoder(self) -> Encoder:
        return Encoder.saved(self.assets)

    @property
    def end_tokens(self) -> list[int]:
        """The tokenizer's EOS, which ends the training examples, and those at which the original model stops."""
        own = self.lm.generation_config.eos_token_id
        return list(dict.fromkeys([self.encoder.eos, *([own] if isinstance(own, int) else own or ())]))

    @cached_property
    def _token_bytes(self) -> np.ndarray:
        """How many bytes of text each token stands for."""
        backend, sizes = self.encoder.backend, np.zeros(self.lm.config.vocab_size, np.int64)
        byte_level = isinstance(backend.decoder, tokenizers.decoders.ByteLevel)
        for token, number in backend.get_vocab(with_added_tokens=False).items():
            one_byte = re.fullmatch(r"<0x[0-9A-F]{2}>", token)
            sizes[number] = len(token) if byte_level else 1 if one_byte else len(token.replace("▁", " ").encode())
        for number, added in backend.get_added_tokens_decoder().items():
            sizes[number] = 0 if added.special else len(added.content.encode())
        return sizes

    def steady(self, arrays: Arrays, device: torch.device, dtype: torch.dtype) -> Arrays | None:
        if not self.packed or fast_path.routes(self.lm.config):
            return None
        lengths, rows, targets = arrays["lengths"], arrays["rows"], arrays["targets"]
        flash = fast_path.takes_flash(self.lm.config, device, dtype)
        if not (
            found := steady_bounds(lengths) if flash else steady_grid(lengths, _MOST_SLOTS_PER_TOKEN * lengths.sum())
        ):
            return None
        tokens, layout = found
        everywhere = np.full(tokens, -1)
        everywhere[rows] = targets
        # Spare rows repeat a token that has no label, and so no gradient that they could count twice.
        few = round_tokens(len(rows)) < tokens
        rows = filled(rows, round_tokens(len(rows)), int(everywhere.argmin())) if few else np.arange(tokens)
        labels = {"rows": rows, "targets": everywhere[rows].clip(0), "real": everywhere[rows] >= 0}
        return layout | labels | {name: filled(arrays[name], tokens) for name in ("input_ids", "positions")}

    def forward(self, batch: Batch) -> Sums:
        loss, right = self._packed_loss(batch) if self.packed else self._separate_loss(batch)
        targets = batch.host["targets"]
        if self.training:
            return {"loss": loss, "count": batch["real"].sum() if batch.steady else len(targets)}
        text_bytes = 0 if "speech" in self.notes else int(self._token_bytes[targets].sum())
        return {"loss": loss, "count": len(targets), "right": right, "bytes": text_bytes}

    def _packed_loss(self, batch: Batch) -> tuple[Tensor, Tensor]:
        labelled, tokens = len(batch.host["rows"]), len(batch.host["input_ids"])
        # It stays set after this pass, for gradient checkpointing to repeat it.
        self._last_block.rows = batch["rows"] if labelled < _FEW_LABELS * tokens else None
        inputs = {"input_ids": batch["input_ids"][None], "position_ids": batch["positions"][None]}
        hidden = self.lm.base_model(**inputs, use_cache=False, segments=batch.layout()).last_hidden_state.squeeze(0)
        head, architecture = self.lm.get_output_embeddings(), self.lm.config
        return cross_entropy(
            hidden if labelled == tokens else hidden.index_select(0, batch["rows"]),
            [head.weight, head.added] if isinstance(head, vocabulary.ExtendedHead) else [head.weight],
            batch["targets"],
            scale=fast_path.logit_scale(architecture),
            cap=getattr(architecture, "final_logit_softcapping", None),
            real=batch["real"] if batch.steady else None,
        )

    def _separate_loss(self, batch: Batch) -> tuple[Tensor, Tensor]:
        lengths, logits = batch.host["lengths"], []
        ends = np.cumsum(lengths)
        counts = np.diff(np.searchsorted(batch.host["rows"], ends), prepend=0)
        examples = zip(batch["input_ids"].split(lengths.tolist()), batch["rows"].split(counts.tolist()), strict=True)
        for (ids, rows), start in zip(examples, ends - lengths, strict=True):
            logits.append(self.lm(input_ids=ids[None], use_cache=False).logits[0, rows - start].float())
        joined, targets = torch.cat(logits), batch["targets"]
        return nn.functional.cross_entropy(joined, targets, reduction="sum"), (joined.argmax(1) == targets).sum()

    @contextmanager
    def unpacked(self) -> Iterator[Any]:
        """The transformers model with its own attention, for padded batches and a cache."""
        before, self._last_block.rows = self.lm.config._attn_implementation, None
        self.lm.config._attn_implementation = self._own_attention
        try:
            yield self.lm
        finally:
            self.lm.config._attn_implementation = before
