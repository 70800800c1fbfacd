"""What rules on input cost a long chat: on its first turn, and on each later one."""

import argparse
import time
from pathlib import Path
from typing import get_args

from benchmarks.workload import rare_phrases, show
from decoding.guard.inputs import InputCheck
from decoding.guard.texts import Searches
from decoding.rules.blocklist import Blocklist, Kind
from decoding.rules.policy import Policy
from decoding.rules.rule import Rule

MESSAGES, CHARACTERS, ROUNDS = 200, 500, 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prose", type=Path, help="a text of at least 102,500 characters")
    text = parser.parse_args().prose.read_text()
    messages = [text[at * CHARACTERS : (at + 1) * CHARACTERS] for at in range(MESSAGES + ROUNDS)]
    lists = Blocklist.of(rare_phrases(20_000), match="forms"), Blocklist.of(kinds=get_args(Kind))
    policy = Policy(tuple(Rule(str(at), each, "redact", parts=("input",)) for at, each in enumerate(lists)))
    searches = Searches()

    def milliseconds(check: InputCheck, count: int) -> float:
        began = time.process_time()
        for message in messages[:count]:
            check(policy, None, message)
        return 1000 * (time.process_time() - began)

    milliseconds(check := InputCheck(searches), MESSAGES)
    first = [milliseconds(InputCheck(searches), MESSAGES) for _ in range(ROUNDS)]
    show(f"a new chat of {MESSAGES * CHARACTERS:,} characters", first, " ms")
    show("each later turn", [milliseconds(check, MESSAGES + 1 + turn) for turn in range(ROUNDS)], " ms")


if __name__ == "__main__":
    main()
