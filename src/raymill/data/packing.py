"""Best-fit decreasing, placing all examples of one length together, which is much quicker than one at a time."""

from bisect import bisect_left, insort

import numpy as np


def pack(lengths: np.ndarray, capacity: int) -> np.ndarray:
    """The pack of each example, numbered from 0. An example longer than `capacity` gets a pack to itself."""
    order = np.argsort(-lengths.astype(np.int64), kind="stable")
    sizes, counts = np.unique(lengths, return_counts=True)
    packs_by_room: dict[int, list[int]] = {}
    rooms: list[int] = []
    placed: list[int] = []  # packs, in the order in which they took examples
    taken: list[int] = []  # how many each took
    opened = 0

    def place(packs: list[int], each: int, room: int) -> None:
        placed.extend(packs)
        taken.extend([each] * len(packs))
        if room > 0 and packs:
            if room not in packs_by_room:
                packs_by_room[room] = []
                insort(rooms, room)
            packs_by_room[room] += packs

    for size, count in zip(sizes[::-1].tolist(), counts[::-1].tolist(), strict=True):
        size = max(size, 1)
        while count:
            tightest = bisect_left(rooms, size)
            room = rooms[tightest] if tightest < len(rooms) else max(capacity, size)
            each = min(room // size, count)
            wanted = count // each
            if tightest < len(rooms):
                waiting = packs_by_room[room]
                packs = waiting[-wanted:]
                del waiting[-wanted:]
                if not waiting:
                    del packs_by_room[room], rooms[tightest]
            else:
                packs = list(range(opened, opened + wanted))
                opened += wanted
            place(packs, each, room - each * size)
            count -= each * len(packs)

    pack_of = np.empty(len(lengths), np.int64)
    pack_of[order] = np.repeat(placed, taken)
    return pack_of
