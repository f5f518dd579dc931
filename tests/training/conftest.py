import pytest

from sba_core.demo import styles
from tests.runs import pictures


@pytest.fixture
def data(tmp_path):
    """A folder with two pictures in each of `ink/` and `neon/`."""
    for style in (styles.ink, styles.neon):
        pictures(tmp_path / "data" / style.__name__, style, 2)
    return tmp_path / "data"


@pytest.fixture
def output(tmp_path):
    return tmp_path / "my.safetensors"
