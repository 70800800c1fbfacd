"""The time limit on an operator's pattern counts only that search's own work."""

import pytest

from decoding.matching import patterns
from decoding.matching.patterns import Pattern, SlowPatternError


class Crowded:
    """A compiled pattern in a process whose other threads use a tenth of a second during each search."""

    def __init__(self, pattern):
        self._pattern = pattern

    def search(self, *arguments, timeout, **options):
        if timeout <= 0.1:
            raise TimeoutError
        return self._pattern.search(*arguments, timeout=timeout - 0.1, **options)


@pytest.fixture(autouse=True)
def crowded(monkeypatch):
    search = patterns._search
    monkeypatch.setattr(patterns, "_search", lambda pattern, *more, **named: search(Crowded(pattern), *more, **named))


def test_other_threads_work_fails_no_search():
    assert [span[:2] for span in Pattern(r"ORD-\d{6}").find("See ORD-123456.", 0)] == [(4, 14)]


def test_a_catastrophic_search_is_still_stopped():
    with pytest.raises(SlowPatternError):
        Pattern("(?:a|aa)+b").find("a" * 200 + "!", 0)
