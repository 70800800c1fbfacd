"""How many real schemas the server takes, whether its replies validate, and what a schema costs.

    python -m benchmarks.schemas FILE

Each line of FILE is a JSON object with a `name` and a `schema`. Exits 1 if a finished reply does not validate.
"""

import argparse
import json
import secrets
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import httpx
from jsonschema import Draft202012Validator, ValidationError  # type: ignore[import-untyped]
from jsonschema.validators import validator_for  # type: ignore[import-untyped]
from referencing import Registry

from benchmarks.workload import one_round, show, show_ratio
from tests.servers import bridle

ROUNDS = 5
NEW_SCHEMAS = 5
PERSON = {"name": {"type": "string", "maxLength": 30}, "age": {"type": "integer"}, "bio": {"type": "string"}}
# Long enough that no reply ends before its limit.
PEOPLE = {
    "type": "array",
    "minItems": 50,
    "items": {"type": "object", "properties": PERSON, "required": list(PERSON), "additionalProperties": False},
}

Schema = dict[str, Any]


def format_of(schema: Schema) -> dict[str, object]:
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}}


def try_each(client: httpx.Client, schemas: dict[str, Schema]) -> dict[str, str]:
    """Each schema's outcome."""
    # A small model seldom closes a string or an object by itself, and only a finished reply can be validated.
    closers = [
        client.post("/tokenize", json={"prompt": mark}).json()["tokens"][0] for mark in ('"', '",', "}", "]", ",")
    ]
    fields = {"messages": [{"role": "user", "content": "Give a short example in JSON."}], "max_tokens": 160, "seed": 0}
    fields |= {"temperature": 0.7, "top_k": 40, "logit_bias": dict.fromkeys(map(str, closers), 6)}

    def outcome(name: str) -> str:
        response = client.post("/v1/chat/completions", json=fields | format_of(schemas[name]))
        if response.status_code == 400:
            print(f"{name}: {response.json()['error']['message']:.120}")
            return "refused"
        (choice,) = response.raise_for_status().json()["choices"]
        if choice["finish_reason"] != "stop":
            return str(choice["finish_reason"])
        validator = validator_for(schemas[name], Draft202012Validator)(schemas[name], registry=Registry())
        try:
            validator.validate(json.loads(choice["message"]["content"]))
        except (ValueError, ValidationError) as error:
            print(f"{name}: INVALID: {error!s:.300}")
            return "invalid"
        return "valid"

    with ThreadPoolExecutor(16) as pool:
        return dict(zip(schemas, pool.map(outcome, schemas), strict=True))


def compare_speeds(url: str) -> None:
    speeds: dict[bool, list[float]] = {False: [], True: []}
    for number in range(ROUNDS):
        for is_json in sorted(speeds, reverse=bool(number % 2)):
            fields: dict[str, Any] = format_of(PEOPLE) if is_json else {}
            speeds[is_json].append(one_round(url, 16, prompt_tokens=16, max_tokens=96, **fields).tokens_per_second)
    show("16 clients, free text", speeds[False], " tokens/s")
    show("16 clients, under a schema", speeds[True], " tokens/s")
    show_ratio("under a schema against free text", speeds[True], speeds[False])


def longest_pause(client: httpx.Client, schema: Schema | None) -> float:
    """Of four streams, in milliseconds, while another request comes with a schema that is new, or with none."""
    new = format_of(schema | {"$comment": secrets.token_hex()}) if schema else {}
    with ThreadPoolExecutor() as pool:
        streams = pool.submit(one_round, str(client.base_url).rstrip("/"), 4, prompt_tokens=4, max_tokens=100)
        time.sleep(0.4)
        client.post("/generate", json={"prompt": "Hi", "max_tokens": 4} | new).raise_for_status()
        if streams.done():
            raise RuntimeError("the streams ended before the request did; make them longer")
        return 1000 * max(pause for timing in streams.result().timings for pause, _ in timing.arrivals)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--url", help="of a running server; by default the benchmark starts one at int8")
    parser.add_argument("--untimed", action="store_true", help="leaves out the speed and the pauses")
    arguments = parser.parse_args()
    schemas = {row["name"]: row["schema"] for row in map(json.loads, arguments.file.read_text().splitlines())}
    with ExitStack() as stack:
        url = arguments.url or stack.enter_context(bridle("--precision=int8")).url
        client = stack.enter_context(httpx.Client(base_url=url, timeout=600))
        outcomes = try_each(client, schemas)
        counts, taken = Counter(outcomes.values()), [schemas[name] for name in schemas if outcomes[name] != "refused"]
        print(f"{len(taken)} of {len(schemas)} schemas taken")
        print(f"{counts['valid']} of {counts['valid'] + counts['invalid']} finished replies validate")
        print(f"{counts['length']} met the token limit, and {counts['content_filter']} had no way on", flush=True)
        if not arguments.untimed:
            compare_speeds(url)
            largest = sorted(taken, key=lambda schema: len(json.dumps(schema)))[-NEW_SCHEMAS:]
            show("longest pause beside no schema", [longest_pause(client, None) for _ in largest], " ms")
            show("longest pause beside a large new schema", [longest_pause(client, each) for each in largest], " ms")
    return int(counts["invalid"] > 0)


if __name__ == "__main__":
    sys.exit(main())
