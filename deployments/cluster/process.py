"""What every replica's process needs: its interpreter settings, and two of Ray's calls made safe."""

import gc
import sys
from contextlib import suppress
from typing import Any

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle, DeploymentResponse, DeploymentResponseGenerator
from ray.serve.metrics import Counter

Handle = DeploymentHandle[Any]

PLAIN_PICKLE: dict[str, Any] = {"request_serialization": "pickle", "response_serialization": "pickle"}


def prepare_replica() -> None:
    """Call it once the replica has loaded."""
    # numpy releases the GIL in every operation, and would wait 5 ms to get it back from a thread that compiles a list.
    sys.setswitchinterval(0.0002)
    # The loaded objects live for ever, and a garbage collection that walked them would stall every stream.
    gc.freeze()


def cancel(response: DeploymentResponse[Any] | DeploymentResponseGenerator[Any]) -> None:
    with suppress(RayError, RayServeException):  # Cancelling a call that has failed raises its error again.
        response.cancel()  # type: ignore[no-untyped-call]


def count(counter: Counter, amount: float, **tags: str) -> None:
    if amount > 0:  # Ray refuses zero.
        counter.inc(amount, tags)
