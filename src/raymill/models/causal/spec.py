"""Where a model comes from, and the assets that describe it: its tokenizer, its architecture and raymill's notes."""

import copy
import difflib
import json
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import tokenizers
import transformers
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError, safe_open

from raymill import storage
from raymill.errors import InputError

NOTES, NEW_ROWS, ADAPTER = "raymill.json", "new_rows.json", "adapter_config.json"
NOTES_FORMAT = 1
END_OF_TEXT = "<|endoftext|>"
_ARCHITECTURE = "arch:"
_PROCESSORS = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
# Fields that transformers derives from others, and that would otherwise keep the values of the original model.
_DERIVED = {"layer_types": ("num_hidden_layers", "sliding_window", "use_sliding_window", "max_window_layers")}


@contextmanager
def quietly() -> Iterator[None]:
    """Without transformers' progress bars and advice."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    hook = transformers.logging.set_tqdm_hook(lambda make, args, kwargs: make(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
        transformers.logging.set_tqdm_hook(hook)


@contextmanager
def loading(key: str, name: str) -> Iterator[None]:
    """transformers' failures as one line that names the key."""
    try:
        with quietly():
            yield
    except (OSError, ValueError, KeyError, TypeError, ImportError, StrictDataclassError, SafetensorError) as error:
        raise InputError(f"{key}: cannot load {name}: {' '.join(str(error).split())[:400]}") from error


def is_location(name: str) -> bool:
    return name.startswith("/") or storage.is_remote(name)


def readable(name: str) -> str:
    """A hub name as it is, and a location as a folder on this machine."""
    if not is_location(name):
        return name
    if not storage.is_folder(name):
        raise FileNotFoundError("no such folder")
    return str(storage.local_folder(name))


def stored_weights(name: str, revision: str) -> dict[str, Callable[[], Any]]:
    """For each weight of a model, what opens it without reading it. Only then is its file downloaded."""
    located = partial(transformers.utils.cached_file, readable(name), revision=revision)

    @cache
    def opened(file: str) -> Any:
        return safe_open(located(file), "pt")

    def weight(key: str, file: str) -> Any:
        return opened(file).get_slice(key)

    try:
        files = storage.read_json(located("model.safetensors.index.json"))["weight_map"]
    except (OSError, TypeError):
        files = dict.fromkeys(opened("model.safetensors").keys(), "model.safetensors")
    return {key: partial(weight, key, file) for key, file in files.items()}


def byte_level(model: tokenizers.models.BPE) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return backend


def wrap(backend: tokenizers.Tokenizer) -> Any:
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END_OF_TEXT, pad_token=END_OF_TEXT)


def load_tokenizer(key: str, name: str) -> Any:
    with loading(key, name):
        tokenizer = transformers.AutoTokenizer.from_pretrained(readable(name), trust_remote_code=False)
    # Without its files, transformers makes up a tokenizer that holds only special tokens.
    if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"{key}: {name} has no tokenizer.json")
    if tokenizer.eos_token_id is None:
        raise InputError(f"{key}: the tokenizer of {name} has no EOS token")
    for name in ("is_local", "local_files_only"):  # saved with it, they would make `eval` miss the run's index
        tokenizer.init_kwargs.pop(name, None)
    return tokenizer


def _architecture(kind: Any, fields: dict[str, Any], overrides: Mapping[str, Any]) -> Any:
    if isinstance(fields.get("text_config"), dict):  # of a multimodal model, the language model is what is trained
        text_kind = type(kind.from_dict(copy.deepcopy(fields)).get_text_config())
        return kind.from_dict(
            fields | {"text_config": _architecture(text_kind, fields["text_config"], overrides).to_dict()}
        )
    known = kind().to_dict().keys() | fields.keys() | kind.attribute_map.keys() | {"rope_theta"}
    for name in overrides.keys() - known:
        nearest = "".join(f"; did you mean {match}?" for match in difflib.get_close_matches(name, known, 1))
        raise InputError(f"model.overrides.{name}: a {kind.model_type} config has no such field{nearest}")
    changes = {kind.attribute_map.get(name, name): value for name, value in overrides.items()}
    stale = {
        name
        for name, sources in _DERIVED.items()
        if any(fields.get(s) != changes.get(s, fields.get(s)) for s in sources)
    }
    if "rope_theta" in changes and fields.get("rope_parameters"):
        changes["rope_parameters"] = fields["rope_parameters"] | {"rope_theta": changes.pop("rope_theta")}
    with loading("model.overrides", f"a {kind.model_type} config"):
        return kind.from_dict({name: value for name, value in fields.items() if name not in stale} | changes)


def is_multimodal(architecture: Any) -> bool:
    return architecture.get_text_config() is not architecture


def context_of(architecture: Any) -> int | None:
    return getattr(architecture.get_text_config(), "max_position_embeddings", None)


def read_notes(folder: Path) -> dict[str, Any]:
    notes = storage.read_json(str(folder / NOTES)) if (folder / NOTES).exists() else {}
    if notes.get("format", NOTES_FORMAT) > NOTES_FORMAT:
        raise InputError(f"{folder} has format {notes['format']}; it needs a newer raymill")
    return dict(notes)


@dataclass
class ModelSpec:
    """A model without its weights. A recipe extends it, and then writes it as the run's assets."""

    tokenizer: Any
    architecture: Any
    notes: dict[str, Any] = field(default_factory=dict)
    new_rows: dict[str, Any] | None = None
    processors: dict[str, bytes] = field(default_factory=dict)  # a multimodal model's settings for its other inputs
    _saved: tuple[int, tempfile.TemporaryDirectory[str]] | None = None

    @classmethod
    def new(
        cls, model_type: str, tokenizer: Any, fields: Mapping[str, Any], overrides: Mapping[str, Any]
    ) -> "ModelSpec":
        special = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": None}
        fields = {"vocab_size": len(tokenizer), "tie_word_embeddings": True, **special, **fields}
        kind = transformers.CONFIG_MAPPING[model_type]
        kind = type(kind().get_text_config()) if "text_config" in kind.sub_configs else kind
        return cls(tokenizer, _architecture(kind, fields, overrides))

    @classmethod
    def open(cls, key: str, name: str, overrides: Mapping[str, Any]) -> "ModelSpec":
        if name.startswith(_ARCHITECTURE):
            if (model_type := name.removeprefix(_ARCHITECTURE)) not in transformers.CONFIG_MAPPING:
                raise InputError(f"{key}: transformers has no architecture {model_type!r}")
            letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
            backend = byte_level(tokenizers.models.BPE({letter: at for at, letter in enumerate(letters)}, []))
            spec = cls.new(model_type, wrap(backend), {}, overrides)
        else:
            with loading(key, name):
                folder = Path(readable(name))
                described = base_of(folder) if (folder / ADAPTER).exists() else name
                original = transformers.AutoConfig.from_pretrained(readable(described), trust_remote_code=False)
            notes = read_notes(folder)
            if not is_location(name):  # a resumed run and an adapter keep these weights, whatever the hub gets later
                notes["revision"] = Path(transformers.utils.cached_file(name, "config.json")).parent.name
            fields = original.to_dict() | notes.get("architecture", {})
            spec = cls(load_tokenizer(key, name), _architecture(type(original), fields, overrides), notes)
            if dtype := original.dtype or original.get_text_config().dtype:
                notes.setdefault("dtype", str(dtype).removeprefix("torch."))
            for file in _PROCESSORS if is_multimodal(original) else ():
                with suppress(OSError, TypeError):
                    spec.processors[file] = Path(transformers.utils.cached_file(readable(name), file)).read_bytes()
        if type(spec.architecture) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or _sees_ahead(spec.architecture):
            raise InputError(f"{key}: {name} is a {spec.architecture.model_type} model, not a causal language model")
        if getattr(spec.architecture, "quantization_config", None):
            raise InputError(f"{key}: {name} is quantized; name the model from which it was made")
        return spec

    @property
    def context(self) -> int | None:
        return context_of(self.architecture)

    def add_tokens(self, tokens: Sequence[Any], special: bool, pieces: list[list[int]] | None = None) -> None:
        """Appends tokens from `len(tokenizer)`. Their rows start from the mean of their `pieces`, or at random."""
        first, text = len(self.tokenizer), self.architecture.get_text_config()
        if getattr(text, "hidden_size_per_layer_input", None) and tokens:
            raise InputError(
                f"model.name: tokens cannot be added to a {text.model_type} model that has embeddings for each layer; "
                "choose another model"
            )
        self.tokenizer.add_tokens(list(tokens), special_tokens=special)
        if tokens and self.tokenizer.convert_tokens_to_ids(str(tokens[-1])) != first + len(tokens) - 1:
            raise InputError(f"the model's tokenizer already has some of the tokens {tokens[0]} to {tokens[-1]}")
        if tokens:
            self.notes.setdefault("added_from", first)
            self.new_rows = {"first": first, "count": len(tokens), "pieces": pieces}
            text.vocab_size = max(text.vocab_size, len(self.tokenizer))

    def write_tokenizer(self, folder: Path) -> None:
        # Saving tens of thousands of added tokens takes most of a second, and indexing asks several times.
        if self._saved is None or self._saved[0] != len(self.tokenizer):
            self._saved = len(self.tokenizer), tempfile.TemporaryDirectory()
            self.tokenizer.save_pretrained(self._saved[1].name)
        shutil.copytree(self._saved[1].name, folder, dirs_exist_ok=True)

    def write(self, folder: Path) -> None:
        if len(self.tokenizer) > (
            rows := getattr(self.architecture.get_text_config(), "vocab_size", len(self.tokenizer))
        ):
            raise InputError(
                f"the tokenizer has {len(self.tokenizer):,} tokens, and the model only {rows:,} embeddings"
            )
        self.write_tokenizer(folder)
        self.architecture.save_pretrained(folder)
        notes = {name: value for name, value in self.notes.items() if name != "architecture"}
        storage.write_json(str(folder / NOTES), notes | {"format": NOTES_FORMAT})
        for name, content in self.processors.items():
            (folder / name).write_bytes(content)
        if self.new_rows:
            (folder / NEW_ROWS).write_text(json.dumps(self.new_rows))


def _sees_ahead(architecture: Any) -> bool:
    """transformers gives encoders such as BERT a causal head too, and they would read their labels."""
    encoder = type(architecture) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(
        architecture, "is_decoder", False
    )
    both_ways = getattr(architecture.get_text_config(), "use_bidirectional_attention", False) in (True, "all")
    return bool(encoder or architecture.is_encoder_decoder or both_ways)


def base_of(adapter: Path) -> str:
    return str(storage.read_json(str(adapter / ADAPTER))["base_model_name_or_path"])
