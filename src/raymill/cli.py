"""The `raymill` command. Each command imports what it needs when it runs, so that `--help` is quick."""

import json
import os
import re
import sys
from contextlib import nullcontext
from typing import Annotated, Any, Literal

from typer import Argument, Option, Typer

import raymill
from raymill import process
from raymill.errors import RaymillError

app = Typer(help=raymill.__doc__, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

_prepare = Typer(help="Turn raw material into shards to train on.", no_args_is_help=True)
app.add_typer(_prepare, name="prepare")

ConfigFile = Annotated[str, Argument(metavar="CONFIG", help="A YAML or JSON file.")]
Run = Annotated[str, Argument(metavar="RUN", help="A run folder, or one of its checkpoints.")]
Overrides = Annotated[list[str] | None, Argument(metavar="[key=value]...", help="Such as train.lr=3e-4.")]

_OVERRIDE = re.compile(r"(seed|(data|model|train|scale|generate|export)\.[\w.]+)=")
_TEXT, _SCALE = "Normalisation (by default the teacher's own, or Vosk's if it has only a vocab.txt)", "Scale"

Workers = Annotated[int, Option(help="Actors, each with a GPU or a share of the CPUs.", rich_help_panel=_SCALE)]
Engine = Annotated[
    Literal["auto", "local", "ray"],
    Option(help="auto is ray on a cluster or with several workers.", rich_help_panel=_SCALE),
]
Device = Annotated[Literal["auto", "cpu", "cuda"], Option(rich_help_panel=_SCALE)]
SkipBad = Annotated[bool, Option("--skip-bad", help="Leave out bad files, and list them.")]


def _with_overrides(arguments: list[str]) -> tuple[list[str], list[str]]:
    return [text for text in arguments if not _OVERRIDE.match(text)], list(filter(_OVERRIDE.match, arguments))


def _show_result(summary: dict[str, Any]) -> None:
    from raymill.callbacks.progress_bar import figures

    skipped = f", of which {summary['skipped_steps']:,} were SKIPPED as not finite" * bool(summary["skipped_steps"])
    print(f"{summary['status'].replace('_', ' ')} after {summary['steps']:,} steps{skipped}  {figures(summary)}")


@app.command()
def init(recipe: Annotated[str, Argument(metavar="RECIPE")]) -> None:
    """Print a commented config with a recipe's defaults."""
    from raymill import recipes
    from raymill.config.reference import starter

    print(starter(recipe, recipes.find(recipe).schema), end="")


@app.command()
def check(
    config: ConfigFile,
    overrides: Overrides = None,
    gpu_memory: Annotated[
        float | None, Option(metavar="GB", help="Run no step, and say how the run would fit GPUs of this size.")
    ] = None,
) -> None:
    """A dry run: list every bad record, show an example, and time a few steps."""
    from raymill.api.checking import check

    for line in check(config, overrides or (), gpu_memory):
        print(line, flush=True)


@app.command()
def train(
    config: ConfigFile,
    overrides: Overrides = None,
    from_checkpoint: Annotated[
        int | None, Option(metavar="STEP", help="Go back to this checkpoint, once, and drop the later ones.")
    ] = None,
) -> None:
    """Train a model. The same command resumes its run."""
    _show_result(raymill.train(config, overrides or (), from_checkpoint=from_checkpoint))


@app.command()
def sweep(config: ConfigFile, overrides: Overrides = None) -> None:
    """Search the space in a config's `sweep` section. The same command resumes it."""
    summary = raymill.sweep(config, overrides or ())
    trials = ", ".join(f"{count} {status}" for status, count in summary["trials"].items())
    best = " ".join(f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in summary["best"].items())
    print(f"{summary['status']}: {trials}".replace("_", " "))
    print(f"best: trial {int(summary['best_trial'])}  {best}  {summary['metric']} {summary[summary['metric']]:.5g}")


@app.command()
def demo(
    recipe: Annotated[str, Argument(metavar="[RECIPE]")] = "multipack",
    overrides: Overrides = None,
    output: Annotated[str | None, Option(help="A new folder; by default one under runs/.")] = None,
) -> None:
    """Make small data, train on an embedded Ray, and show the result."""
    from raymill.api.demo import demo

    if "=" in recipe:
        recipe, overrides = "multipack", [recipe, *(overrides or ())]
    config, summary = demo(recipe, output, overrides or ())
    for sample in summary["samples"][:8]:
        print(*(f"{name:>10}: {str(value)[:100]}" for name, value in sample.items() if name != "plot"), "", sep="\n")
    _show_result(summary)
    print(f"The config is {config}, with the data and the run beside it.")


@app.command("eval")
def evaluate(
    run: Run,
    overrides: Overrides = None,
    data: Annotated[str | None, Option(help="Other data than the run's validation set.")] = None,
) -> None:
    """Print a model's validation metrics as JSON."""
    print(json.dumps(raymill.evaluate(run, overrides or (), data=data), indent=2))


@app.command()
def generate(
    run: Run,
    arguments: Annotated[
        list[str] | None,
        Argument(metavar="[INPUT | key=value]...", help="Prompts or files, and keys such as generate.seed=1."),
    ] = None,
    output: Annotated[str | None, Option(help="Where a recipe that makes files writes them.")] = None,
    data: Annotated[str | None, Option(help="Records to answer, each written again to --output FILE.jsonl.")] = None,
) -> None:
    """Run a model on prompts or files."""
    for result in raymill.generate(run, *_with_overrides(arguments or []), output=output, data=data):
        print(result)


@app.command()
def export(
    run: Run,
    overrides: Overrides = None,
    output: Annotated[str | None, Option(help="A new folder; by default export/ in the run.")] = None,
) -> None:
    """Write a model in the form in which it is deployed. An adapter is merged into its base."""
    print(raymill.export(run, output, overrides or ()))


@app.command()
def report(
    arguments: Annotated[list[str], Argument(metavar="RUN... [key=value]...", help="Runs' folders, or a sweep's.")],
    data: Annotated[str | None, Option(help="Prompts for the runs to answer; by default some held-out ones.")] = None,
) -> None:
    """Write report.html, also for a run that has not finished, or put several runs side by side."""
    print(raymill.report(*_with_overrides(arguments), data=data))


@_prepare.command()
def multipack(
    audio: Annotated[str, Option(help="A folder, glob or URI of recordings.")],
    transcripts: Annotated[
        list[str],
        Option(help="A table of file names and their text. Repeat it for splits, such as train.tsv and dev.tsv."),
    ],
    output: Annotated[str, Option(help="A new folder or URI. The same command completes or updates it.")],
    codec: Annotated[
        str, Option(help="A hub name or a folder: NeuCodec, Xcodec2, Mimi, DAC or EnCodec.")
    ] = "neuphonic/neucodec",
    codebooks: Annotated[int | None, Option(help="How many to store; by default the first 8.")] = None,
    locale: Annotated[str, Option(help="The corpus's name in data.locales.")] = "und",
    shard_size: Annotated[int, Option(help="Recordings in a zip file, on average.")] = 128,
    skip_bad: SkipBad = False,
    workers: Workers = 1,
    engine: Engine = "auto",
    device: Device = "auto",
) -> None:
    """Turn recordings and their transcripts into a corpus of speech codes."""
    options = dict(locals())
    from raymill.prepare.multipack.command import prepare_multipack

    made = prepare_multipack(**options)
    counts = ", ".join(f"{count:,} {split}" for split, count in made["splits"].items())
    left_out = f"; {len(made['left_out']):,} bad files are left out" * bool(made["left_out"])
    print(f"{output}: {counts} recordings, as codes of {codec}{left_out}")


@_prepare.command()
def distill(
    teacher: Annotated[
        str, Option(help="An ONNX file, a folder with vocab.txt and bert.int8.onnx, or a transformers model.")
    ],
    corpus: Annotated[str, Option(help="A UTF-8 file with a text on each line.")],
    output: Annotated[str, Option(help="A new folder or URI. The same command completes an unfinished one.")],
    layer: Annotated[
        int | None, Option(help="Of a transformers model: 0 is the embeddings, -1 (the default) the last.")
    ] = None,
    max_tokens: Annotated[int, Option(help="A longer text is split, after a sentence or else between words.")] = 256,
    max_vocab: Annotated[
        int | None,
        Option(help="The student's tokens, most frequent first: 0 for those seen, and -1 (the default) for all."),
    ] = None,
    reuse_token_map: Annotated[
        str | None, Option(metavar="DIR", help="Take the token map of this data set or run.")
    ] = None,
    teacher_dtype: Annotated[Literal["float16", "float32"], Option(help="How the vectors are stored.")] = "float16",
    shard_size: Annotated[int, Option(help="Texts in a shard.")] = 256,
    lowercase: Annotated[bool | None, Option("--lowercase/--keep-case", rich_help_panel=_TEXT)] = None,
    strip_accents: Annotated[bool | None, Option("--strip-accents/--keep-accents", rich_help_panel=_TEXT)] = None,
    replace: Annotated[
        list[str] | None, Option(metavar="OLD=NEW", help="Applied first, in order; '' for none.", rich_help_panel=_TEXT)
    ] = None,
    batch_size: Annotated[
        int,
        Option(
            "--batch-size",
            "--teacher-batch-size",
            help="The most texts in a call of the teacher.",
            rich_help_panel=_SCALE,
        ),
    ] = 16,
    workers: Workers = 1,
    engine: Engine = "auto",
    device: Device = "auto",
) -> None:
    """Run a teacher over a corpus, and store its vectors."""
    options = dict(locals())
    from raymill.prepare.distill.command import prepare_distill

    made = prepare_distill(**options)
    notes = {
        "split_texts": "texts were split",
        "empty_texts": "lines had no tokens and were left out",
        "replaced_token_occurrences": "tokens are [UNK] to the student only",
        "unknown_token_occurrences": "tokens are [UNK] to the teacher",
    }
    counts = f"{made['samples']:,} texts in {len(made['shards']):,} shards, with a vocabulary of {made['vocab_size']:,}"
    print("; ".join([f"{output}: {counts}", *(f"{made[key]:,} {note}" for key, note in notes.items() if made[key])]))


@_prepare.command()
def seq2seq(
    audio: Annotated[str, Option(help="A folder, glob or URI of recordings.")],
    output: Annotated[str, Option(help="The folder for the shards. The same command resumes it.")],
    midi: Annotated[
        str | None, Option(help="Where the MIDI files of the same names are, if not beside the recordings.")
    ] = None,
    features: Annotated[str, Option(help="log_mel or log_cqt.")] = "log_mel",
    frames: Annotated[int, Option(help="Frames of 10 ms in a segment.")] = 127,
    bins: Annotated[int | None, Option(help="By default 512 for log_mel and 264 for log_cqt.")] = None,
    onsets_only: Annotated[
        bool | None,
        Option("--onsets-only/--whole-notes", help="By default as the shards in --output are, or else whole notes."),
    ] = None,
    skip_bad: SkipBad = False,
) -> None:
    """Turn piano recordings and their MIDI files into TFRecord shards."""
    options = dict(locals())
    from raymill.prepare.seq2seq import prepare_seq2seq

    counts = prepare_seq2seq(**options)
    reused = f"; {counts['reused']:,} were done before" * bool(counts["reused"])
    drums = f"; {counts['drum_notes']:,} drum notes have no label" * bool(counts["drum_notes"])
    drums += f"; {counts['left_out']:,} bad files are left out" if "left_out" in counts else ""
    print(f"{output}: {counts['segments']:,} segments of {counts['recordings']:,} recordings{reused}{drums}")


def main(arguments: list[str] | None = None) -> None:
    process.claim()
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "" if sys.stderr.isatty() else "1")
    with process.quick_exit() if arguments is None else nullcontext():
        try:
            app(arguments, prog_name="raymill")
        except RaymillError as error:
            print(f"raymill: {error}", file=sys.stderr)
            sys.exit(error.exit_code)
        except OSError as error:  # a full disk or a lost connection is no bug to show a traceback for
            print(f"raymill: {error}", file=sys.stderr)
            sys.exit(1)
