"""Writes a distill run's held-out texts, and new texts that are made of its training texts, for a second run.

A variant is a few words of one text, or the start of one and the end of another. Some of its words are replaced by
words of the teacher's vocabulary. No held-out text goes into any.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

import numpy as np

from raymill.api.loading import load_recipe
from raymill.data.index import Indexer
from raymill.prepare.distill.origin import Origin
from raymill.sources.teacher_vectors.token_map import TokenMap


def variant(texts: list[list[str]], words: list[str], endings: list[str], draw: random.Random) -> str:
    first, second = draw.choices(texts, k=2)
    cut, share = draw.randrange(len(first)), draw.choice([0, 0.1, 0.2])
    if draw.random() < 0.3:
        chosen = first[cut : cut + draw.randint(1, 10)]
    else:
        chosen = first[: cut + 1] + second[draw.randrange(len(second)) :]

    def other(word: str) -> str:
        return draw.choice(words) + draw.choice(endings) * (draw.random() < 0.2) + word[len(word.rstrip(",.;:?!")) :]

    return " ".join(other(word) if draw.random() < share else word for word in chosen)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.distill_variants", description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--count", type=int, default=24_000)
    arguments = parser.parse_args()
    recipe = load_recipe(arguments.run / "config.yaml")
    data = Path(recipe.config.data.path)
    with tempfile.TemporaryDirectory() as cache:
        val = recipe.index(Indexer(cache, earlier=str(arguments.run.resolve() / "cache"))).val
        held_out = {tuple(text.ids.tolist()) for text in val.read(np.arange(len(val)), 0)}
    origin, token_map = Origin.of(json.loads((data / "dataset.json").read_bytes())), TokenMap.read(str(data))
    tokenizer, sides = origin.tokenizer(origin.files(), token_map), {True: [], False: []}
    for line in (data / "manifest.jsonl").read_bytes().splitlines():
        text = json.loads(line)["text"]
        sides[tuple(token_map.ids[tokenizer.backend.encode(text).ids].tolist()) in held_out].append(text)
    assert len(sides[True]) == len(val)
    plain = [token for token in tokenizer.tokens if token.isascii() and token.removeprefix("##").isalpha()]
    words, endings = [w for w in plain if w.isalpha()], [w[2:] for w in plain if not w.isalpha()]
    texts, draw = [text.split() for text in sides[False]], random.Random(0)
    variants = [variant(texts, words, endings, draw) for _ in range(arguments.count)]
    for name, lines in (("held-out.txt", sides[True]), ("variants.txt", variants)):
        Path(name).write_text("".join(f"{line}\n" for line in lines), "utf-8")


if __name__ == "__main__":
    main()
