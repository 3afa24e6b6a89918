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
from raymill.models.causal import fast_path, vocabulary
from raymill.models.causal.spec import context_of, is_multimodal, read_notes
from raymill.objectives.load_balancing import top_k_loss
from raymill.objectives.next_token import cross_entropy
from raymill.ops import dtensor
from raymill.ops.segments import filled, round_tokens, static_bounds, static_grid
from raymill.sources.encoding import Encoder

# With more of the tokens labelled than this, picking them out in the last block costs more than it saves.
_FEW_LABELS = 0.75
_BUCKETS = 4  # of a static batch without flash attention, unless most of its examples have one length

# The summed cross-entropy, the count of right guesses, and a mixture of experts' summed load-balancing loss.
type Losses = tuple[Tensor, Tensor, Tensor | None]


class CausalLM(nn.Module):
    def __init__(self, lm: Any, assets: Path, base: str | None = None) -> None:
        super().__init__()
        self.original: str | None = None  # where the weights came from
        self.lm, self.assets, self.notes = lm, assets, read_notes(assets)
        self.base = base  # the model that an adapter adapts
        self.context = context_of(lm.config)
        self.config = config = self.decoder.config if is_multimodal(lm.config) else lm.config  # the language model's
        self.packed = fast_path.allowed(config)
        self._own_attention = (
            "eager" if getattr(config, "attn_logit_softcapping", None) else config._attn_implementation
        )
        self._router_weight = getattr(config, "router_aux_loss_coef", 0.0) if self.notes.get("balanced") else 0.0
        if is_multimodal(lm.config):
            language = {*self.decoder.parameters(), *lm.get_output_embeddings().parameters()}
            for weight in set(lm.parameters()) - language:
                weight.requires_grad = False
        fast_path.swap_layers(lm)
        config._attn_implementation = fast_path.PACKED if self.packed else self._own_attention
        self._static_shapes, self._head_sizes = fast_path.has_static_shapes(lm), fast_path.head_sizes(self.decoder)
        self._last_block = fast_path.LastBlockRows(self.blocks[-1] if self.packed else nn.Module())

    @property
    def decoder(self) -> Any:
        return self.lm.get_decoder() if is_multimodal(self.lm.config) else self.lm.base_model

    @property
    def blocks(self) -> list[nn.Module]:
        lists = (module for module in self.decoder.modules() if isinstance(module, nn.ModuleList))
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
        backend, sizes = self.encoder.backend, np.zeros(self.config.vocab_size, np.int64)
        byte_level = isinstance(backend.decoder, tokenizers.decoders.ByteLevel)
        for token, number in backend.get_vocab(with_added_tokens=False).items():
            one_byte = re.fullmatch(r"<0x[0-9A-F]{2}>", token)
            sizes[number] = len(token) if byte_level else 1 if one_byte else len(token.replace("▁", " ").encode())
        for number, added in backend.get_added_tokens_decoder().items():
            sizes[number] = 0 if added.special else len(added.content.encode())
        return sizes

    def steady(self, arrays: Arrays, device: torch.device, dtype: torch.dtype) -> Arrays | None:
        if not (self.packed and self._static_shapes):
            return None
        lengths, rows, targets = arrays["lengths"], arrays["rows"], arrays["targets"]
        if fast_path.takes_flash(self.config, self._head_sizes, device, dtype):
            tokens, layout = static_bounds(lengths)
        else:
            tokens, layout = static_grid(lengths, 1 if np.median(lengths) == lengths.max() else _BUCKETS)
        everywhere = np.full(tokens, -1)
        everywhere[rows] = targets
        # Spare rows repeat a token that has no label, and so no gradient that they could count twice.
        count = round_tokens(max(len(rows), 1), tokens)
        rows = filled(rows, count, int(everywhere.argmin())) if count < tokens else np.arange(tokens)
        labels = {"rows": rows, "targets": everywhere[rows].clip(0), "real": everywhere[rows] >= 0}
        return layout | labels | {name: filled(arrays[name], tokens) for name in ("input_ids", "positions")}

    def forward(self, batch: Batch) -> Sums:
        loss, right, imbalance = self._packed_loss(batch) if self.packed else self._separate_loss(batch)
        targets = batch.host["targets"]
        if self.training:
            penalty = {} if imbalance is None else {"penalty": imbalance * self._router_weight}
            return {"loss": loss, "count": batch["real"].sum() if batch.static_shapes else len(targets), **penalty}
        text_bytes = 0 if "speech" in self.notes else int(self._token_bytes[targets].sum())
        return {"loss": loss, "count": len(targets), "right": right, "bytes": text_bytes}

    def _packed_loss(self, batch: Batch) -> Losses:
        labelled, tokens = len(batch.host["rows"]), len(batch.host["input_ids"])
        routing = {"output_router_logits": True} if self._router_weight and self.training else {}
        selects = batch.static_shapes or labelled < _FEW_LABELS * tokens  # a compiled block must always do the same
        # It stays set after this pass, for gradient checkpointing to repeat it.
        self._last_block.rows = batch["rows"] if selects and not routing else None
        inputs = {"input_ids": batch["input_ids"][None], "position_ids": batch["positions"][None]}
        outputs = self.decoder(**inputs, use_cache=False, segments=batch.layout(), **routing)
        hidden, head = outputs.last_hidden_state.squeeze(0), self.lm.get_output_embeddings()
        loss, right = cross_entropy(
            hidden if labelled == tokens else hidden.index_select(0, batch["rows"]),
            head.parts() if isinstance(head, vocabulary.ExtendedHead) else [head.weight],
            batch["targets"],
            scale=fast_path.logit_scale(self.config),
            cap=fast_path.softcap(self.config, "final_logit_softcapping"),
            real=batch["real"] if batch.static_shapes else None,
        )
        routers = outputs.router_logits if routing else ()
        return loss, right, top_k_loss(routers, self.config.num_experts_per_tok, batch) if routers else None

    def _separate_loss(self, batch: Batch) -> Losses:
        lengths, logits, imbalances = batch.host["lengths"], [], []
        routing = {"output_router_logits": True} if self._router_weight and self.training else {}
        ends = np.cumsum(lengths)
        counts = np.diff(np.searchsorted(batch.host["rows"], ends), prepend=0)
        examples = zip(batch["input_ids"].split(lengths.tolist()), batch["rows"].split(counts.tolist()), strict=True)
        for (ids, rows), start in zip(examples, ends - lengths, strict=True):
            outputs = self.lm(input_ids=ids[None], use_cache=False, **routing)
            logits.append(outputs.logits[0, rows - start].float())
            if routing and torch.is_tensor(outputs.get("aux_loss")):
                imbalances.append(outputs.aux_loss * len(rows))
        for _ in range(dtensor.most_calls(len(lengths), self, batch.device) - len(lengths)):
            logits.append(self.lm(input_ids=ids[None], use_cache=False).logits[0, :0].float())
        joined, targets = torch.cat(logits), batch["targets"]
        loss = nn.functional.cross_entropy(joined, targets, reduction="sum")
        return loss, (joined.argmax(1) == targets).sum(), torch.stack(imbalances).sum() if imbalances else None

    def stop_packing(self) -> None:
        self.packed, self._last_block.rows, self.config._attn_implementation = False, None, self._own_attention

    @contextmanager
    def unpacked(self) -> Iterator[Any]:
        """The transformers model with its own attention, for padded batches and a cache."""
        before, self._last_block.rows = self.config._attn_implementation, None
        self.config._attn_implementation = self._own_attention
        try:
            yield self.lm
        finally:
            self.config._attn_implementation = before
