"""The manual's tables say what the code does."""

import re
from dataclasses import fields

from sba_core.cli import train
from sba_core.training.settings import Settings
from scripts.environment import ROOT

MANUAL = (ROOT / "docs" / "training.md").read_text("utf-8")


def section(title):
    return MANUAL.partition(f"\n## {title}\n")[2].partition("\n## ")[0]


def as_written(value):
    if isinstance(value, bool):
        return "on" if value else "off"
    return value if isinstance(value, str) else f"{value:g}"


def test_the_table_has_every_setting_with_its_default():
    rows = re.findall(r"^\| `(\w+)` \|(.*?)\|(.*?)\|", section("Settings"), re.MULTILINE)
    listed = [(name, default.strip(), "yes" in changes) for name, default, changes in rows]
    expected = [(s.name, as_written(s.default), s.metadata["changeable"]) for s in fields(Settings)]
    assert listed == expected


def test_the_help_page_lists_the_settings_that_can_change():
    page = (ROOT / "web" / "docs" / "SBATrainingSettings.md").read_text("utf-8")
    sentence = page.partition("these can change:")[2].partition(".")[0]
    changeable = {spec.name for spec in fields(Settings) if spec.metadata["changeable"]}
    assert set(re.findall(r"`(\w+)`", sentence)) == changeable - {"steps"}


def test_each_flag_given_for_kohyas_options_exists():
    flags = set()
    train.add_flags(lambda flag, **_: flags.add(flag))
    named = set(re.findall(r"`(--[a-z-]+)`", section("Coming from kohya's scripts")))
    assert len(named) > 20 and named <= flags
