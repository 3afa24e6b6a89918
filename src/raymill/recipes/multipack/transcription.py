"""Speech codes to text, and how far the text is from a reference."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from rapidfuzz.distance import Levenshtein

from raymill.engine.recipe import Scores
from raymill.recipes.causal import sampling
from raymill.recipes.causal.model import CausalLM

GROUP = 16


def transcribe(model: CausalLM, prompts: Sequence[np.ndarray]) -> list[str]:
    longest = max(map(len, prompts))
    # Room for any real transcript, and an end for a model that has not learnt to stop.
    length = max(longest, 2 * model.notes.get("longest_transcript", 0))
    length = min(length, model.context - longest + 1) if model.context else length
    rows = sampling.complete(model, [prompt.tolist() for prompt in prompts], length)
    return [text.strip() for text in model.encoder.backend.decode_batch(rows)]


def score(model: CausalLM, examples: list[np.ndarray]) -> Scores:
    """Edits between the model's transcripts and the labels. Case and punctuation count; runs of spaces do not."""
    results = transcribe(model, [~example[example < 0] for example in examples])
    references = model.encoder.backend.decode_batch([example[example >= 0].tolist() for example in examples])
    sums: Counter[str] = Counter()
    for result, reference in zip(results, references, strict=True):
        heard, said = result.split(), reference.split()
        sums.update(word_errors=Levenshtein.distance(heard, said), words=len(said), characters=len(" ".join(said)))
        sums.update(character_errors=Levenshtein.distance(" ".join(heard), " ".join(said)))
    return Scores(
        dict(sums), [{"reference": said, "transcript": heard} for said, heard in zip(references, results, strict=True)]
    )
