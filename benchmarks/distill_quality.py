"""Prints the cosine to the teacher, the size and the latency of a distill run's ONNX files, as a Markdown table.

The rows are the run's held-out texts, and all those of each other data set. The baseline predicts for each token its
mean vector in the training texts, and for an unseen token the mean of the tokens that were seen once.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from raymill.api.loading import open_model
from raymill.data.examples import Examples
from raymill.data.index import Indexer
from raymill.models.student import export, runtime
from raymill.sources.teacher_vectors.token_map import UNK, TokenMap

TIMED_TEXTS = 200


def texts_of(examples: Examples) -> list:
    return examples.read(np.arange(len(examples)), 0)


def token_means(texts: list, vocab: int) -> np.ndarray:
    sums, counts = np.zeros((vocab, texts[0].targets.shape[1])), np.zeros(vocab)
    for ids, targets in texts:
        np.add.at(sums, ids, targets.astype(np.float64))
        np.add.at(counts, ids, 1)
    return np.where(counts[:, None] > 0, sums / counts.clip(1)[:, None], sums[counts == 1].mean(0))


def cosine(predict: Callable[[np.ndarray], np.ndarray], texts: list) -> float:
    """The mean over all tokens."""
    ours = np.concatenate([predict(text.ids) for text in texts])
    theirs = np.concatenate([text.targets for text in texts], dtype=np.float32)
    return float(np.mean((ours * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)))


def predictor(file: Path, teacher_ids: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """One text at a time on one thread, as the consumer sends them."""
    session = runtime.open_session(file)
    return lambda ids: runtime.run(session, teacher_ids[ids][None], np.ones((1, len(ids)), np.int64))


def latencies(predictors: dict[Path, Callable], texts: list) -> dict[Path, float]:
    """The median milliseconds of CPU time for a text, with the models taking turns."""
    seconds = {file: [] for file in predictors}
    for _ in range(3):
        for file, predict in predictors.items():
            for text in texts[:TIMED_TEXTS]:
                began = time.thread_time()
                predict(text.ids)
                seconds[file].append(time.thread_time() - began)
    return {file: 1e3 * float(np.median(taken)) for file, taken in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.distill_quality", description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("others", type=Path, nargs="*", help="data sets with the run's token map")
    parser.add_argument("--teacher", type=Path, action="append", default=[], help="an ONNX file to time")
    arguments = parser.parse_args()
    with open_model(str(arguments.run.resolve()), ()) as (recipe, _), tempfile.TemporaryDirectory() as cache:
        corpus, token_map = recipe.index(Indexer(cache)), TokenMap.read(recipe.start)
        sets = {"held out": texts_of(corpus.val)}
        sets |= {
            path.name: texts_of(recipe.validation(Indexer(cache), str(path.resolve()))) for path in arguments.others
        }
        means = token_means(texts_of(corpus.train), token_map.size)
    # Any of the teacher's ids that maps to a student's token gives the student the same input.
    teacher_ids = np.unique(token_map.ids, return_index=True)[1]
    students = [arguments.run / "model" / name for name in (export.FP32, export.INT8)]
    predictors = {file: predictor(file, teacher_ids) for file in (*arguments.teacher, *students)}
    milliseconds = latencies(predictors, sets["held out"])
    for name, texts in sets.items():
        ids = np.concatenate([text.ids for text in texts])
        print(f"{name}: {len(texts):,} texts, {len(ids):,} tokens, {np.mean(ids == UNK):.1%} of them [UNK]")
    print(f"\n| Model | {' | '.join(sets)} | MB | ms a text |\n" + "|---" * (len(sets) + 3) + "|")
    print("| token means |", *(f"{cosine(means.__getitem__, texts):.3f} |" for texts in sets.values()), "| |")
    for file, predict in predictors.items():
        cells = [f"{cosine(predict, texts):.3f} |" if file in students else "|" for texts in sets.values()]
        print(f"| {file.name} |", *cells, f"{file.stat().st_size / 1e6:.1f} | {milliseconds[file]:.2f} |")


if __name__ == "__main__":
    main()
