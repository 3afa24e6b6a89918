"""The model that a causal run starts from: where its weights are, and its tokenizer, architecture and template."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import Any

from raymill import storage
from raymill.config import causal as settings
from raymill.data.files import list_files, with_suffix
from raymill.data.fingerprints import model_fingerprint, pinned_model, sampled_fingerprint
from raymill.errors import InputError, blame
from raymill.models.causal import chat_tokens
from raymill.models.causal.spec import ADAPTER, NOTES, ModelSpec, base_of, is_location, read_notes
from raymill.run.folder import RunFolder

_NO_EFFECT_ON_LOGITS = re.compile(r".*(dropout|drop|_aux_loss_coef|_token_id)|use_cache|output_router_logits")


def _refuse_overrides(overrides: Mapping[str, Any], changed: ModelSpec, original: ModelSpec) -> None:
    ours, theirs = (spec.architecture.get_text_config() for spec in (changed, original))
    for name in overrides:
        field = "rope_parameters" if name == "rope_theta" else name
        if getattr(ours, field, None) != getattr(theirs, field, None) and not _NO_EFFECT_ON_LOGITS.fullmatch(name):
            raise InputError(
                f"model.overrides.{name}: peft would load the adapter on the base model without it. "
                "Set it in the config.json of a copy of the base model, or set model.lora to null"
            )


@dataclass(frozen=True)
class StartingPoint:
    config: settings.Config
    start: str | None  # as `Recipe.start`

    @property
    def key(self) -> str:
        """The config key to blame for it."""
        return "model.init_from" if self.start else "model.name"

    @property
    def lora(self) -> settings.Lora | None:
        return getattr(self.config.model, "lora", None)

    @property
    def first_weights(self) -> str | None:
        model = self.config.model
        if self.start or not isinstance(model, settings.Pretrained):
            return self.start
        return None if model.from_scratch or model.name.startswith("arch:") else model.name

    def adapter(self) -> Path | None:
        """The folder of the adapter that the run starts from, if it starts from one."""
        has_one = self.start and storage.exists(storage.join(self.start, ADAPTER))
        return storage.local_folder(self.start) if self.start and has_one else None

    def base(self, pin: str | None = None) -> str | None:
        """Where the whole weights are that the model starts from, or that its adapter adapts.

        `pin` is the fingerprint that they must have.
        """
        base = base_of(adapter) if (adapter := self.adapter()) else self.first_weights
        with blame("it would start from another model"):
            return pinned_model(base, pin) if base and pin else base

    def stored(self, note: str) -> Any:
        """What the run noted when it began, or None if it has not begun."""
        return (RunFolder(self.config.output).sound_asset(NOTES) or {}).get(note)

    def spec(self, version: int) -> ModelSpec:
        """`version` is that of the run's index."""
        model = self.config.model
        if adapter := self.adapter():
            self.base(read_notes(adapter).get("base"))
        spec = ModelSpec.open(self.key, self.start or getattr(model, "name", ""), model.overrides)
        if not spec.notes.get("chat"):  # this run's data may make it a chat model
            spec.notes.pop("chat", None)
        spec = spec if self.first_weights else replace(spec, notes={}, processors={})
        # gpt has a balancing loss of its own.
        spec.notes["balanced"] = version > 1 and isinstance(model, settings.Pretrained)
        return spec

    def pinned_spec(self, version: int) -> ModelSpec:
        """The spec with the fingerprint of its base: the one that the run began with, or else today's."""
        spec, base, overrides = self.spec(version), self.base(), self.config.model.overrides
        if version == 1:
            return spec
        if self.lora and overrides:
            _refuse_overrides(overrides, spec, ModelSpec.open(self.key, self.first_weights or "", {}))
        if base and is_location(base):
            spec.notes["base"] = spec.notes.get("base") or self.stored("base") or model_fingerprint(base)
        return spec

    def choose_template(self, spec: ModelSpec) -> None:
        model = self.config.model
        if model.chat_template and (model.init_from or not self.start):  # a trained model has it already
            chat_tokens.use_template(spec, model.chat_template)
        if "strftime_now" in str(spec.tokenizer.chat_template):  # a run that resumes tomorrow needs the same examples
            spec.notes["today"] = self.stored("today") or date.today().isoformat()

    def choose_trained_tokens(self, spec: ModelSpec) -> None:
        """A new adapter also trains the embeddings of the template's control tokens that its base has never learnt."""
        if self.adapter():  # which has chosen its own
            return
        spec.notes.pop("trained_tokens", None)
        if self.lora and "stop_tokens" in spec.notes and (base := self.base()):
            template, added = str(spec.tokenizer.chat_template), spec.tokenizer.get_added_vocab()
            written = {token for text, token in added.items() if text.strip() and text in template}
            limit = spec.notes.get("added_from", math.inf)
            tokens = sorted(token for token in written.union(spec.notes["stop_tokens"]) if token < limit)
            spec.notes["trained_tokens"] = chat_tokens.untrained(base, spec.notes.get("revision", "main"), tokens)

    def identity(self, assets: str) -> object:
        """For `Recipe.origin`. It goes by content, so that a newer library or an edited model card stops no resume."""
        tokenizer, notes = (storage.read_json(storage.join(assets, name)) for name in ("tokenizer.json", NOTES))
        template = storage.join(assets, "chat_template.jinja")
        tokens = tokenizer["model"]["vocab"], [token["content"] for token in tokenizer["added_tokens"]]
        base = self.first_weights if self.lora else None
        if pin := notes.get("base"):
            self.base(pin)
            base = self.start if self.adapter() else None
        frozen = with_suffix(list_files(base), (".safetensors", ".bin")) if base and is_location(base) else []
        known = tokens, storage.exists(template) and storage.read_bytes(template), sampled_fingerprint(frozen)
        return (*known, pin) if pin else known
