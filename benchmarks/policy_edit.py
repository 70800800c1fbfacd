"""What an edit of the policy costs beside an unchanged file of 200,000 phrases."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from benchmarks.workload import list_file, one_round, show, touch_the_cache
from tests.servers import bridle, wait_for

POLICY = """format: 1
rules:
  - {{name: names, files: [list.txt], phrases: [{phrases}], allow: [{allowed}], action: redact, replacement: someone}}
{rules}"""
TRIES = 3


def edit(url: str, path: Path, text: str) -> tuple[float, float]:
    """Returns the seconds until `/info` has a new version, and the longest pause of four streams in milliseconds."""
    with ThreadPoolExecutor() as pool, httpx.Client() as client:

        def version() -> str:
            return str(client.get(f"{url}/info").json()["blocklist"]["version"])

        def change() -> float:
            time.sleep(0.5)
            before, began, is_new = version(), time.perf_counter(), text != path.read_text()
            if is_new:
                path.write_text(text)
                wait_for(lambda: version() != before, pause=0.1)
            taken = time.perf_counter() - began
            time.sleep(1 if is_new else 2)  # The replica goes on to save the policy for others.
            return taken

        changing, pauses = pool.submit(change), list[float]()
        while not changing.done():
            timings = one_round(url, 4, prompt_tokens=4, max_tokens=100).timings
            pauses += [pause for timing in timings for pause, _ in timing.arrivals]
        return changing.result(), 1000 * max(pauses)


def main(path: Path) -> None:
    parts = {"phrases": "zqa", "allowed": "zqb", "rules": ""}
    edits = {
        "no edit": ("rules", ""),
        "a new rule": ("rules", "  - {name: rule N, phrases: [zqcN]}\n"),
        "a new phrase in the file's rule": ("phrases", ", zqdN"),
        "a new allowed phrase in the file's rule": ("allowed", ", zqeN"),
    }
    path.write_text(POLICY.format(**parts))
    with bridle("--precision=int8", "--kv-cache-memory=180MiB", "--policy", path) as running:
        touch_the_cache(running.url)
        for name, (part, added) in edits.items():
            results = []
            for number in range(TRIES):
                parts[part] += added.replace("N", str(number))
                results.append(edit(running.url, path, POLICY.format(**parts)))
            if added:
                show(f"{name}, until it is in force", [seconds for seconds, _ in results], " s")
            show(f"{name}, the longest pause", [pause for _, pause in results], " ms")


if __name__ == "__main__":
    with list_file(200_000) as listed:
        main(listed.with_name("policy.yaml"))
