"""Adding a trigger to a caption, and varying its tags."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sba_core.data.dataset import read_dataset
from sba_core.data.tags import Variety, tags_of, with_words
from tests.folders import put

TAGS = ["first", "a zorb", *(f"tag {number}" for number in range(20)), "marked"]


@pytest.mark.parametrize(
    ("caption", "trigger"),
    [
        (r"1girl, miku \(series\)", "miku (series)"),
        ("1girl, Miku (series)", r"miku \(series\)"),
        ("一只小猫在雪地里", "小猫"),
        ("1girl, smile, zorb", "zorb, 1girl"),
    ],
)
def test_a_trigger_that_the_caption_has_is_not_doubled(tmp_path, caption, trigger):
    put(tmp_path, "a.png", caption)
    assert read_dataset(tmp_path, trigger).pictures[0].caption == caption


def test_a_trigger_is_whole_words_and_all_of_them():
    assert with_words("a pink cat", "ink") == "ink, a pink cat"
    assert with_words("1girl", "zorb, 1girl") == "zorb, 1girl, 1girl"


@given(st.permutations(TAGS[1:]), st.booleans(), st.sampled_from([0.01, 0.5, 1]))
def test_variants_spare_the_kept_tags_and_invent_none(order, shuffle, dropout):
    tags = [TAGS[0], *order]
    variety = Variety(tag_shuffle=shuffle, tag_dropout=dropout, keep_tags=1)
    for variant in map(tags_of, variety.variants(", ".join(tags), {"marked"}, "zorb")):
        assert variant[0] == "first" and {"a zorb", "marked"} <= set(variant)
        assert Counter(variant) <= Counter(tags)
        assert shuffle or variant == [tag for tag in tags if tag in variant]
        assert dropout < 1 or len(variant) == 3


def test_shuffling_moves_only_loose_tags_and_is_the_same_every_time():
    variety, caption = Variety(tag_shuffle=True, keep_tags=1), ", ".join(TAGS)
    variants = variety.variants(caption, {"marked"}, "zorb")
    assert len(set(variants)) == 4 and variants == variety.variants(caption, {"marked"}, "zorb")
    for tags in map(tags_of, variants):
        assert sorted(tags) == sorted(TAGS)
        assert tags[:2] + tags[-1:] == ["first", "a zorb", "marked"]


def test_dropout_leaves_out_its_share_but_never_the_whole_caption():
    caption = ", ".join(map(str, range(500)))
    for variant in Variety(tag_dropout=0.2).variants(caption, (), ""):
        assert 370 < len(tags_of(variant)) < 430
    assert set(Variety(tag_dropout=1).variants("a, b", (), "")) == {"a, b"}
