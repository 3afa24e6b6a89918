"""What the causal recipes generate: text, songs, speech and transcripts, for the user and for validation."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, override

import numpy as np

from raymill.config import causal as settings
from raymill.data.examples import Examples
from raymill.engine.recipe import Recipe, Scores, Scoring
from raymill.errors import InputError
from raymill.models.causal import composing, prompts, sampling, speaking, transcription
from raymill.models.causal.model import CausalLM
from raymill.models.causal.spec import read_notes
from raymill.sources import discovery, prompt_files
from raymill.sources.shapes import Columns
from raymill.sources.tokens import token_ids

_PREVIEW_TOKENS = 48


class CausalGeneration[C: settings.Config](Recipe[C, CausalLM]):
    prefers: ClassVar[discovery.Kind] = "records"
    """How files are read that could be of two kinds. It also says what the model is meant to write."""

    @override
    def scoring(self, assets: Path) -> Scoring | None:
        notes = read_notes(assets)
        is_speech = "speech" in notes and not notes["speech"].get("speaks")
        return Scoring(self.config.generate.max_examples, transcription.GROUP) if is_speech else None

    @override
    def score(self, model: CausalLM, examples: list[np.ndarray]) -> Scores:
        return transcription.score(model, examples)

    @override
    def preview(self, model: CausalLM) -> str | None:
        keys = self.config.generate
        if model.notes.get("songs"):
            short = keys.model_copy(update={"length": min(keys.length, _PREVIEW_TOKENS)})
            return composing.preview(model, short)
        shows_text = self.prefers == "stream" and "speech" not in model.notes
        return sampling.continue_texts(model, [keys.prompt], keys)[0] if shows_text else None

    @override
    def generate(self, model: CausalLM, inputs: Sequence[str], output: str | None) -> Iterator[str]:
        keys = self.config.generate
        if model.notes.get("songs") or keys.ban:
            return composing.compose_songs(model, inputs, output, keys)
        if model.notes.get("speech", {}).get("speaks"):
            return speaking.speak(model, inputs, output, keys)
        if output and "first_events" in model.notes:  # songs were one source of a mixture
            return composing.compose_songs(model, inputs, output, keys)
        if output:
            raise InputError("--output: this model's result is printed, unless --data names records to answer")
        if "speech" in model.notes:
            return transcription.transcribe_files(model, inputs, keys)
        asked = prompts.read(inputs, self._columns(model)) or [keys.prompt]
        return iter(sampling.continue_texts(model, asked, keys, echo=self.prefers != "chats"))

    def _columns(self, model: CausalLM) -> Columns:
        return Columns.of(self.config.data, sampling.is_chat(model, self.config.generate))

    @property
    @override
    def prompt_columns(self) -> list[str]:
        return prompt_files.columns_of(Columns.of(self.config.data))

    @override
    def prompt(self, model: CausalLM, record: dict[str, Any]) -> sampling.Prompt:
        if model.notes.get("songs") or "speech" in model.notes:
            raise InputError("only a model of text answers records")
        return sampling.encode(model, prompt_files.prompt_of(record, self._columns(model)), self.config.generate)

    @override
    def answer(self, model: CausalLM, prompts: Mapping[int, Any]) -> Iterator[tuple[int, str]]:
        return sampling.answers(model, prompts, self.config.generate)

    @override
    def among(self, examples: Examples) -> Callable[[Any], bool]:
        found = set[bytes]()
        for example in examples.read(np.arange(len(examples)), 0):
            tokens = example[0] if isinstance(example, list) else example  # of a preference, the chosen answer
            answered = np.flatnonzero((tokens[:-1] < 0) & (tokens[1:] >= 0))[-1:]
            found.update(token_ids(tokens[: end + 1]).astype(np.int32).tobytes() for end in answered)
        return lambda prompt: np.array(prompt.ids, np.int32).tobytes() in found
