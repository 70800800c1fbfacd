"""Runs first in each process of a private Ray. It imports nothing of Bridle's, since the start waits for it."""

import gc
import logging
import os
from pathlib import Path


def prepare_process() -> None:
    import ray

    gc.set_threshold(20_000)  # At the usual 700, collections take a sixth of the time of importing Serve and torch.
    # Filters by module, since raising the level would also hide Bridle's own lines in Serve's logger.
    rays_folder = f"{Path(ray.__file__).parent}{os.sep}"
    logging.getLogger("ray.serve").addFilter(
        lambda record: record.levelno > logging.INFO or not record.pathname.startswith(rays_folder)
    )
