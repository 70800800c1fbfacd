import pytest

from deployments.cluster.condition import condition_of

FAILED = "A replica failed to start with exception. Retrying. Error:\nTraceback (most recent call last):\n"


def model(*replicas, status="UNHEALTHY", message=""):
    listed = [{"state": state, "node_id": node, "start_time_s": 1000 - age} for state, node, age in replicas]
    return {"model": {"status": status, "message": message, "replicas": listed}}


@pytest.mark.parametrize(
    ("deployments", "cause"),
    [
        (model(message=FAILED + "model.errors.ModelError: m has no config.json\n"), "m has no config.json"),
        (model(("STARTING", "node", 1), ("STOPPING", "node", 9), message=FAILED + "KeyError: 'secret'"), "KeyError;"),
        (model(message=FAILED), "its process ended"),
        (model(("STARTING", None, 31)), "no node has the resources"),
        (model(("STARTING", None, 301), status="UPSCALING"), "no node has the resources"),
    ],
)
def test_an_outage_names_its_cause(deployments, cause):
    outage = condition_of(deployments, 1000).outage
    assert outage.startswith("no model replica can start: ")
    assert cause in outage
    assert "secret" not in outage


@pytest.mark.parametrize(
    "deployments",
    [
        model(status="HEALTHY"),
        model(("STARTING", "node", 900)),
        model(("STARTING", None, 100), status="UPSCALING"),
        model(("RUNNING", "node", 900), ("STARTING", None, 900), message=FAILED),
    ],
    ids=["scaled to zero", "loading", "waiting for a node", "one replica still runs"],
)
def test_these_are_no_outage(deployments):
    assert condition_of(deployments, 1000).outage is None
