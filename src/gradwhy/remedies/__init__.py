"""The fixes that findings recommend. They run in the user's training code, and need no observer.

A framework is imported only once one of its objects has been passed in.
"""

from gradwhy.remedies.snapshots import Snapshot, snapshot
from gradwhy.remedies.straight_through import ste

__all__ = ["Snapshot", "snapshot", "ste"]
