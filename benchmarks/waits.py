"""What users wait for: every command and public function, on a small input and on one ten times as large.

The models are tiny, so the waits are raymill's own. A command's time includes its imports. A function is called in a
program that has imported raymill and started Ray.
"""

import argparse
import shlex
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager, redirect_stdout, suppress
from functools import partial
from pathlib import Path
from sys import stderr

import psutil
import ray.data
from ray import tune

import raymill
from benchmarks import waits_inputs
from benchmarks.harness import RAYMILL
from benchmarks.rows.waits import compile_raymill, seconds_until
from raymill.cluster.session import connect

SCALES = (1, 10)
_TRAINED = "{steps} steps"
# A name, what it works on, and its arguments. Some need the runs or the shards that earlier ones leave.
COMMANDS = [
    ("--help", "", "--help"),
    ("init", "", "init sft"),
    ("demo, cut to 10 steps", "", "demo sft train.max_steps=10"),
    ("check", "{chats} chats", "check sft.json"),
    ("check --gpu-memory", "{chats} chats", "check sft.json --gpu-memory 24"),
    ("train: sft", "{chats} chats, " + _TRAINED, "train sft.json"),
    ("train: sft on Ray", "{chats} chats, " + _TRAINED, "train sft.json scale.engine=ray output=runs/ray"),
    ("train: sft, finished already", "{chats} chats", "train sft.json"),
    ("sweep", "{chats} chats, 4 trials of " + _TRAINED, "sweep sft.json output=runs/sweep {space}"),
    ("eval", "a twentieth of {chats} chats", "eval runs/sft"),
    ("generate", "{prompts} prompts", "generate runs/sft {asked}"),
    ("generate --data", "{questions} prompts", "generate runs/sft --data questions.jsonl --output answers.jsonl"),
    ("export", "an adapter on {layers} million weights", "export runs/adapter"),
    ("report", _TRAINED, "report runs/sft"),
    ("report A B", "two runs on {chats} chats", "report runs/sft runs/ray"),
    (
        "prepare multipack",
        "{clips} recordings of 1 s",
        "prepare multipack --audio clips --transcripts clips/metadata.csv --codec ../codec --output codes",
    ),
    ("prepare distill", "{texts} texts", "prepare distill --teacher ../teacher --corpus texts.txt --output vectors"),
    ("prepare seq2seq", "{tunes} recordings of 20 s", "prepare seq2seq --audio tunes --output segments"),
    ("train: dpo", "{pairs} pairs, " + _TRAINED, "train dpo.json"),
    ("train: multipack", "{utterances} utterances, " + _TRAINED, "train multipack.json"),
    ("train: lora", "{songs} songs, " + _TRAINED, "train lora.json"),
    ("train: gpt", "{paragraphs} paragraphs, " + _TRAINED, "train gpt.json"),
    ("train: distill", "{texts} texts, " + _TRAINED, "train distill.json"),
    ("train: seq2seq", "{tunes} recordings of 20 s, " + _TRAINED, "train seq2seq.json"),
]
_RATES = [1e-4, 3e-4, 1e-3, 3e-3]


def _records(name: str) -> ray.data.Dataset:
    return ray.data.read_json(str(Path(name).resolve()))


def _tuner() -> None:
    tune.Tuner(
        raymill.trainable("sft.json", ["output=runs/tuned"]),
        param_space={"train.lr": tune.grid_search(_RATES)},
        tune_config=tune.TuneConfig(metric="val_loss", mode="min", reuse_actors=True),
        run_config=tune.RunConfig(storage_path=str(Path("tune").resolve()), verbose=0),
    ).fit().get_best_result()


FUNCTIONS: list[tuple[str, str, Callable[[], object]]] = [
    ("read_zips()", "{paragraphs} entries", lambda: raymill.read_zips("stories.zip").materialize()),
    ("read_npz()", "{clips} files of 256 rows", lambda: raymill.read_npz("arrays").materialize()),
    ("read_tfrecords()", "{tunes} recordings of 20 s", lambda: raymill.read_tfrecords("segments").materialize()),
    (
        "train(datasets=)",
        "{chats} chats, " + _TRAINED,
        lambda: raymill.train("sft.json", ["output=runs/dataset"], datasets={"train": _records("chats.jsonl")}),
    ),
    (
        "torch_trainer().fit()",
        "{chats} chats, " + _TRAINED,
        lambda: raymill.torch_trainer("sft.json", ["output=runs/fit"]).fit(),
    ),
    ("trainable() in a Tuner", "{chats} chats, 4 trials of " + _TRAINED, _tuner),
    (
        "predict()",
        "{questions} prompts",
        lambda: raymill.predict("runs/sft", _records("questions.jsonl")).materialize(),
    ),
]


@contextmanager
def _cpu_clock() -> Iterator[Callable[[], float]]:
    """Of this process and all below it. They are polled, as the kernel adds up only those that are waited for."""
    spent, done, this = dict[int, float](), threading.Event(), psutil.Process()

    def read() -> float:
        for process in (this, *this.children(recursive=True)):
            with suppress(psutil.Error):
                spent[process.pid] = sum(process.cpu_times()[:2])
        return sum(list(spent.values()))

    def poll() -> None:
        while not done.wait(0.2):
            read()

    threading.Thread(target=poll, daemon=True).start()
    try:
        yield read
    finally:
        done.set()


def _waits(folder: Path, scale: int, counts: dict[str, int]) -> Iterator[tuple[str, str, Callable[[], object]]]:
    asked = shlex.join(f"What follows {number}?" for number in range(counts["prompts"]))
    for name, work, line in COMMANDS:
        if work or scale == SCALES[0]:
            arguments = shlex.split(line.format(asked=asked, space=shlex.quote(f"sweep.space.train.lr={_RATES}")))
            yield name, work, partial(seconds_until, "  loss ", folder, RAYMILL, *arguments)
    with connect():
        ray.data.range(2).materialize()  # Ray Data's own start
        yield from FUNCTIONS


def _measure(folder: Path, scale: int, names: tuple[str, ...]) -> Iterator[tuple[str, str, str, str]]:
    """Each row's name and input, and its seconds on the wall and of CPU."""
    with chdir(folder), _cpu_clock() as cpu_seconds:
        counts = waits_inputs.write(folder, scale)
        for name, work, call in _waits(folder, scale, counts):
            if not name.startswith(names):
                continue
            began, spent = time.perf_counter(), cpu_seconds()
            try:
                result = call()
                first_step = f" ({result:.1f})" if name.startswith("train:") and result else ""
                cells = f"{time.perf_counter() - began:.1f}{first_step}", f"{cpu_seconds() - spent:.1f}"
            except Exception as error:  # the other rows are still worth having
                print(f"{name} FAILED: {error}", file=stderr)
                cells = "FAILED", ""
            print(f"{scale}× {name}: {cells[0]} s, {cells[1]} s of CPU", file=stderr)
            yield name, work.format_map({key: f"{count:,}" for key, count in counts.items()}), *cells


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.waits", description=__doc__)
    parser.add_argument("names", nargs="*", default=[""], help="run only the rows whose names start so")
    names, rows = tuple(parser.parse_args().names), dict[str, list[list[str]]]()
    compile_raymill()
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(stderr):
        waits_inputs.write_models(Path(scratch))
        for scale in SCALES:
            (folder := Path(scratch, str(scale))).mkdir()
            for name, *cells in _measure(folder, scale, names):
                rows.setdefault(name, []).append(cells)
    print(
        "| Seconds (to step 1) | Small input | Small | Ten times | CPU, small | CPU, ten times |\n" + "|---" * 6 + "|"
    )
    for name, (small, *larger) in rows.items():
        large = larger[0] if larger else ["", "", ""]
        print("", f" `{name}` | {small[0]} | {small[1]} | {large[1]} | {small[2]} | {large[2]} ", "", sep="|")


if __name__ == "__main__":
    main()
