import pytest
from hypothesis import given
from hypothesis import strategies as st

from sba_core.words import phrases, says


@pytest.mark.parametrize(
    ("prompt", "words"),
    [
        ("a cat, ink", "ink"),
        ("INK.", "Ink"),
        ("(ink:1.3), a cat", "ink"),
        ("((ink:0.5)) [style]", "ink style"),
        ("ink\n  style", "ink style"),
        ("ink_style", "ink-style"),
        (r"name_\(series\)", "name (series)"),
        ("name (series)", r"name_\(series\)"),
        ("a pencil sketch", "ink, pencil"),
        ("STRASSE", "straße"),
        ("cafe\u0301", "café"),
        ("ｉｎｋ", "ink"),
        ("яркий Закат", "закат"),
        ("夜のネオンの街", "ネオン"),
        ("一只猫，水墨画风格", "油画，水墨"),
        ("एक किताब", "किताब"),
        ("a <sks> cat", "<sks>"),
        ("1girl, @_@", "@_@"),
    ],
)
def test_words_that_are_there(prompt, words):
    assert says(prompt, words)


@pytest.mark.parametrize(
    ("prompt", "words"),
    [
        ("pink", "ink"),
        ("inks", "ink"),
        ("a woman", "man"),
        ("1girl", "girl"),
        ("anime style", "ink style"),
        ("ink, style", "ink style"),
        ("(cat:1.3)", "1"),
        ("embedding:bad-ink", "ink"),
        ("café", "cafe"),
        ("ドリンク", "リンク"),
        ("किताब", "कित"),
        ("закатный", "закат"),
        ("a c program", "c++"),
        ("anything, ()", " , ()"),
    ],
)
def test_words_that_are_not(prompt, words):
    assert not says(prompt, words)


@given(st.text(), st.text(), st.text(st.characters(categories=["L"]), min_size=1))
def test_a_tag_is_found_among_any_others(before, after, word):
    assert says(f"{before}, {word}, {after}", word)


def test_phrases_are_the_parts_between_commas():
    assert phrases(" ink style,, oil 、水墨\n") == ["ink style", "oil", "水墨"]
