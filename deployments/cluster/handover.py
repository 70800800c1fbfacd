"""In an update that changes the model, keeps the old tokenizers and the old model replicas in service together.

Ray stops a deployment's old replicas as soon as its new ones have started. An old tokenizer can use only an old model
replica, so the new replicas of each deployment wait here until the other deployment's have loaded too.
"""

import asyncio
from typing import Literal

from deployments.cluster.controller import Controller
from deployments.cluster.rollout import RolloutStore
from deployments.cluster.status_board import StatusBoard

POLL_SECONDS = 0.25
SWITCH_SECONDS = 5.0
"""Time for the proxies to turn to the new tokenizers, and for the old ones to pass on their last requests."""


async def hand_over(deployment: Literal["tokenizer", "model"], fingerprint: str, store: RolloutStore) -> None:
    """Call it once the replica has loaded. It returns at once unless model replicas of another kind are serving."""
    board, controller = StatusBoard(), Controller()
    other = "model" if deployment == "tokenizer" else "tokenizer"

    async def old_models_serve() -> bool:
        others = {report.fingerprint for report in await asyncio.to_thread(board.live)} - {fingerprint}
        return bool(others) and (await controller.condition()).running_models != 0

    await asyncio.to_thread(store.save, f"loaded {deployment}", True)
    while await old_models_serve():
        if await asyncio.to_thread(store.recall, f"loaded {other}"):
            await asyncio.sleep(SWITCH_SECONDS if deployment == "model" else 0)
            return
        await asyncio.sleep(POLL_SECONDS)
