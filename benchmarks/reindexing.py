"""What indexing repeats after a kill half-way, and with one shard more, in CPU time. It prints a Markdown table."""

import multiprocessing
import tempfile
import time
import zipfile
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import large_index, object_store


def write_ids(folder: Path, examples: int) -> dict[str, Any]:
    large_index.write(folder, examples)
    return {"recipe": "multipack", "data": {}, "model": {"name": "arch:qwen3", "overrides": object_store.LLAMA}}


KINDS = {
    "jsonl": (object_store.write_jsonl, 8000),
    "zip": (object_store.write_zip, 2000),
    "input_ids": (write_ids, 10**7),
}


def seconds(config: dict[str, Any], cache: Path) -> float:
    from raymill.api.indexing import index
    from raymill.api.loading import load_recipe

    recipe, began = load_recipe(config), time.process_time()
    index(recipe, str(cache), lambda calls: (call() for call in calls))
    return time.process_time() - began


def finished(cache: Path) -> dict[Path, int]:
    return {file: file.stat().st_mtime_ns for file in cache.glob("*/part.json")}


def measure(kind: str, scratch: Path) -> list[str]:
    (write, size), data = KINDS[kind], scratch / "data"
    data.mkdir()
    config = write(data, size) | {"output": str(scratch / "run")}
    config["data"]["path"] = str(data)
    (killed := multiprocessing.get_context("spawn").Process(target=seconds, args=(config, scratch / "killed"))).start()
    while len(finished(scratch / "killed")) < object_store.SHARDS // 2:
        time.sleep(0.01)
    killed.kill()
    killed.join()
    before = finished(scratch / "killed")
    seconds(config, scratch / "killed")
    again = len(before.items() - finished(scratch / "killed").items())
    whole, cached = (seconds(config, scratch / "cache") for _ in range(2))
    # A shard of one example, so that all the time is repeated work.
    if kind == "jsonl":
        (data / "07a.jsonl").write_text('{"text": "one more"}')
    elif kind == "zip":
        zipfile.ZipFile(data / "en-train-07a.zip", "w").close()
    else:
        pq.write_table(pa.table({"input_ids": [[1, 2]]}), data / "0007a.parquet")
    more = seconds(config, scratch / "cache")
    return [kind, f"{whole:.1f} s", f"{again} of {len(before)}", f"{(more - cached) / (whole - cached):.1%}"]


def main() -> None:
    print(
        "| Data | Indexing | Finished parts done again after a kill | Repeated for one shard more |\n"
        + "|---" * 4
        + "|"
    )
    for kind in KINDS:
        with tempfile.TemporaryDirectory() as scratch:
            print(f"| {' | '.join(measure(kind, Path(scratch)))} |", flush=True)


if __name__ == "__main__":
    main()
