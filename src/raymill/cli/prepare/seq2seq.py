"""`raymill prepare seq2seq`."""

from typing import Annotated

from typer import Option


def seq2seq(
    audio: Annotated[str, Option(help="A folder, glob or URI of recordings.")],
    output: Annotated[str, Option(help="The folder for the shards. The same command resumes it.")],
    midi: Annotated[
        str | None, Option(help="Where the MIDI files of the same names are, if not beside the recordings.")
    ] = None,
    features: Annotated[str, Option(help="log_mel or log_cqt.")] = "log_mel",
    frames: Annotated[int, Option(help="Frames of 10 ms in a segment.")] = 127,
    bins: Annotated[int | None, Option(help="By default 512 for log_mel and 264 for log_cqt.")] = None,
    skip_bad: Annotated[bool, Option("--skip-bad", help="Leave out bad files, and list them.")] = False,
) -> None:
    """Turn piano recordings and their MIDI files into TFRecord shards."""
    options = dict(locals())
    from raymill.api.prepare_seq2seq import prepare_seq2seq

    counts = prepare_seq2seq(**options)
    reused = f"; {counts['reused']:,} were done before" * bool(counts["reused"])
    drums = f"; {counts['drum_notes']:,} drum notes have no label" * bool(counts["drum_notes"])
    drums += f"; {counts['left_out']:,} bad files are left out" if "left_out" in counts else ""
    print(f"{output}: {counts['segments']:,} segments of {counts['recordings']:,} recordings{reused}{drums}")
