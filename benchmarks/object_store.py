"""Training from an object store that is 30 ms away, for each kind of file. It prints a Markdown table.

python -m benchmarks.object_store [KIND...] [--small] [--peers]
"""

import argparse
import io
import json
import multiprocessing
import shutil
import statistics
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import slow_store

SHARDS, STEPS, WARM_UP, BATCH = 20, 210, 10, 64
LLAMA = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA |= {"num_key_value_heads": 4, "head_dim": 16}
SMALL = {"hidden": 64, "heads": 4, "feed_forward": 128, "layers": 2}


def write_jsonl(folder: Path, each: int) -> dict[str, Any]:
    """With a small tokenizer, so that a step is short."""
    import tokenizers
    import transformers

    random, words = np.random.default_rng(0), " ".join(topics.values()).split()
    backend, name = tokenizers.ByteLevelBPETokenizer(), str(folder.with_name("model"))
    backend.train_from_iterator([" ".join(words)], 4096, show_progress=False, special_tokens=["<eos>"])
    backend = tokenizers.Tokenizer.from_str(backend.to_str())
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>").save_pretrained(name)
    transformers.LlamaConfig(vocab_size=4096, **LLAMA).save_pretrained(name)
    for shard in range(SHARDS):
        spans = zip(
            random.integers(len(words), size=each), random.lognormal(3.2, 0.6, each).astype(int) + 2, strict=True
        )
        lines = (json.dumps({"text": " ".join(words[start : start + size])}) for start, size in spans)
        (folder / f"{shard:02d}.jsonl").write_text("\n".join(lines))
    model = {"name": name, "from_scratch": True}
    return {"recipe": "multipack", "data": {"max_length": 256}, "model": model, "train": {"batch_size": 2}}


def write_zip(folder: Path, each: int) -> dict[str, Any]:
    import torch

    random, contents, paths = np.random.default_rng(0), [], []
    for length in random.integers(50, 150, 1000):
        torch.save({"codes": torch.randint(1024, (1, 1, length), dtype=torch.int32)}, content := io.BytesIO())
        contents.append(content.getvalue())
    for shard in range(SHARDS):
        with zipfile.ZipFile(folder / f"en-train-{shard:02d}.zip", "w") as archive:
            for number in range(shard * each, (shard + 1) * each):
                paths.append(f"en/{number}.pt")
                archive.writestr(paths[-1], contents[random.integers(len(contents))])
    table = pa.table({"neucodec_path": paths, "sentence": [f"this is number {path}" for path in paths]})
    pq.write_table(table, folder / "en-train.parquet")
    model, data = {"name": "arch:qwen3", "overrides": LLAMA}, {"speech_vocab": 1024, "max_length": 512}
    return {"recipe": "multipack", "data": data, "model": model, "train": {"batch_size": 4}}


def write_npz(folder: Path, each: int) -> dict[str, Any]:
    random = np.random.default_rng(0)
    for shard in range(SHARDS):
        mask = np.arange(32) < random.integers(8, 33, (each, 1))
        ids, vectors = random.integers(4, 1000, mask.shape), random.random((*mask.shape, 32), np.float32)
        arrays = {"input_ids": ids.astype(np.int32), "attention_mask": mask.astype(np.int8)}
        np.savez(folder / f"shard-{shard:05d}.npz", teacher=vectors.astype(np.float16), **arrays)
    np.save(folder / "token_id_map.npy", np.arange(1000))
    shards = [{"file": f"shard-{shard:05d}.npz", "samples": each} for shard in range(SHARDS)]
    (folder / "dataset.json").write_text(json.dumps({"shards": shards}))
    return {"recipe": "distill", "data": {}, "model": SMALL, "train": {"batch_size": 64, "patience": None}}


def write_tfrecord(folder: Path, each: int) -> dict[str, Any]:
    from raymill.formats import tfexample, tfrecord

    random = np.random.default_rng(0)
    for shard in range(SHARDS):
        frames = (random.random((127, 264), np.float32).tobytes() for _ in range(each))
        records = ({"inputs_embeds": values, "labels": np.append(random.integers(2, 90, 20), 0)} for values in frames)
        with open(folder / f"{shard:02d}.tfrecord", "wb") as file:
            tfrecord.write_records(file, map(tfexample.encode, records))
    data, model = {"vocab_size": 100, "features": "log_cqt"}, SMALL | {"head_size": 16}
    return {"recipe": "seq2seq", "data": data, "model": model, "train": {"batch_size": 8}}


# With the examples of each shard. The first three have too many for the index to be held in memory.
KINDS = {
    "jsonl": (write_jsonl, 20_000),
    "zip": (write_zip, 7500),
    "npz": (write_npz, 7500),
    "tfrecord": (write_tfrecord, 120),
}


def apart(work: Callable[..., Any], *arguments: Any) -> Any:
    """In a new process with an empty node cache."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    with tempfile.TemporaryDirectory() as temporary:
        (process := context.Process(target=_answer, args=(theirs, temporary, work, *arguments))).start()
        theirs.close()
        result = ours.recv()
        process.join()
    return result


def _answer(pipe: Any, temporary: str, work: Callable[..., Any], *arguments: Any) -> None:
    tempfile.tempdir = temporary
    pipe.send(work(*arguments))


def _job(config: dict[str, Any]) -> Any:
    from raymill.api.indexing import index
    from raymill.api.loading import load_recipe

    return index(load_recipe(config), config["data"]["cache"])[0]


def build_index(config: dict[str, Any]) -> int:
    return len(_job(config).corpus.train)


def train(config: dict[str, Any], counts: Any) -> dict[str, float]:
    """The requests until the first step begins and until it ends, and the share of time spent waiting for data."""
    import raymill

    found, before = {}, counts[0]

    class Watch(raymill.Callback):
        def on_start(self, run: Any) -> None:
            self.hook = run.model.register_forward_pre_hook(self.first_pass)

        def first_pass(self, *_: Any) -> None:
            found["begins"] = counts[0] - before
            self.hook.remove()

        def on_step(self, run: Any) -> None:
            now = np.array([run.progress.data_wait_seconds, run.progress.seconds])
            found.setdefault("ends", counts[0] - before)
            if run.step == WARM_UP:
                self.warm = now
            if run.step == STEPS:
                found.update(
                    steady=np.divide(*(now - self.warm)),
                    whole=np.divide(*now),
                    step=(now - self.warm)[1] / (STEPS - WARM_UP),
                )
                raise raymill.InputError("enough")

    with suppress(raymill.InputError):
        raymill.train(config, [f"train.max_steps={10 * STEPS}", f"train.eval_every={10 * STEPS}"], callbacks=[Watch()])
    return found


def _batches(config: dict[str, Any]) -> Iterator[Any]:
    """Of about `BATCH` examples. A pack holds about five."""
    from raymill.data.loading import Loader, prefetch

    job = _job(config | {"train": config["train"] | {"batch_size": 13 if config["recipe"] == "multipack" else BATCH}})
    yield None
    yield from prefetch(Loader(job.corpus.train, job.plan, BATCH), range(job.plan.steps_per_epoch))


def epoch(config: dict[str, Any], counts: Any) -> tuple[float, int]:
    """Examples a second of the loader alone, and the bytes fetched."""
    next(steps := _batches(config))
    began, before = time.perf_counter(), counts[1]
    examples = sum(step.examples for step in steps)
    return examples / (time.perf_counter() - began), counts[1] - before


def _decoded(config: dict[str, Any]) -> Iterator[list[np.ndarray]]:
    """The arrays of each example, as the peers store them."""
    examples = _job(config).corpus.train
    for start in range(0, len(examples), 256):
        for example in examples.read(np.arange(start, min(start + 256, len(examples))), 0):
            yield [part.ravel() for part in (example[:2] if isinstance(example, tuple) else [example])]


def convert(config: dict[str, Any], folder: Path) -> None:
    """To LitData's chunks, and to parquet for Ray Data."""
    from litdata.streaming import Cache

    cache, rows = Cache(str(folder / "litdata"), chunk_bytes="16MB"), list(_decoded(config))
    for number, row in enumerate(rows):
        cache[number] = row
    cache.done()
    cache.merge()
    (folder / "parquet").mkdir()
    for shard, some in enumerate(np.array_split(np.arange(len(rows)), SHARDS)):
        columns = {f"part{at}": [rows[number][at].tobytes() for number in some] for at in range(len(rows[0]))}
        pq.write_table(pa.table(columns), folder / "parquet" / f"{shard:02d}.parquet", compression="none")


def _joined(rows: list[Any]) -> list[np.ndarray]:
    return [np.concatenate(column) for column in zip(*rows, strict=True)] + [np.empty(len(rows))]


def litdata(location: str, workers: int) -> float:
    from litdata import StreamingDataLoader, StreamingDataset
    from litdata.streaming import downloader

    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # its fastest client, on a store without TLS
    dataset = StreamingDataset(location, cache_dir=tempfile.mkdtemp(), shuffle=True, max_pre_download=8)
    loader = StreamingDataLoader(
        dataset,
        batch_size=BATCH,
        num_workers=workers,
        collate_fn=_joined,
        **({"multiprocessing_context": "fork"} if workers else {}),
    )
    began = time.perf_counter()
    return sum(len(batch[-1]) for batch in loader) / (time.perf_counter() - began)


def ray_data(location: str, examples: int) -> float:
    """Ray and Ray Data are started before the clock."""
    from raymill.cluster import session

    with session.connect():
        import ray.data

        ray.data.range(8).map_batches(lambda batch: batch).take_all()
        began, count = time.perf_counter(), 0
        dataset = ray.data.read_parquet(location, shuffle="files")
        for batch in dataset.iter_batches(batch_size=BATCH, local_shuffle_buffer_size=examples // 4):
            count += len(batch["part0"]) * bool([b"".join(column) for column in batch.values()])
        return count / (time.perf_counter() - began)


def measure(kind: str, small: bool, peers: bool, rounds: int, counts: Any) -> list[str]:
    write, each = KINDS[kind]
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "data")).mkdir()
        config, size = (
            write(folder, each // (20 if small else 1)),
            sum(file.stat().st_size for file in folder.iterdir()),
        )
        config["data"] |= {"path": slow_store.upload(folder, kind), "cache": f"{slow_store.BUCKET}/{kind}-cache"}
        config |= {"output": f"{slow_store.BUCKET}/{kind}-run", "scale": {"device": "cpu"}}
        shutil.rmtree(folder)
        time.sleep(3)  # for the files to count as settled
        examples, run = apart(build_index, config), apart(train, config, counts)
        sides = {"raymill": partial(apart, epoch, config, counts)}
        if peers:
            apart(convert, config, Path(scratch))
            chunks, tables = (
                slow_store.upload(Path(scratch, name), f"{kind}-{name}") for name in ("litdata", "parquet")
            )
            sides |= {f"LitData {count}": partial(apart, litdata, chunks, count) for count in (0, 2)}
            sides["Ray Data"] = partial(apart, ray_data, tables, examples)
        taken = [{name: side() for name, side in sides.items()} for _ in range(rounds)]
    fetched = taken[0]["raymill"][1]
    rates = {name: statistics.median(np.ravel(one[name])[0] for one in taken) for name in sides}
    ours = rates.pop("raymill")
    best = [max(rates["LitData 0"], rates["LitData 2"]), rates["Ray Data"]] if peers else []
    return [
        f"{kind}, {examples:,} examples, {size / 1e6:.0f} MB",
        f"{run['begins']} ({run['ends']})",
        f"{fetched / size:.2f}×",
        f"{run['steady']:.1%} ({run['whole']:.1%}) at {run['step'] * 1000:.0f} ms",
        f"{ours:,.0f}",
        *(f"{ours / rate:.2f}×" for rate in best),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", choices=KINDS)
    parser.add_argument("--small", action="store_true", help="a twentieth of the data")
    parser.add_argument("--peers", action="store_true", help="also time LitData and Ray Data")
    parser.add_argument("--rounds", type=int, default=1)
    arguments = parser.parse_args()
    names = [
        "Data",
        "Requests before step 1 (at its end)",
        "An epoch's bytes",
        "Waiting (with the start)",
        "Examples/s",
    ]
    names += ["Lead over LitData", "Lead over Ray Data"] * arguments.peers
    print(f"| {' | '.join(names)} |\n{'|---' * len(names)}|")
    with slow_store.serve() as counts:
        for kind in arguments.kinds or KINDS:
            cells = measure(kind, arguments.small, arguments.peers, arguments.rounds, counts)
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
