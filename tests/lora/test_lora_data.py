import codecs
import json

import numpy as np
import pyarrow as pa
import pytest
import tiny
import transformers
from hypothesis import given
from hypothesis import strategies as st

import raymill
from raymill.api.indexing import index
from raymill.api.loading import load_recipe
from raymill.demos import lora as demo
from raymill.models.causal.spec import END_OF_TEXT as END
from raymill.sources import songs
from raymill.sources.song_blocks import cuts
from raymill.sources.tokens import token_ids

# Events that are prefixes and suffixes of others, and a measure that is longer than a block.
SONG = [
    *("artist:motörhead", "start", "new_measure", "wait:24", "wait:240", "wait:2400", "nfx:bend", "new_measure"),
    *(f"bass:note:s4:f{fret}" for fret in range(70)),
    *("new_measure", "wait:240", "end"),
]
METADATA = "_DadaGP_all_metadata.json"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.pretrained(tmp_path_factory.mktemp("base"))


def read(path, base, *overrides):
    """The tokenizer, and the training and validation blocks."""
    data = {"path": str(path), "max_length": 64, "val_fraction": 0}
    values = {"recipe": "lora", "output": str(path.parent / "run"), "data": data, "model": {"name": str(base)}}
    corpus = index(load_recipe(values, overrides), str(path.parent / "cache"))[0].corpus
    blocks = [part.read(np.arange(len(part)), 0) if part else [] for part in (corpus.train, corpus.val)]
    return transformers.AutoTokenizer.from_pretrained(corpus.assets), *blocks


def songs_of(tokenizer, blocks):
    text = tokenizer.decode([token for block in blocks for token in block[1:]])
    return [song.split(" ") for song in text.split(END)[:-1]]


def corpus(folder, content=None):
    folder.mkdir()
    (folder / "a.tokens.txt").write_bytes("\n".join(SONG).encode() if content is None else content)
    (folder / "_DadaGP_all_tokens.json").write_text('["wait:240", "bass:note:s4:f1", "never:played", "end"]')
    (folder / METADATA).write_text('{"a.tokens.txt": {"genre_tokens": ["genre:rock"], "validation_set": false}}')
    return folder


@given(st.lists(st.tuples(st.integers(1, 6), st.booleans()), min_size=2), st.integers(6, 20))
def test_blocks_are_as_long_as_whole_measures_or_else_whole_events_allow(events, room):
    ends = np.cumsum([size for size, _ in events])
    starts, total = ends[:-1], int(ends[-1])
    measures = starts[[opens for _, opens in events[1:]]]
    bounds = [0, *cuts(starts, measures, total, room)]
    assert 0 <= total - 1 - bounds[-1] <= room
    for at, cut in zip(bounds, bounds[1:], strict=False):  # noqa: RUF007
        fitting = [[start for start in kind if at < start <= at + room] for kind in (measures, starts)]
        assert cut == max(fitting[0] or fitting[1])


@pytest.mark.parametrize("extended", [False, True])
def test_the_blocks_give_back_every_event_in_order(extended, base, tmp_path):
    tokenizer, blocks, _ = read(corpus(tmp_path / "songs"), base, f"data.extend_tokenizer={extended}")
    assert songs_of(tokenizer, blocks) == [SONG]
    assert [token for block in blocks for token in block[1:]] == tokenizer(" ".join(SONG) + END).input_ids
    assert len(blocks) > 1
    assert max(map(len, blocks)) <= 64
    for block in blocks:
        assert set(tokenizer.decode(block[:-1]).removeprefix(END).split()) <= set(SONG)


def test_each_event_is_one_token_in_plain_transformers(base, tmp_path):
    tokenizer, _, _ = read(corpus(tmp_path / "songs"), base, "data.extend_tokenizer=true")
    spelled = [f" {event}" for event in [*SONG[1:], "never:played"]]
    assert [tokenizer.decode(token) for token in tokenizer("".join(spelled)).input_ids] == spelled
    assert tokenizer.decode(tokenizer(" wait:24000 unheard end").input_ids) == " wait:24000 unheard end"
    tokenizer, blocks, _ = read(demo.write_songs(tmp_path / "more", 1), base, "data.extend_tokenizer=true")
    assert sum(len(block) - 1 for block in blocks) == len(songs_of(tokenizer, blocks)[0]) + 1


def test_genres_and_the_corpus_own_split(base, tmp_path):
    folder = demo.write_songs(tmp_path / "songs", 10, measures=1)
    tokenizer, train, val = read(folder, base, "data.genres=Blues")
    wanted = [(folder / f"blues/{number}.gp5.tokens.txt").read_text().split() for number in (1, 3, 5, 7, 9)]
    assert (songs_of(tokenizer, train), songs_of(tokenizer, val)) == (wanted[:4], wanted[4:])
    assert len(songs_of(tokenizer, read(folder / METADATA, base, "data.genres=genre:metal,blues")[1])) == 8


def test_without_a_split_songs_are_held_out_whole(base, tmp_path):
    folder = demo.write_songs(tmp_path / "songs", 10, measures=1) / "metal"
    tokenizer, train, val = read(folder, base, "data.val_fraction=0.2")
    assert len(songs_of(tokenizer, val)) == 1
    assert sorted(songs_of(tokenizer, train + val)) == sorted(file.read_text().split() for file in folder.iterdir())


def test_files_as_windows_saves_them(base, tmp_path):
    folder = corpus(tmp_path / "songs", codecs.BOM_UTF8 + " \r\n\r\n".join([*SONG, ""]).encode())
    (folder / METADATA).write_bytes(codecs.BOM_UTF8 + b'{".\\\\a.tokens.txt": {}}')
    tokenizer, blocks, _ = read(folder, base)
    assert songs_of(tokenizer, blocks) == [SONG]


def test_a_song_whose_name_begins_with_a_dot(base, tmp_path):
    folder = corpus(tmp_path / "songs")
    (folder / "a.tokens.txt").rename(folder / ".38.tokens.txt")
    (folder / METADATA).write_text('{".38.tokens.txt": {}}')
    tokenizer, blocks, _ = read(folder, base)
    assert songs_of(tokenizer, blocks) == [SONG]


def test_lists_of_records(base, tmp_path):
    (folder := tmp_path / "lists").mkdir()
    halves = [{"text": " ".join(SONG[:7])}, {"text": " ".join(SONG[7:])}]
    (folder / "train_data.json").write_text(json.dumps(halves))
    (folder / "val_data.json").write_text(json.dumps([{"text": "start new_measure end", "other": 1.5}]))
    tokenizer, train, val = read(folder, base)
    assert songs_of(tokenizer, val) == [["start", "new_measure", "end"]]
    labels = tokenizer.decode([token for block in train for token in block[1:]])
    assert labels == halves[0]["text"] + halves[1]["text"] + END  # no end in the middle of a song


def save_to_disk(folder, **columns):
    folder.mkdir(parents=True)
    (folder / "state.json").write_text('{"_data_files": [{"filename": "data-00000-of-00001.arrow"}]}')
    for name in ("data-00000-of-00001.arrow", "cache-1234.arrow"):
        with pa.ipc.new_stream(folder / name, pa.table(columns).schema) as writer:
            writer.write_table(pa.table(columns))
    return folder


def test_folders_that_datasets_saved(base, tmp_path):
    save_to_disk(tmp_path / "ids/train", input_ids=[list(range(100))])
    padded = {"input_ids": [[5, 6, 7, 0]], "attention_mask": [[1, 1, 1, 0]], "labels": [[-100, -100, 7, 0]]}
    save_to_disk(tmp_path / "ids/validation", **padded)
    _, train, (val,) = read(tmp_path / "ids", base)
    assert [block.tolist() for block in train] == [list(range(64)), list(range(63, 100))]
    assert (token_ids(val).tolist(), val[val >= 0].tolist()) == ([5, 6, 7], [7])
    with pytest.raises(raymill.InputError, match=r"\.arrow: row 2: has the id 50000, and the model's tokenizer has"):
        read(save_to_disk(tmp_path / "other", input_ids=[[1, 2], [1, 50_000]]), base)
    with pytest.raises(raymill.InputError, match=r"data\.extend_tokenizer: needs songs"):
        read(tmp_path / "ids", base, "data.extend_tokenizer=true")


def test_a_folder_without_a_state_is_read_beside_one_that_has_it(base, tmp_path):
    save_to_disk(tmp_path / "ids/first", input_ids=[[1, 2]])
    bare = save_to_disk(tmp_path / "ids/second", input_ids=[[3, 4]])
    for name in ("state.json", "cache-1234.arrow"):
        (bare / name).unlink()
    assert [block.tolist() for block in read(tmp_path / "ids", base)[1]] == [[1, 2], [3, 4]]


def test_the_limit_on_distinct_events_holds_for_the_whole_corpus(base, tmp_path, monkeypatch):
    monkeypatch.setattr("raymill.sources.song_blocks.MAX_EVENTS", 5)
    monkeypatch.setattr(songs, "_GROUP_BYTES", 1)
    (folder := tmp_path / "songs").mkdir()
    for number in range(4):
        (folder / f"{number}.txt").write_text(f"start\nwait:{number}\nend")
    with pytest.raises(raymill.InputError, match="there are over 5 distinct events"):
        read(folder, base, "data.extend_tokenizer=true")


def test_val_path_is_not_trained_on_and_listed_songs_are_not_split_by_name(base, tmp_path):
    (folder := tmp_path / "songs").mkdir()
    names = ["other", "test", "train"]
    for name in names:
        (folder / f"{name}.tokens.txt").write_text(f"{name}\nend")
    (folder / METADATA).write_text(json.dumps({f"{name}.tokens.txt": {} for name in names}))
    tokenizer, train, val = read(folder, base, f"data.val_path={folder}/other.tokens.txt")
    assert songs_of(tokenizer, train) == [["test", "end"], ["train", "end"]]
    assert songs_of(tokenizer, val) == [["other", "end"]]


def test_a_chat_labels_the_assistants_turns_and_their_end_marks(base, tmp_path):
    turns = [("user", "Hi"), ("assistant", "Hello"), ("user", "Bye"), ("assistant", "Bye")]
    file = tiny.write_lines(tmp_path / "chat.jsonl", [{"messages": [{"role": a, "content": b} for a, b in turns]}])
    tokenizer, (chat,), _ = read(file, base)
    assert tokenizer.decode(chat[chat >= 0]) == "Hello<|im_end|>Bye<|im_end|>"


@pytest.mark.parametrize(
    ("file", "content", "override", "message"),
    [
        ("a.tokens.txt", b"caf\xe9\nend", "seed=0", "a.tokens.txt: not UTF-8"),
        ("a.tokens.txt", "end".encode("utf-16-le"), "seed=0", "a.tokens.txt: not UTF-8"),
        ("a.tokens.txt", b"start\nnew_mea", "seed=0", "a.tokens.txt: .* ends with `end`"),
        ("a.tokens.txt", b"", "data.extend_tokenizer=true", "a.tokens.txt: .* ends with `end`"),
        ("a.tokens.txt", b"start\n" + b"x" * 99 + b"\nend", "seed=0", "a.tokens.txt: has an event that does not fit"),
        ("a.tokens.txt", b"end", "data.genres=[rock, rocky]", "data.genres: no song has the genre 'rocky'.* rock"),
        (METADATA, b'{"../b.txt": {}}', "seed=0", "lists ../b.txt, and there is no such song"),
        (METADATA, b'{"a.tokens.txt": {', "seed=0", "metadata.json: not valid JSON"),
        (METADATA, b'{"a\xff": {}}', "seed=0", "metadata.json: not valid JSON"),
        (METADATA, b"[]", "seed=0", "metadata.json: should be UTF-8, and hold one JSON object"),
        (METADATA, b'{"a.tokens.txt": {"validation_set": "no"}}', "seed=0", "`validation_set` should be true or"),
        (METADATA, b'{"a.tokens.txt": {"validation_set": true}}', "seed=0", "holds no training data"),
    ],
    ids=range(12),
)
def test_bad_input_is_named(file, content, override, message, base, tmp_path):
    (corpus(tmp_path / "songs") / file).write_bytes(content)
    with pytest.raises(raymill.InputError, match=message):
        read(tmp_path / "songs", base, override)
