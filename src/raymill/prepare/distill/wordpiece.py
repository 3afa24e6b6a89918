"""The teacher's WordPiece tokenizer, and how text is normalised before it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tokenizers
from tokenizers import normalizers

from raymill import storage
from raymill.errors import InputError, blame
from raymill.prepare.distill.teacher import TeacherFiles
from raymill.sources.teacher_vectors.token_map import SPECIAL, VOCAB, read_vocab

CONTINUATION = "##"
_ROLES = ("pad_token", "unk_token", "cls_token", "sep_token")
_MATCHING = ("single_word", "lstrip", "rstrip", "normalized")


@dataclass(frozen=True)
class Normalisation:
    lowercase: bool
    strip_accents: bool
    replacements: Sequence[Sequence[str]] = ()
    split_chinese: bool = True

    def __str__(self) -> str:
        steps = [
            "lower-cased" if self.lowercase else "case kept",
            f"accents {'stripped' if self.strip_accents else 'kept'}",
        ]
        return ", ".join(steps + [f"{old!r} to {new!r}" for old, new in self.replacements])


# For a teacher that comes with a vocabulary and no tokenizer settings, as those of Vosk TTS do.
VOSK = Normalisation(lowercase=True, strip_accents=False, replacements=(("—", "-"), ("+", ""), ("_", "")))


def parse_replacements(rules: Sequence[str]) -> tuple[tuple[str, str], ...]:
    """`OLD=NEW` each. OLD has at least one character, so it can begin with `=`."""
    for rule in rules:
        if rule and "=" not in rule[1:]:
            raise InputError(f"--replace: {rule!r} should be OLD=NEW, or OLD= to drop it")
    return tuple((rule[: rule.index("=", 1)], rule[rule.index("=", 1) + 1 :]) for rule in rules if rule)


@dataclass(frozen=True)
class WordPiece:
    tokens: list[str]
    special: list[int]  # the ids that stand for the student's first four
    normalisation: Normalisation
    added: list[tokenizers.AddedToken]  # words that were added to the vocabulary, which are matched before the rest

    @classmethod
    def read(cls, teacher: TeacherFiles) -> "WordPiece | None":
        """None if the teacher has a tokenizer of another kind."""
        name, (_, fetch) = teacher.name, teacher.files()
        files = [fetch(file) for file in ("tokenizer.json", "tokenizer_config.json")]
        backend, config = (storage.read_json(str(file)) if file else dict[str, Any]() for file in files)
        with blame(
            f"{teacher.key}: the tokenizer of {name} is damaged", AttributeError, KeyError, TypeError, ValueError
        ):
            tokens = _listed_tokens(backend) if backend else None
            added = [
                tokenizers.AddedToken(item["content"], **{key: item[key] for key in _MATCHING if key in item})
                for item in backend.get("added_tokens") or ()
                if not item.get("special")
            ]
            normalisation = _normalisation(_bert_settings(backend), config) if any(files) else VOSK
            named = [config.get(role) or default for role, default in zip(_ROLES, SPECIAL, strict=True)]
            names = [item if isinstance(item, str) else item["content"] for item in named]
        if backend and tokens is None:
            return None
        if tokens is None:
            if not (vocab := fetch(VOCAB)):
                if fetch("config.json"):  # by which transformers finds other files, such as merges.txt
                    return None
                raise InputError(f"{teacher.key}: {name} has no {VOCAB} or tokenizer.json")
            tokens = read_vocab(str(vocab))
        ids = {token: number for number, token in enumerate(tokens)}
        if missing := [token for token in names if token not in ids]:
            raise InputError(f"{teacher.key}: the vocabulary of {name} has no {missing[0]}")
        return cls(tokens, [ids[token] for token in names], normalisation, added)

    def tokenizer(self) -> tokenizers.Tokenizer:
        """A tokenizer that adds no special tokens, and reads none: `[SEP]` in a text is text."""
        vocab, wanted = {token: number for number, token in enumerate(self.tokens)}, self.normalisation
        backend = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocab, unk_token=self.tokens[self.special[1]]))
        bert = normalizers.BertNormalizer(True, wanted.split_chinese, wanted.strip_accents, wanted.lowercase)
        backend.normalizer = normalizers.Sequence([*(normalizers.Replace(*pair) for pair in wanted.replacements), bert])
        backend.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
        backend.add_tokens(self.added)
        return backend


def _listed_tokens(backend: dict[str, Any]) -> list[str] | None:
    model = backend["model"]
    # Old files leave out the type.
    if model.get("type", "WordPiece") != "WordPiece" or model.get("continuing_subword_prefix") != CONTINUATION:
        return None
    by_id = {number: token for token, number in model["vocab"].items()}
    by_id |= {item["id"]: item["content"] for item in backend.get("added_tokens") or ()}
    if max(by_id) >= 2 * len(by_id):
        raise ValueError(f"it has {len(by_id):,} tokens and the id {max(by_id):,}")
    return [by_id.get(number, f"[unused id {number}]") for number in range(max(by_id) + 1)]


def _bert_settings(backend: dict[str, Any]) -> dict[str, Any]:
    """The normaliser of a tokenizer.json as BERT's would say it. It may also be a list of steps, or none."""
    normalizer = backend.get("normalizer") or {}
    steps = {step.get("type", "BertNormalizer"): step for step in normalizer.get("normalizers", [normalizer]) if step}
    if not backend or "BertNormalizer" in steps:
        return dict(steps.get("BertNormalizer", {}))
    return {"lowercase": "Lowercase" in steps, "strip_accents": "StripAccents" in steps, "handle_chinese_chars": False}


def _normalisation(normalizer: dict[str, Any], config: dict[str, Any]) -> Normalisation:
    """As transformers reads them: the config first, and accents go with the case unless it says otherwise."""
    lowercase = bool(config.get("do_lower_case", normalizer.get("lowercase", True)))
    strip = config.get("strip_accents", normalizer.get("strip_accents"))
    chinese = config.get("tokenize_chinese_chars", normalizer.get("handle_chinese_chars", True))
    return Normalisation(lowercase, lowercase if strip is None else bool(strip), (), bool(chinese))
