"""The progress bar appears on a terminal only, and only for work that lasts."""

import io
import sys

import pytest

from embtool.cli.output import progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


def drawn(monkeypatch, quiet_seconds):
    monkeypatch.setattr(sys, "stderr", Terminal())
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "_QUIET_SECONDS", quiet_seconds)
    with pytest.raises(KeyboardInterrupt), progress.progress_bar() as report:  # noqa: PT012
        report("reading", 5, 10)
        report("writing", 0, 0)
        report("writing", 3, 20)
        raise KeyboardInterrupt
    return sys.stderr.getvalue()


def test_the_bar_follows_the_work_and_gives_the_cursor_back(monkeypatch):
    text = drawn(monkeypatch, 0)
    assert "writing" in text
    assert "3/20 bytes" in text
    assert text.rindex("\x1b[?25h") > text.rindex("\x1b[?25l")


def test_quick_work_draws_nothing(monkeypatch):
    assert drawn(monkeypatch, 3600) == ""


def test_a_pipe_gets_no_bar(monkeypatch):
    monkeypatch.setattr(sys, "stderr", io.StringIO())
    with progress.progress_bar() as report:
        assert report is None
