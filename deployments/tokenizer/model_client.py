"""Sends a job to a model replica, and turns Ray's errors into Bridle's own messages."""

from collections.abc import AsyncGenerator
from typing import cast

from ray.exceptions import RayError
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError, RayServeException
from ray.serve.handle import DeploymentResponseGenerator

from deployments.cluster.fingerprint import seal
from deployments.cluster.process import PLAIN_PICKLE, Handle, cancel
from deployments.messages import Declined, Failed, Item, Job
from deployments.tokenizer.relay import QUEUE_FULL

MISMATCH = Declined("an update is under way, and no model replica has the model and the settings of this request")


class ModelClient:
    def __init__(self, handle: Handle, fingerprint: str) -> None:
        self._fingerprint = fingerprint
        self._generate = handle.options(method_name="generate", stream=True, **PLAIN_PICKLE)

    async def __call__(self, job: Job) -> AsyncGenerator[Item]:
        items = cast(DeploymentResponseGenerator[Item | None], self._generate.remote(seal(job, self._fingerprint)))
        has_ended = False
        try:
            async for item in items:
                yield MISMATCH if item is None else item
            has_ended = True
        except BackPressureError:
            yield QUEUE_FULL
        except DeploymentUnavailableError:
            yield Declined("no model replica can start; `serve status` has the cause")
        except (RayError, RayServeException):
            yield Failed("the model replica was lost", may_resume=True)
        finally:
            if not has_ended:  # Leaving the loop does not stop the work.
                cancel(items)
