"""Times a small request's first token while a client with 256 rows comes and goes."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median, quantiles

import httpx

HOG = {"prompt": [f"Story {n}:" for n in range(8)], "n": 16, "max_tokens": 32, "ignore_eos": True, "stream": True}
HOG_REQUESTS = 2  # One for each model replica.
SMALL = {"prompt": "The capital of France is", "max_tokens": 4, "temperature": 0, "stream": True}
PHASE_SECONDS = 20
MOST_SLOWDOWN = 3


class HogTrial:
    def __init__(self, client: httpx.Client, faults: list[str], is_over: threading.Event) -> None:
        self.is_disturbed = True  # Times are not counted while replicas are being killed or replaced.
        self.requests = 0
        self._client, self._faults, self._is_over = client, faults, is_over
        self._has_hog = False
        self._seconds: dict[bool, list[float]] = {False: [], True: []}

    def hog(self) -> None:
        with ThreadPoolExecutor(HOG_REQUESTS) as pool:
            while not self._is_over.wait(PHASE_SECONDS):
                self._has_hog = True
                list(pool.map(self._hog_until, [time.monotonic() + PHASE_SECONDS] * HOG_REQUESTS))
                self._has_hog = False

    def probe(self) -> None:
        while not self._is_over.wait(0.5):
            state, began = (self.is_disturbed, self._has_hog), time.monotonic()
            times = self._send("/generate", SMALL, until=float("inf"))
            if times and state == (False, self._has_hog) and not self.is_disturbed:
                self._seconds[self._has_hog].append(times[0] - began)

    def judge(self) -> None:
        if min(map(len, self._seconds.values())) < 2:
            self._faults.append("the run was too short to time requests both with and without the hog")
            return
        for name, figure in (("median", median), ("90th percentile", lambda times: quantiles(times, n=10)[-1])):
            calm, hogged = (figure(self._seconds[has_hog]) for has_hog in (False, True))
            print(f"time to first token, {name}: {1000 * calm:.0f} ms without the hog, {1000 * hogged:.0f} ms with it")
            if hogged > MOST_SLOWDOWN * calm:
                self._faults.append(f"the hog made the {name} more than {MOST_SLOWDOWN} times as long")
        print(
            f"timed {len(self._seconds[False])} small requests without the hog and {len(self._seconds[True])} with it"
        )

    def _hog_until(self, end: float) -> None:
        while time.monotonic() < end and self._send("/v1/completions", HOG, end):
            pass

    def _send(self, route: str, fields: object, until: float) -> list[float]:
        """Returns when each event came, or nothing if the request was lost."""
        self.requests += 1
        times = []
        try:
            with self._client.stream("POST", route, json=fields) as response:
                for line in response.raise_for_status().iter_lines():
                    if line.startswith('data: {"error"'):
                        raise ValueError(line)
                    if line.startswith("data: "):
                        times.append(time.monotonic())
                    if line == "data: [DONE]" or time.monotonic() > until:
                        return times
            raise ValueError("a stream ended without [DONE]")
        except (httpx.HTTPError, ValueError) as error:
            self._faults.append(f"lost: {type(error).__name__}: {error}")
            return []
