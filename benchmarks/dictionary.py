"""How many of a dictionary's words a list takes under `forms`, besides its entries, plurals and possessives."""

import argparse
from pathlib import Path

from decoding.matching.search import ListSearch
from decoding.rules.blocklist import Blocklist
from decoding.rules.files.options import ReadOptions
from decoding.rules.files.reader import read_blocklist


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("list", type=Path)
    parser.add_argument("dictionary", type=Path, help="a word on each line")
    arguments = parser.parse_args()
    entries = read_blocklist(arguments.list, ReadOptions()).blocklist.phrases
    meant = {entry.lower() + ending for entry in entries for ending in ("", "s", "es", "'s", "s's")}
    search = ListSearch(Blocklist.of(entries, match="forms"), match_accents=False)
    words = arguments.dictionary.read_text("utf-8").split()
    taken = [word for word in words if word.lower() not in meant and search.matches(word)]
    print(f"{len(taken)} of {len(words):,} words ({len(taken) / len(words):.4%}): {' '.join(taken)}")


if __name__ == "__main__":
    main()
