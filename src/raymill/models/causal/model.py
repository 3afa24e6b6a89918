"""A transformers model as the engine trains it."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import tokenizers
import torch
from torch import Tensor, nn

from raymill.data.examples import Arrays
from raymill.engine.recipe import Batch, Sums
from raymill.models.causal import fast_path, layers, vocabulary
from raymill.models.causal.spec import context_of, is_multimodal, read_notes
from raymill.objectives.load_balancing import top_k_loss
from raymill.objectives.next_token import Logits, next_token
from raymill.ops import dtensor
from raymill.ops.segments import filled, round_tokens, static_bounds, static_branches, static_grid
from raymill.sources.encoding import Encoder

# With more of the tokens labelled than this, picking them out in the last block costs more than it saves.
_FEW_LABELS = 0.75
_BUCKETS = 4  # of a static batch without flash attention, unless most of its examples have one length

_DROPOUTS = ("attention_dropout", "attn_pdrop", "hidden_dropout", "resid_pdrop")  # not all are modules

# The logits at the labels, and a mixture of experts' summed load-balancing loss.
type Prediction = tuple[Logits, Tensor | None]
type Objective = Callable[[Logits, Batch], Sums]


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
        layers.swap_layers(lm)
        config._attn_implementation = fast_path.register() if self.packed else self._own_attention
        self._static_shapes, self.head_sizes = fast_path.has_static_shapes(lm), fast_path.head_sizes(self.decoder)
        self._last_block = layers.LastBlockRows(self.blocks[-1] if self.packed else nn.Module())
        self.recurrent = any(name.endswith(".linear_attn") for name, _ in lm.named_modules())
        self.regularized = True  # if not, training has no dropout and no load-balancing loss
        self.objective: Objective = next_token
        self._has_dropout = any(isinstance(layer, nn.Dropout) and layer.p for layer in lm.modules())
        self._has_dropout |= any(getattr(config, name, 0) for name in _DROPOUTS)

    def train(self, mode: bool = True) -> Self:
        super().train(mode).lm.train(mode and self.regularized)
        return self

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

    @property
    def teacher(self) -> "CausalLM | None":
        return getattr(self.objective, "teacher", None)

    def shares_prefixes(self, training: bool) -> bool:
        """Whether that is exact. Dropout draws for each example, and a load-balancing loss is of a whole one."""
        apart = self.recurrent or (training and self.regularized and (self._router_weight or self._has_dropout))
        return self.packed and not apart and (self.teacher is None or self.teacher.shares_prefixes(False))

    def _flash(self, device: torch.device, dtype: torch.dtype) -> bool | None:
        """Whether static batches take flash attention. None if there are none."""
        if not (self.packed and self._static_shapes):
            return None
        own = fast_path.takes_flash(self.config, self.head_sizes, device, dtype)
        taught = self.teacher._flash(device, dtype) if self.teacher else own
        return None if taught is None else own and taught

    def steady(self, arrays: Arrays, device: torch.device, dtype: torch.dtype, even: bool = False) -> Arrays | None:
        """`even` says that most examples have one length. It must hold for a whole run, or blocks compile again."""
        lengths, rows, shared = arrays["lengths"], arrays["rows"], "keys" in arrays
        if (flash := self._flash(device, dtype)) is None or (shared and not flash):
            return None
        if flash:
            tokens, layout = static_branches(arrays) if shared else static_bounds(lengths)
        else:
            tokens, layout = static_grid(lengths, 1 if even else _BUCKETS)
        count, label_at = round_tokens(max(len(rows), 1), tokens), np.full(tokens, -1)
        label_at[rows] = np.arange(len(rows))
        # Spare rows repeat a token that has no label, and so no gradient that they could count twice.
        if shared or count < tokens:
            rows, labels = filled(rows, count, int(label_at.argmin())), filled(np.arange(len(rows)), count, -1)
        else:
            rows, labels = np.arange(tokens), label_at
        static = layout | {"rows": rows, "real": labels >= 0}
        static |= {name: np.append(arrays[name], 0)[labels] for name in ("targets", "owners") if name in arrays}
        static |= {name: arrays[name] for name in ("reference", "label_counts") if "reference" in arrays}
        return static | {name: filled(arrays[name], tokens) for name in ("input_ids", "positions")}

    def forward(self, batch: Batch, objective: Objective | None = None) -> Sums:
        logits, imbalance = self.predict(batch)
        sums = dict((objective or self.objective)(logits, batch))
        if imbalance is not None:
            sums["penalty"] = imbalance * self._router_weight
        if not self.training and "speech" not in self.notes:
            sums["bytes"] = int(self._token_bytes[batch.host["targets"]].sum())
        return sums

    def predict(self, batch: Batch) -> Prediction:
        routing = {"output_router_logits": True} if self._router_weight and self.training and self.regularized else {}
        return self._packed(batch, routing) if self.packed else self._separate(batch, routing)

    def logits(self, hidden: Tensor) -> Logits:
        head, config = self.lm.get_output_embeddings(), self.config
        parts = head.parts() if isinstance(head, vocabulary.ExtendedHead) else [head.weight]
        return Logits(
            hidden, parts, fast_path.logit_scale(config), fast_path.softcap(config, "final_logit_softcapping")
        )

    def decode(self, ids: Tensor, positions: Tensor, layout: Any, rows: Tensor | None = None, **options: Any) -> Any:
        """The decoder's outputs for a flat run of tokens. With `rows`, only those tokens' hidden states are right."""
        self._last_block.rows = rows  # it stays set after this pass, for gradient checkpointing to repeat it
        return self.decoder(
            input_ids=ids[None], position_ids=positions[None], use_cache=False, segments=layout, **options
        )

    def _packed(self, batch: Batch, routing: dict[str, bool]) -> Prediction:
        labelled, tokens, shared = len(batch.host["rows"]), len(batch.host["input_ids"]), "keys" in batch.host
        selects = batch.static_shapes or labelled < _FEW_LABELS * tokens  # a compiled block must always do the same
        rows = batch["rows"] if selects and not (routing or shared) else None
        layout = batch.branches() if shared else batch.layout()
        outputs = self.decode(batch["input_ids"], batch["positions"], layout, rows, **routing)
        hidden, routers = outputs.last_hidden_state.squeeze(0), outputs.router_logits if routing else ()
        logits = self.logits(hidden if labelled == tokens and not shared else hidden.index_select(0, batch["rows"]))
        return logits, top_k_loss(routers, self.config.num_experts_per_tok, batch) if routers else None

    def _separate(self, batch: Batch, routing: dict[str, bool]) -> Prediction:
        lengths, logits, imbalances = batch.host["lengths"], [], []
        ends, calls = np.cumsum(lengths), dtensor.most_calls(len(lengths), next(iter(self.blocks), self), batch.device)
        counts = np.diff(np.searchsorted(batch.host["rows"], ends), prepend=0)
        examples = zip(batch["input_ids"].split(lengths.tolist()), batch["rows"].split(counts.tolist()), strict=True)
        for (ids, rows), start in zip(examples, ends - lengths, strict=True):
            outputs = self.lm(input_ids=ids[None], use_cache=False, **routing)
            logits.append(outputs.logits[0, rows - start].float())
            if routing and torch.is_tensor(outputs.get("aux_loss")):
                imbalances.append(outputs.aux_loss * len(rows))
        for _ in range(calls - len(lengths)):
            logits.append(self.lm(input_ids=ids[None], use_cache=False).logits[0, :0].float())
        return Logits(torch.cat(logits)), torch.stack(imbalances).sum() if imbalances else None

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
