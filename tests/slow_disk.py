"""`mtrobust ARGUMENTS...`, where the last rank takes $SLOW_SECONDS to write a checkpoint, but not in a requeued job."""

import os
import time

from mtrobust import storage
from mtrobust.cli import main


def slow_sync(path, sync=storage.sync):
    is_last = path.name.startswith(f".rank-{int(os.environ['WORLD_SIZE']) - 1:05d}")
    time.sleep(float(os.environ["SLOW_SECONDS"]) if is_last and "SLURM_RESTART_COUNT" not in os.environ else 0)
    sync(path)


if __name__ == "__main__":
    storage.sync = slow_sync
    main()
