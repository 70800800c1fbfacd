"""Interpreter settings for a replica's process."""

import gc
import sys


def prepare_replica() -> None:
    """Call it once the replica has loaded."""
    # numpy gives the lock up in every operation, and would wait 5 ms each time for a thread that compiles a list.
    sys.setswitchinterval(0.0002)
    # What was loaded stays, and a collection that walked it would stall every stream.
    gc.freeze()
