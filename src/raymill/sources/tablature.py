"""DadaGP's events, and the order in which they make a song."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from raymill.errors import InputError, blame
from raymill.sources.songs import END, MEASURE

DRUMS = "drums"
# The MIDI pitch of each open string, from the first. Frets -1 and -2 stand for a dropped tuning.
STRINGS = dict.fromkeys(
    ("distorted0", "distorted1", "distorted2", "clean0", "clean1", "leads", "pads"), (64, 59, 55, 50, 45, 40, 35)
) | {"bass": (48, 43, 38, 33, 28, 23)}
_HEADER = ("artist", "genre", "downtune", "tempo", "start")
_DEFAULT_HEADER = ("artist:unknown", "downtune:0", "tempo:120", "start")
_INSTRUMENT = "|".join(STRINGS)
_PATTERNS = [
    ("artist", r"artist:.*"),
    ("genre", r"genre:.*"),
    ("downtune", r"downtune:(?P<value>-?\d\d?)"),
    ("tempo", r"tempo:(?P<value>\d{1,4})"),
    *((word, word) for word in ("start", MEASURE, END)),
    ("note", rf"(?P<name>{_INSTRUMENT}):note:s(?P<place>[1-7]):f(?P<value>-?\d{{1,3}})"),
    ("note", rf"(?P<name>{DRUMS}):note:(?P<place>\d\d?|1[01]\d|12[0-7])"),
    ("rest", rf"(?P<name>{_INSTRUMENT}|{DRUMS}):rest"),
    ("wait", r"wait:(?P<value>\d{1,7})"),
    *((kind, rf"{kind}:(?P<name>\w+)(:(?P<value>\d{{1,4}})|:\S+)?") for kind in ("measure", "nfx", "bfx")),
    ("point", r"param:val-?\d+:vib[01]"),
    ("step", r"param:dur\d+"),
    ("grace", r"param:duration\d+:dead[01]:beat[01]:transition\d"),
    ("trill", r"param:duration\d+"),
]
_PLAYED = ("note", "rest", "wait")
# What may follow each kind of event. Parameters stand between an effect and what follows it.
_FOLLOWS = {
    "": ("artist",),
    **dict.fromkeys(("artist", "genre"), ("genre", "downtune")),
    "downtune": ("tempo",),
    "tempo": ("start",),
    "start": (MEASURE,),
    **dict.fromkeys((MEASURE, "measure"), ("measure", "bfx", *_PLAYED)),
    **dict.fromkeys(("note", "nfx"), ("nfx", "bfx", *_PLAYED)),
    **dict.fromkeys(("rest", "bfx"), ("bfx", *_PLAYED)),
    "wait": (MEASURE, END, "bfx", *_PLAYED),
    END: (),
}
PARAMETERS = ("point", "step", "grace", "trill")
_TAKES = dict.fromkeys(("bend", "tremolo_bar"), ("point", "step")) | {"grace": ("grace",), "trill": ("trill",)}
_TAKES_NEXT = {"point": ("point", "step"), "step": ("point",)}

_FLAGS = {
    "measure": "repeat_open",
    "nfx": "tie dead let_ring palm_mute hammer ghost_note vibrato staccato accentuated_note heavy_accentuated_note",
    "bfx": "vibrato fade_in has_rasgueado tempo_interpolation",
}
_DURATIONS = (4, 8, 16, 32, 64, 128)
_NUMBERED: dict[str, Sequence[Sequence[int]]] = {
    "downtune:{}": [range(-12, 1)],
    "tempo:{}": [range(10, 501)],
    "wait:{}": [[*range(1, 3840), *range(3840, 15361, 120), 4096, 8192, 16384]],
    "drums:note:{}": [range(128)],
    "measure:triplet_feel:{}": [(1, 2)],
    "measure:repeat_close:{}": [range(1, 100)],
    "measure:repeat_alternative:{}": [range(1, 256)],
    "nfx:slide:{}": [(-2, -1, 1, 2, 3, 4)],
    "nfx:bend:type{}": [range(1, 6)],
    "nfx:harmonic:{}": [(1, 4, 5)],
    "nfx:harmonic:2:pitch{}:octave{}": [range(12), range(5)],
    "nfx:harmonic:3:fret{}": [range(40)],
    "nfx:tremoloPicking:duration{}": [(120, 240, 480)],
    "nfx:grace:fret{}": [range(-1, 100)],
    "nfx:trill:fret{}": [range(100)],
    "bfx:stroke:{}:{}": [(1, 2), _DURATIONS],
    "bfx:pick_stroke:{}": [(1, 2)],
    "bfx:slap_effect:{}": [(1, 2, 3)],
    "bfx:tremolo_bar:type{}": [range(6, 12)],
    "bfx:tempo_change:{}": [range(10, 1001)],
    "param:val{}:vib{}": [range(-24, 25), (0, 1)],
    "param:dur{}": [range(1, 13)],
    "param:duration{}:dead{}:beat{}:transition{}": [_DURATIONS, (0, 1), (0, 1), range(4)],
    "param:duration{}": [(60, 120, 240)],
}


class Role(NamedTuple):
    """All that the order of events depends on."""

    kind: str
    name: str = ""  # of the instrument or the effect
    place: int = 0  # the string, or the drum


class Event(NamedTuple):
    role: Role
    value: int = 0  # a fret, a wait's ticks, a tempo


@lru_cache(1 << 15)
def _parse(text: str) -> Event | None:
    for kind, pattern in _PATTERNS:
        if match := re.fullmatch(pattern, text, re.ASCII):
            parts = match.groupdict()
            role = Role(kind, parts.get("name", ""), int(parts.get("place", 0)))
            is_on_the_neck = kind != "note" or role.name == DRUMS or role.place <= len(STRINGS[role.name])
            return Event(role, int(parts.get("value") or 0)) if is_on_the_neck else None
    return None


def parse(events: Sequence[str]) -> Iterator[Event]:
    """DadaGP's encoder writes whatever it is given as the artist, so any word before `downtune` is one."""
    for number, text in enumerate(events):
        if event := _parse(text):
            yield event
        elif number == 0 and len(events) > 1 and events[1].startswith("downtune:"):
            yield Event(Role("artist"))
        else:
            raise InputError(f"event {number + 1}, {text!r:.60}, is not one of DadaGP's")


def is_tablature(events: Sequence[str]) -> bool:
    try:
        return bool(list(parse(events)))
    except InputError:
        return False


def with_whole_artist(words: list[str]) -> list[str]:
    """A song's events from its words. The artist's name may have several."""
    size = next((at for at, word in enumerate(words) if at and (":" in word or word == MEASURE)), len(words))
    first, following = "".join(words[:1]), "".join(words[size : size + 1])
    is_name = first.startswith("artist:") or (following.startswith("downtune:") and not _parse(first))
    size -= size > 1 and words[size - 1] == "start" and not following.startswith("downtune:")
    return [" ".join(words[:size]), *words[size:]] if is_name else words


def playable() -> Iterator[str]:
    """The events that a model may add to a song: those whose numbers Guitar Pro and MIDI can hold."""
    yield from ("start", MEASURE, END, *(f"{name}:rest" for name in (*STRINGS, DRUMS)))
    yield from (f"{kind}:{name}" for kind, names in _FLAGS.items() for name in names.split())
    yield from (form.format(*numbers) for form, ranges in _NUMBERED.items() for numbers in product(*ranges))
    for name, pitches in STRINGS.items():
        for string, pitch in enumerate(pitches, 1):
            lowest = -2 if string >= len(pitches) - 1 else 0
            yield from (f"{name}:note:s{string}:f{fret}" for fret in range(lowest, 128 - pitch))


@dataclass(frozen=True)
class Song:
    """Where a song stands after some events."""

    last: str = ""  # the kind of the last event that was no parameter
    parameters: tuple[str, ...] = ()  # the kinds that may come next
    needs_parameter: bool = False
    beat: frozenset[Role] = frozenset()  # the notes and rests since the last wait
    effects: frozenset[Role] = frozenset()  # those of the last note, rest or measure
    has_notes: bool = False

    def accepts(self, role: Role) -> bool:
        """Whether a real song could go on so."""
        return role.kind in self.parameters or role.kind in _FOLLOWS[self.last]

    def invites(self, role: Role) -> bool:
        """Whether it `accepts` the event, and the result needs no mending, as two notes on one string would."""
        if self.needs_parameter or not self.accepts(role):
            return role.kind in self.parameters
        if role.kind == "note":
            return role not in self.beat and Role("rest", role.name) not in self.beat
        if role.kind == "rest":
            return all(other.name != role.name for other in self.beat)
        return role not in self.effects and (role.kind != "bfx" or bool(self.beat))

    def after(self, role: Role) -> "Song":
        if role.kind in PARAMETERS:
            return replace(self, parameters=_TAKES_NEXT.get(role.kind, ()), needs_parameter=role.kind == "step")
        if role.kind in _FLAGS:
            takes = _TAKES.get(role.name, ())
            return Song(role.kind, takes, bool(takes), self.beat, self.effects | {role}, self.has_notes)
        beat = self.beat | {role} if role.kind in ("note", "rest") else frozenset()
        return Song(role.kind, beat=beat, has_notes=self.has_notes or role.kind == "note")


def follow(events: Sequence[str], added: int = 0) -> Song:
    """Refuses events that are out of order. They are numbered without those that were `added` before them."""
    song = Song()
    for number, (text, event) in enumerate(zip(events, parse(events), strict=True)):
        with blame(f"event {max(1, number + 1 - added)}, {text!r:.60}"):
            if not song.accepts(event.role) or event.role.kind == END:
                raise InputError(f"cannot follow {events[number - 1]!r:.60}" + " and be continued" * (text == END))
        song = song.after(event.role)
    return song


def _kinds(events: Sequence[str]) -> list[str]:
    return [event.role.kind for event in parse(events)]


def beginning(events: list[str], usual: Sequence[str]) -> list[str]:
    """The first events of a song, with what they leave out of its header taken from the `usual` one."""
    kinds = _kinds(events)
    size = next((at for at, kind in enumerate(kinds) if kind not in _HEADER), len(kinds))
    header, body = list(zip(kinds[:size], events, strict=False)), events[size:]
    defaults = {kind: text for own in (_DEFAULT_HEADER, usual) for kind, text in zip(_kinds(own), own, strict=True)}
    # What comes after the last given event is the model's to choose.
    reached = len(_HEADER) if body else max(map(_HEADER.index, kinds), default=1)
    header += [(kind, defaults[kind]) for kind in _HEADER[:reached] if kind not in (*kinds[:size], "genre")]
    whole = [text for _, text in sorted(header, key=lambda each: _HEADER.index(each[0]))]
    whole += body if body[:1] in ([], [MEASURE]) else [MEASURE, *body]
    follow(whole, len(whole) - len(events))
    return whole
