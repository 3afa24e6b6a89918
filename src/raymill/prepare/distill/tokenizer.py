"""The teacher's tokenizer, of whatever kind, with the normalisation that its consumer wants."""

from dataclasses import dataclass, replace
from typing import Any

import tokenizers
from tokenizers import normalizers, processors

from raymill.errors import InputError
from raymill.prepare.distill.teacher import TeacherFiles
from raymill.prepare.distill.wordpiece import Normalisation, WordPiece
from raymill.sources.teacher_vectors.token_map import SPECIAL, UNK, TokenMap

# vocab.txt has a token on each line, and is read without the spaces at a line's end.
_VISIBLE = str.maketrans(" \t\r\n", "␠␉␍␊")


@dataclass(frozen=True)
class TeacherTokenizer:
    backend: tokenizers.Tokenizer  # it reads no special tokens: `[SEP]` in a text is text
    tokens: list[str]
    special: list[int | None]  # the ids that stand for the student's first four, as far as the teacher has them
    normalisation: Normalisation

    @classmethod
    def read(cls, teacher: TeacherFiles, **changes: Any) -> "TeacherTokenizer":
        """`changes` are fields of `Normalisation`; one that is None stays the teacher's."""
        changes = {name: value for name, value in changes.items() if value is not None}
        if not (found := WordPiece.read(teacher)):
            return _of_transformers(teacher, changes)
        found = replace(found, normalisation=replace(found.normalisation, **changes))
        backend, (first, last) = found.tokenizer(), ((found.tokens[token], token) for token in found.special[2:])
        backend.post_processor = processors.BertProcessing(last, first)
        return cls(backend, found.tokens, list(found.special), found.normalisation)

    def named(self, token_map: TokenMap) -> TokenMap:
        """The map with the student's tokens. It must have been made for this vocabulary."""
        if len(token_map.ids) != len(self.tokens):
            raise InputError(
                f"{token_map.location} maps {len(token_map.ids):,} ids, and the teacher has {len(self.tokens):,}"
            )
        tokens = [*SPECIAL, *[SPECIAL[UNK]] * (token_map.size - len(SPECIAL))]
        for token, number in zip(self.tokens, token_map.ids.tolist(), strict=True):
            if number >= len(SPECIAL):
                tokens[number] = token
        moved = any(token is not None and token_map.ids[token] != own for own, token in enumerate(self.special))
        if moved or token_map.tokens not in (None, tokens):
            raise InputError(f"{token_map.location} was made for a teacher with another vocabulary")
        return replace(token_map, tokens=tokens)


def frame(backend: tokenizers.Tokenizer) -> tuple[list[int], list[int]]:
    """The ids that come before and after each text, such as those of [CLS] and [SEP]."""
    probe = backend.encode("a")
    own = [at for at, sequence in enumerate(probe.sequence_ids) if sequence is not None]
    return probe.ids[: own[0]], probe.ids[own[-1] + 1 :]


def _normalise(backend: tokenizers.Tokenizer, changes: dict[str, Any]) -> Normalisation:
    """Puts the steps that are asked for before the tokenizer's own."""
    probe = backend.normalizer.normalize_str("Aé") if backend.normalizer else "Aé"
    own = Normalisation(lowercase="a" in probe, strip_accents=probe.endswith("e"))
    wanted = replace(own, **changes)
    steps: list[Any] = [normalizers.Replace(*pair) for pair in wanted.replacements]
    for option, done, asked, more in (
        ("--keep-case", own.lowercase, wanted.lowercase, [normalizers.Lowercase()]),
        ("--keep-accents", own.strip_accents, wanted.strip_accents, [normalizers.NFD(), normalizers.StripAccents()]),
    ):
        if done and not asked:
            raise InputError(f"{option}: the teacher's tokenizer does not, and only a WordPiece one can be changed so")
        steps += more * (asked and not done)
    if steps:
        backend.normalizer = normalizers.Sequence([*steps, *filter(None, [backend.normalizer])])
    return wanted


def _of_transformers(teacher: TeacherFiles, changes: dict[str, Any]) -> TeacherTokenizer:
    from raymill.models.causal.spec import load_tokenizer

    loaded = load_tokenizer(teacher.key, teacher.tokenizer_folder())
    backend = loaded.backend_tokenizer
    backend.no_padding()
    backend.no_truncation()
    backend.encode_special_tokens = True
    normalisation, (before, after) = _normalise(backend, changes), frame(backend)
    roles = [loaded.pad_token_id, loaded.unk_token_id, next(iter(before), None), next(reversed(after), None)]
    by_id = {number: token.translate(_VISIBLE) for token, number in backend.get_vocab().items()}
    tokens = [by_id.get(number) or f"[unused id {number}]" for number in range(max(by_id) + 1)]
    special = [None if token in roles[:at] else token for at, token in enumerate(roles)]
    return TeacherTokenizer(backend, tokens, special, normalisation)
