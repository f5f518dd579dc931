from hypothesis import given
from hypothesis import strategies as st

from sba_core import phrasebook
from sba_core.phrasebook import Phrasebook, read

# The second begins as the first does, like a prompt that has grown by a chunk.
KNOWN = {(1, 2): "short", (1, 2, 3, 4): "long", (5, 6): "other"}


@given(st.lists(st.sampled_from(list(KNOWN)), min_size=1, max_size=5))
def test_joined_texts_are_read_back_from_several_books(parts):
    books = [Phrasebook(), Phrasebook()]
    for i, (signs, text) in enumerate(KNOWN.items()):
        books[i % 2].add(signs, text)
    joined = sum(parts, ())
    assert read(joined, books) == ", ".join(KNOWN[part] for part in parts)
    assert read((*joined, 7, 8), books) is None


def test_the_least_recently_used_is_forgotten(monkeypatch):
    monkeypatch.setattr(phrasebook, "MAX_ENTRIES", 2)
    book = Phrasebook()
    for number in range(5):
        book.add((number,), str(number))
        assert read((0,), [book]) == "0"
    assert [read((number,), [book]) for number in (3, 4)] == [None, "4"]
