"""Which tokens keep a song well formed. Events are spelled only as they were in training."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from raymill.sources import tablature
from raymill.sources.encoding import Encoder
from raymill.sources.songs import END, MEASURE
from raymill.sources.tablature import Role, Song
from raymill.sources.words import Words

# The shortest way to a song's end is always by the first of these kinds that may come.
_CLOSING = (END, "note", "wait", "point", "grace", "trill", "downtune", "tempo", "start", MEASURE)


@dataclass(slots=True)
class _Node:
    children: dict[int, "_Node"] = field(default_factory=dict)
    roles: int = 0  # a bit for the role of each event that is spelled through this node
    event: tuple[str, Role] | None = None  # the one that ends here

    def tokens(self, roles: int) -> list[int]:
        return [token for token, child in self.children.items() if child.roles & roles]


def _vocabulary(words: Words, banned: tuple[str, ...]) -> dict[str, Role]:
    """Of a tokenizer that has a token for each event, only its own, unless a song could not be ended with them."""
    texts = [text for text in tablature.playable() if not text.startswith(banned)]
    events = {text: event.role for text, event in zip(texts, tablature.parse(texts), strict=True)}
    added = {token.content for token in words.backend.get_added_tokens_decoder().values()}
    if not any(token.startswith(" ") and tablature.is_tablature([token[1:]]) for token in added):
        return events
    missing = set(_CLOSING) - {"note"} - {role.kind for text, role in events.items() if f" {text}" in added}
    return {text: role for text, role in events.items() if f" {text}" in added or role.kind in missing}


class EventTrie:
    """The tokens of every event that may be written."""

    def __init__(self, encoder: Encoder, banned: tuple[str, ...]) -> None:
        words, self.eos = Words(encoder.backend.to_str()), encoder.eos
        events, self.root, longest = _vocabulary(words, banned), _Node(), dict[str, int]()
        self.bits = {role: 1 << at for at, role in enumerate(dict.fromkeys(events.values()))}
        for (text, role), ids in zip(events.items(), words.following([f" {text}" for text in events]), strict=True):
            node = self.root
            for token in ids:
                node = node.children.get(token) or node.children.setdefault(token, _Node())
                node.roles |= self.bits[role]
            node.event, longest[role.kind] = (text, role), max(len(ids), longest.get(role.kind, 0))
        self._has_notes = "note" in longest
        # The rest of one event, the way to the end, and the EOS.
        self.closing_tokens = max(longest.values()) + sum(longest.get(kind, 0) for kind in _CLOSING) + 1

    def roles(self, song: Song, closing: bool) -> int:
        """The bits of those that may come next. A song ends only once it has a note, unless all are banned."""
        silent = self._has_notes and not song.has_notes
        roles = [role for role in self.bits if song.invites(role) and not (silent and role.kind == END)]
        if closing:
            kinds = {role.kind for role in roles if silent or role.kind != "note"}
            kind = next(kind for kind in _CLOSING if kind in kinds)
            roles = [role for role in roles if role.kind == kind]
        return sum(map(self.bits.__getitem__, roles))


event_trie = lru_cache(1)(EventTrie)


class SongWriter:
    """Follows one song as its tokens are drawn. After `length` tokens, it allows only the way to the end."""

    def __init__(self, trie: EventTrie, events: Sequence[str], length: int) -> None:
        self.events, self._song, self._trie, self._length = list(events), tablature.follow(events), trie, length
        self._node, self._roles, self._read = trie.root, trie.roles(self._song, closing=False), 0
        self._next: tuple[Song, int] | None = None  # the song and its roles, should the event end here

    def _advance(self, token: int) -> None:
        # `wait:240` may be whole or the beginning of `wait:2400`, and only the next token tells.
        if token not in self._node.children:
            self._finish_event()
        self._node, self._next, self._read = self._node.children[token], None, self._read + 1
        # `drums:note:3` may be taken in this beat, and still lead to `drums:note:36`.
        if self._node.event and self._trie.bits[self._node.event[1]] & self._roles:
            song = self._song.after(self._node.event[1])
            self._next = song, 0 if song.last == END else self._trie.roles(song, self._read >= self._length)
            if not self._node.children:
                self._finish_event()

    def _finish_event(self) -> None:
        assert self._node.event and self._next
        self.events.append(self._node.event[0])
        (self._song, self._roles), self._node, self._next = self._next, self._trie.root, None

    def allowed(self, answer: Sequence[int]) -> list[int]:
        for token in answer[self._read :]:
            self._advance(token)
        if self._song.last == END:
            return [self._trie.eos]
        return self._node.tokens(self._roles) + (self._trie.root.tokens(self._next[1]) if self._next else [])
