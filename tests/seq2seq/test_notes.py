"""Tokens and the F1 score, against mir_eval."""

import mir_eval
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raymill.sources.frames import notes

crowded = st.lists(st.tuples(st.integers(0, 40), st.integers(60, 62)), max_size=25)


def rows(pairs):
    return np.array(pairs, np.int64).reshape(-1, 2)


@pytest.mark.filterwarnings("ignore:.*notes are empty")
@settings(max_examples=400)
@given(crowded.map(rows), crowded.map(rows))
def test_the_scores_are_mir_evals(played, heard):
    sides = [(side[:, :1] / 100 + [0, 1], mir_eval.util.midi_to_hz(side[:, 1])) for side in (played, heard)]
    precision, recall, f1, _ = mir_eval.transcription.precision_recall_f1_overlap(
        *sides[0], *sides[1], offset_ratio=None
    )
    ours = notes.scores(notes.count_matches(played, heard), len(played), len(heard))
    assert ours == pytest.approx({"note_f1": f1, "precision": precision, "recall": recall})


def test_matching_is_not_greedy():
    assert notes.count_matches(rows([(10, 60), (15, 60)]), rows([(11, 60), (5, 60)])) == 2


@pytest.mark.parametrize(("shift", "matches"), [(-6, 0), (-5, 1), (5, 1), (6, 0)])
def test_the_window_is_even(shift, matches):
    assert notes.count_matches(rows([(20, 60)]), rows([(20 + shift, 60)])) == matches


def test_padding_and_the_end_are_no_notes():
    tokens = notes.to_tokens(rows([(126, 108), (0, 21), (3, 60)]))
    assert tokens.tolist() == [1, 3 * 88 + 40, 127 * 88, 0]
    assert notes.from_tokens([*tokens, 127 * 88 + 1, 127 * 88 + 1], 127).tolist() == [[0, 21], [3, 60], [126, 108]]
