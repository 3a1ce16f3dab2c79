"""A lock for any shared file system. Its holder renews it, so that of a dead job runs out by itself.

`flock` will not do: some Lustre mounts lack it or keep it to one node, and NFS can hold a dead node's for ever.
"""

from contextlib import suppress
from pathlib import Path

from filelock import SoftFileLease, Timeout

from mtrobust.console import say

__all__ = ["acquire_unless_held", "lease_on"]

LEASE_SECONDS = 30.0
_RENEWALS = 15  # in one lease


def lease_on(path: Path) -> SoftFileLease:
    return SoftFileLease(
        path, lease_duration=LEASE_SECONDS, heartbeat_interval=LEASE_SECONDS / _RENEWALS, thread_local=False
    )


def acquire_unless_held(lease: SoftFileLease) -> bool:
    """False as soon as another holder shows that it is alive. A dead one on another host takes a lease to tell."""
    path, renewals = Path(lease.lock_file), set()

    def is_renewed() -> bool:
        with suppress(FileNotFoundError), path.open("rb"):  # opening it makes NFS ask its server
            renewals.add(path.stat().st_mtime_ns)
        return len(renewals) > 1

    with suppress(Timeout):
        lease.acquire(timeout=2 * LEASE_SECONDS / _RENEWALS, poll_interval=0.1, cancel_check=is_renewed)
        return True
    if not is_renewed():
        say(f"waiting up to {LEASE_SECONDS:.0f} s for the lock of a dead job, {path}, to run out")
        with suppress(Timeout):
            lease.acquire(timeout=2 * LEASE_SECONDS, poll_interval=0.1, cancel_check=is_renewed)
            return True
    return False
