"""A caption as tags, the parts between its commas."""

KEEP_MARK = "|||"  # kohya's: tags before the first mark and after the second stay as they are


def tags_of(caption: str) -> list[str]:
    return [tag.strip() for tag in caption.split(",") if tag.strip()]


def without_marks(written: str) -> tuple[str, frozenset[str]]:
    """The caption on one line and without keep marks, and the tags that its marks keep."""
    parts = " ".join(written.split()).split(KEEP_MARK)
    if len(parts) == 1:
        return parts[0], frozenset()
    kept = tags_of(",".join([parts[0], *parts[2:]]))
    return ", ".join(tags_of(",".join(parts))), frozenset(kept)
