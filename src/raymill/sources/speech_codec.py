"""Which codec made a speech corpus. `prepare` writes that in a column, so that it stays with a filtered table."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field

from raymill import storage
from raymill.data.files import DataFile, with_suffix
from raymill.errors import InputError, blame
from raymill.formats import tables
from raymill.sources.shapes import first_record

COLUMN = "raymill_codec"


@dataclass(frozen=True)
class CodecRecord:
    name: str = field(compare=False)  # a hub name or a folder
    pin: str  # the hub's commit, or the folder's fingerprint
    codebook_size: int
    codebooks: int = field(compare=False)

    def as_json(self) -> str:
        return json.dumps(asdict(self))


def _recorded(table: DataFile) -> CodecRecord | None:
    text = first_record([table], [COLUMN]).get(COLUMN)
    with blame(f"{table.location}: `{COLUMN}` is damaged", ValueError, TypeError):
        return CodecRecord(**json.loads(text)) if text else None


def recorded(files: Sequence[DataFile]) -> CodecRecord | None:
    """The corpus's codec, if it names one, with as many codebooks as all of its tables have."""
    chosen = with_suffix(files, tables.SUFFIXES)
    found = {table: own for table, own in zip(chosen, storage.in_threads(_recorded, chosen), strict=True) if own}
    if len(owners := {record: table for table, record in found.items()}) > 1:
        first, second, *_ = (f"{table.location} ({record.name})" for record, table in owners.items())
        raise InputError(f"{first} and {second} hold the codes of different codecs")
    return min(found.values(), key=lambda record: record.codebooks, default=None)
