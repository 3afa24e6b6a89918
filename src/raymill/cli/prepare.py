"""`raymill prepare`: a subcommand for each recipe that has raw material."""

from typing import Annotated, Literal

from typer import Option

_TEXT, _SCALE = "Normalisation (by default the teacher's own, or Vosk's if it has only a vocab.txt)", "Scale"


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
    max_vocab: Annotated[int, Option(help="The student's tokens, most frequent first; 0 for every token seen.")] = 0,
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
    workers: Annotated[int, Option(help="Actors, each with a GPU or a share of the CPUs.", rich_help_panel=_SCALE)] = 1,
    engine: Annotated[
        Literal["auto", "local", "ray"],
        Option(help="auto is ray on a cluster or with several workers.", rich_help_panel=_SCALE),
    ] = "auto",
    device: Annotated[Literal["auto", "cpu", "cuda"], Option(rich_help_panel=_SCALE)] = "auto",
) -> None:
    """Run a BERT teacher over a corpus, and store its vectors."""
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
    from raymill.prepare.seq2seq import prepare_seq2seq

    counts = prepare_seq2seq(**options)
    reused = f"; {counts['reused']:,} were done before" * bool(counts["reused"])
    drums = f"; {counts['drum_notes']:,} drum notes have no label" * bool(counts["drum_notes"])
    drums += f"; {counts['left_out']:,} bad files are left out" if "left_out" in counts else ""
    print(f"{output}: {counts['segments']:,} segments of {counts['recordings']:,} recordings{reused}{drums}")
