"""Labels are readable in many scripts, stay in their room, and can be told apart."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageOps

from sba_core.report.lettering import fit, fit_all, write

TAGS = ", ".join(f"tag number {number}" for number in range(40))


def drawn(lines):
    page = Image.new("RGB", (400, 100), "white")
    write(ImageDraw.Draw(page), (0, 0), lines, 16, "l")
    return page


@pytest.mark.parametrize("word", ["café", "ネオン", "закат", "水墨画", "네온", "ηώς"])
def test_each_letter_has_a_shape_of_its_own(word):
    missing = "\U0010ffff"
    assert len({drawn([letter]).tobytes() for letter in word + missing}) == len(set(word)) + 1


@given(st.text("aW ,éネ\n", max_size=700), st.integers(40, 300), st.integers(1, 4))
def test_a_label_stays_in_its_room(text, width, most_lines):
    lines = fit(text, 16, width, most_lines)
    assert len(lines) <= most_lines
    ink = ImageOps.invert(drawn(lines)).getbbox()
    assert ink is None or ink[2] <= width + 2


def test_a_label_wraps_at_spaces_and_loses_only_its_middle():
    assert fit("a red heart in the meadow", 16, 110, 3) == ["a red heart in", "the meadow"]
    shortened = " ".join(fit(f"first, {TAGS}, last", 16, 200, 2))
    assert shortened.startswith("first,") and shortened.endswith(", last") and "…" in shortened


@pytest.mark.parametrize("form", ["{word}, {tags}", "{tags}, {word}, {tags}", "{tags}, {word}"])
def test_long_labels_show_the_word_in_which_they_differ(form):
    words = ["ink", "neon", "oil"]
    fitted = fit_all([form.format(word=word, tags=TAGS) for word in words], 16, 200, 2)
    assert all(word in " ".join(lines) for word, lines in zip(words, fitted, strict=True))
