"""`match_case`: a phrase matches only in the letter case of its entry, as `Chase` does and `chase` does not."""

from collections.abc import Iterator
from itertools import islice
from unicodedata import normalize

from decoding.matching.readings import Finder, Reading
from decoding.matching.spans import Span


def in_given_case(finder: Finder, letters: int | None = None) -> Finder:
    """Compares only the first `letters`, if given. A plural's ending may be in either case."""

    def find(reading: Reading) -> Iterator[Span]:
        for span in finder.find(reading):
            pairs = zip(_capitals(reading.text[span.start : span.end]), _capitals(span.entry or ""), strict=False)
            if all(own == given for own, given in islice(pairs, letters)):
                yield span

    return finder._replace(find=find)


def _capitals(text: str) -> list[bool]:
    letters = normalize("NFKD", text).replace("ß", "ss")
    return [each.isupper() for each in letters if each.isupper() or each.islower()]
