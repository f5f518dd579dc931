"""The pack's log. Its lines quote strangers' files, so each is made safe for a terminal."""

import logging

from .errors import printable


def _made_printable(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(record.getMessage()), ()
    return True


log = logging.getLogger("sba")
log.addFilter(_made_printable)

news = log.getChild("run")  # of a training run, which front ends show as it is worded
news.setLevel(logging.INFO)
news.addFilter(_made_printable)
