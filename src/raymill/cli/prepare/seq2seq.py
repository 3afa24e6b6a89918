"""`raymill prepare seq2seq`."""

from typing import Annotated

import typer


def command(
    audio: Annotated[str, typer.Option(help="A folder, glob or URI of recordings.")],
    output: Annotated[str, typer.Option(help="The folder for the shards. The same command resumes it.")],
    midi: Annotated[
        str | None, typer.Option(help="Where the MIDI files of the same names are, if not beside the recordings.")
    ] = None,
    features: Annotated[str, typer.Option(help="log_mel or log_cqt.")] = "log_mel",
    frames: Annotated[int, typer.Option(help="Frames of 10 ms in a segment.")] = 127,
    bins: Annotated[int | None, typer.Option(help="By default 512 for log_mel and 264 for log_cqt.")] = None,
    skip_bad: Annotated[bool, typer.Option("--skip-bad", help="Leave out bad files, and list them.")] = False,
) -> None:
    """Turn piano recordings and their MIDI files into TFRecord shards."""
    from rich.console import Console
    from rich.progress import Progress

    from raymill.api.prepare_seq2seq import prepare_seq2seq

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("recordings", total=None)
        counts = prepare_seq2seq(
            audio,
            output,
            midi,
            features=features,
            frames=frames,
            bins=bins,
            skip_bad=skip_bad,
            on_progress=lambda done, total: bar.update(task, completed=done, total=total),
        )
    reused = f"; {counts['reused']:,} were done before" * bool(counts["reused"])
    drums = f"; {counts['drum_notes']:,} drum notes have no label" * bool(counts["drum_notes"])
    drums += f"; {counts['left_out']:,} bad files are left out" if "left_out" in counts else ""
    print(f"{output}: {counts['segments']:,} segments of {counts['recordings']:,} recordings{reused}{drums}")
