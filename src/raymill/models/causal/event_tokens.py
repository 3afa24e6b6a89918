"""`data.extend_tokenizer`: a token for each event."""

import json
from collections.abc import Collection

from tokenizers import AddedToken

from raymill.models.causal.spec import ModelSpec
from raymill.sources.encoding import plain_backend
from raymill.sources.words import Words


def extend(spec: ModelSpec, spellings: Collection[str]) -> None:
    """Adds the events with their spaces. The longest added token wins, so `wait:2400` is never `wait:240` and `0`."""
    backend = plain_backend(spec.tokenizer)
    # Byte-level decoders read a token such as `motörhead`, which has no space to tell it from theirs, as bytes.
    new = [
        text for text in sorted(spellings) if backend.token_to_id(text) is None and (text[0] == " " or text.isascii())
    ]
    # The pieces come from the original vocabulary: new embeddings start from theirs, before an adapter's are loaded.
    described = json.loads(backend.to_str())
    described["added_tokens"] = [token for token in described["added_tokens"] if token["special"]]
    words = Words(json.dumps(described))
    pieces = [(words.following if text[0] == " " else words.opening)([text])[0] for text in new]
    spec.add_tokens([AddedToken(text, normalized=False) for text in new], special=False, pieces=pieces)
