"""Data sets written with plain numpy, as the script that distill replaces wrote them, and a small teacher."""

import json

import numpy as np
import pytest

from raymill.demos import distill as demo

TEACHER_VOCAB, VOCAB, WIDTH = 60, 40, 12


class DataSets:
    """Rows of teacher ids, with vectors that depend on each token and on the one before it."""

    token_map = np.ones(TEACHER_VOCAB, np.int64)
    token_map[[0, 10, 11, 12, *range(20, 56)]] = np.arange(VOCAB)

    def __init__(self, folder):
        self.folder = folder

    def rows(self, count=48, seed=0, longest=14, width=WIDTH):
        random, table = np.random.default_rng(seed), np.random.default_rng(7).normal(size=(TEACHER_VOCAB, width))
        lengths = [longest, *random.integers(3, min(longest, 14) + 1, count - 1)]
        ids = [np.array([11, *random.integers(20, 60, length - 2), 12]) for length in lengths]
        return [(row, (table[row] + 0.3 * table[np.roll(row, 1)]).astype(np.float16)) for row in ids]

    def _describe(self, name, description, token_map):
        folder = self.folder / name
        folder.mkdir(exist_ok=True)
        np.save(folder / "token_id_map.npy", self.token_map if token_map is None else token_map)
        (folder / "dataset.json").write_text(json.dumps({"vocab_size": VOCAB, **description}))
        return folder

    def shards(self, rows=None, name="data", size=20, save=np.savez, token_map=None, change=lambda arrays: arrays):
        rows = rows or self.rows()
        parts = {f"shard-{at // size:05d}.npz": rows[at : at + size] for at in range(0, len(rows), size)}
        listed = [{"file": file, "samples": len(part)} for file, part in parts.items()]
        folder = self._describe(name, {"samples": len(rows), "shards": listed}, token_map)
        for file, part in parts.items():
            ids = np.zeros((len(part), max(len(row) for row, _ in part)), np.int64)
            mask, teacher = np.zeros_like(ids), np.zeros((*ids.shape, part[0][1].shape[1]), np.float16)
            for slot, (row, vectors) in enumerate(part):
                ids[slot, : len(row)], mask[slot, : len(row)], teacher[slot, : len(row)] = row, 1, vectors
            save(folder / file, **change({"original_input_ids": ids, "attention_mask": mask, "teacher": teacher}))
        return folder

    def samples(self, name="samples", mapped=False, save=np.savez):
        rows = self.rows()
        folder = self._describe(name, {"samples": len(rows)}, None)
        for number, (row, vectors) in enumerate(rows):
            ids = {"input_ids": self.token_map[row]} if mapped else {"original_input_ids": row}
            save(folder / f"sample-{number:06d}.npz", teacher=vectors, **ids)
        return folder

    def config(self, path, name="run", **sections):
        values = {
            "data": {"path": str(path), "val_fraction": 0.2},
            "model": {"hidden": 16, "heads": 2, "feed_forward": 24, "layers": 2, "dropout": 0.0},
            "train": {"epochs": 2, "lr": 1e-2},
            "scale": {"engine": "local"},
        }
        merged = {section: values.get(section, {}) | sections.get(section, {}) for section in values | sections}
        return {"recipe": "distill", "output": str(self.folder / name), **merged}


@pytest.fixture
def sets(tmp_path):
    return DataSets(tmp_path)


@pytest.fixture(scope="session")
def teacher(tmp_path_factory):
    """A folder with vocab.txt, bert.int8.onnx and bert.fp32.onnx."""
    folder = tmp_path_factory.mktemp("teacher")
    demo.write_teacher(folder, width=24)
    return folder


@pytest.fixture
def corpus(tmp_path):
    (tmp_path / "corpus.txt").write_text("\n".join(demo.sentences(150, seed=0)) + "\n")
    return tmp_path / "corpus.txt"
