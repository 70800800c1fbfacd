"""Whether the deployments behind the tokenizer can serve, read from what Serve's controller says of them."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

UNPLACED_SECONDS = 30.0
UNPLACED_SECONDS_WHILE_SCALING_UP = 300.0
"""Time for a cluster that was scaled to zero to get a new node."""

_OWN_ERROR = re.compile(r"(?:ModelError|BlocklistError): (.+)")
_ANY_ERROR = re.compile(r"^[\w.]*?(\w+(?:Error|Exception))\b", re.MULTILINE)


class Condition(NamedTuple):
    outage: str | None = None  # why no request can be answered
    running_models: int | None = None  # None until the controller has answered
    starting_models: int = 0


def condition_of(deployments: Mapping[str, Mapping[str, Any]], now: float) -> Condition:
    """`deployments` has Serve's details of each. Being busy, starting or scaled to zero is no outage."""
    if "model" not in deployments:  # Serve lists none while it builds a new config.
        return Condition()
    outages = (_outage(name, deployments[name], now) for name in ("model", "sampler") if name in deployments)
    states = Counter(replica["state"] for replica in deployments["model"]["replicas"])
    return Condition(next(filter(None, outages), None), states["RUNNING"] + states["UPDATING"], states["STARTING"])


def own_error_in(message: str) -> str | None:
    """Finds Bridle's own one-line error in a traceback of Ray's."""
    return next(reversed(_OWN_ERROR.findall(message)), None)


def _outage(name: str, details: Mapping[str, Any], now: float) -> str | None:
    replicas = [replica for replica in details["replicas"] if replica["state"] != "STOPPING"]
    if any(replica["state"] != "STARTING" for replica in replicas):
        return None
    if "failed to start" in (message := details.get("message", "")):
        return f"no {name} replica can start: {_cause(message)}"
    patience = UNPLACED_SECONDS_WHILE_SCALING_UP if details["status"] == "UPSCALING" else UNPLACED_SECONDS
    if replicas and all(not each.get("node_id") and now - each["start_time_s"] > patience for each in replicas):
        return f"no {name} replica can start: no node has the resources that it asks for; see `ray status`"
    return None


def _cause(message: str) -> str:
    """Of any other error it gives only the type, since /health needs no key."""
    kind = next(reversed(_ANY_ERROR.findall(message)), None)
    ending = f"it raised {kind}" if kind else "its process ended"
    return own_error_in(message) or f"{ending}; `serve status` has the details"
