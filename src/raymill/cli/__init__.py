"""The `raymill` command. Each command imports what it needs when it runs, so that `--help` is quick."""

import json
import os
import re
import sys
from typing import Annotated, Any

import typer

import raymill
from raymill import process
from raymill.cli import prepare
from raymill.errors import RaymillError

app = typer.Typer(help=raymill.__doc__, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

_prepare = typer.Typer(help="Turn raw material into shards to train on.", no_args_is_help=True)
_prepare.command()(prepare.distill)
_prepare.command()(prepare.seq2seq)
app.add_typer(_prepare, name="prepare")

ConfigFile = Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML or JSON file.")]
Run = Annotated[str, typer.Argument(metavar="RUN", help="A run folder, or one of its checkpoints.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[key=value]...", help="Such as train.lr=3e-4.")]

_OVERRIDE = re.compile(r"(seed|(data|model|train|scale|generate|export)\.[\w.]+)=")


def _show_result(summary: dict[str, Any]) -> None:
    from raymill.callbacks.progress_bar import figures

    skipped = f", of which {summary['skipped_steps']:,} were SKIPPED as not finite" * bool(summary["skipped_steps"])
    print(f"{summary['status'].replace('_', ' ')} after {summary['steps']:,} steps{skipped}  {figures(summary)}")


@app.command()
def init(recipe: Annotated[str, typer.Argument(metavar="RECIPE")]) -> None:
    """Print a commented config with a recipe's defaults."""
    from raymill import recipes
    from raymill.config.reference import starter

    print(starter(recipe, recipes.find(recipe).schema), end="")


@app.command()
def check(
    config: ConfigFile,
    overrides: Overrides = None,
    gpu_memory: Annotated[
        float | None, typer.Option(metavar="GB", help="Run no step, and say how the run would fit GPUs of this size.")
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
        int | None, typer.Option(metavar="STEP", help="Go back to this checkpoint, once, and drop the later ones.")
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
    recipe: Annotated[str, typer.Argument(metavar="[RECIPE]")] = "multipack",
    overrides: Overrides = None,
    output: Annotated[str | None, typer.Option(help="A new folder; by default one under runs/.")] = None,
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
    data: Annotated[str | None, typer.Option(help="Other data than the run's validation set.")] = None,
) -> None:
    """Print a model's validation metrics as JSON."""
    print(json.dumps(raymill.evaluate(run, overrides or (), data=data), indent=2))


@app.command()
def generate(
    run: Run,
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="[INPUT | key=value]...", help="Prompts or files, and keys such as generate.seed=1."),
    ] = None,
    output: Annotated[str | None, typer.Option(help="Where a recipe that makes files writes them.")] = None,
) -> None:
    """Run a model on prompts or files."""
    overrides = [argument for argument in arguments or () if _OVERRIDE.match(argument)]
    inputs = [argument for argument in arguments or () if not _OVERRIDE.match(argument)]
    for result in raymill.generate(run, inputs, overrides, output=output):
        print(result)


@app.command()
def export(
    run: Run,
    overrides: Overrides = None,
    output: Annotated[str | None, typer.Option(help="A new folder; by default export/ in the run.")] = None,
) -> None:
    """Write a model in the form in which it is deployed. An adapter is merged into its base."""
    print(raymill.export(run, output, overrides or ()))


@app.command()
def report(run: Annotated[str, typer.Argument(metavar="RUN", help="A run's or a sweep's folder.")]) -> None:
    """Write report.html, also for a run that has not finished."""
    from raymill import storage
    from raymill.api.loading import open_run
    from raymill.reporting.page import write_report

    print(write_report(open_run(storage.resolve(run))))


def main(arguments: list[str] | None = None) -> None:
    process.claim()
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "" if sys.stderr.isatty() else "1")
    try:
        app(arguments, prog_name="raymill")
    except RaymillError as error:
        print(f"raymill: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
    except OSError as error:  # a full disk or a lost connection is no bug to show a traceback for
        print(f"raymill: {error}", file=sys.stderr)
        sys.exit(1)
