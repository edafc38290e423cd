"""`isoshard run --snapshots`: checkpoints that lie in the hosts' own folders. docs/snapshots.md describes them."""

from .job import Job, begin, connect, current_job, current_keeper, keeping, refuse_in_this_process
from .keeper import Keeper

__all__ = ["Job", "Keeper", "begin", "connect", "current_job", "current_keeper", "keeping", "refuse_in_this_process"]
