"""Files of records as the tasks of a scan."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from raymill import storage
from raymill.data.files import DataFile
from raymill.data.index import Indexer
from raymill.data.parts import Part, Piece
from raymill.formats import tables


def _cuts(file: DataFile, columns: Sequence[str], _: str) -> Part:
    return Part({}, notes=list(tables.cuts(file.location, file.size, columns)))


def slices(indexer: Indexer, files: Sequence[DataFile], columns: Sequence[str] = ()) -> list[list[tables.Slice]]:
    """The slices of each file. Cutting a large one may mean reading all of it, so that is a cached task."""
    large = [file for file in files if file.size > tables.SLICE_BYTES]
    tasks = [Piece(partial(_cuts, file, columns), [file.location]) for file in large]
    notes = indexer.look_at(large, ("slices", columns, tables.SLICE_BYTES), lambda: tasks).notes if large else []
    known = dict(zip(large, notes, strict=True))

    def of(file: DataFile) -> list[tables.Slice]:
        cuts = known[file] if file in known else tables.cuts(file.location, file.size, columns)
        return [tables.slice_at(file.location, cut, columns) for cut in cuts]

    return list(storage.in_threads(of, files))


def for_slices(
    indexer: Indexer, files: Sequence[DataFile], columns: Sequence[str], task: Callable[[tables.Slice, str], Part]
) -> Iterator[Piece]:
    return (
        Piece(partial(task, piece), [piece.location], piece)
        for each in slices(indexer, files, columns)
        for piece in each
    )
