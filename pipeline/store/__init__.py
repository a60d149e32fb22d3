"""The on-disk cache: folders that are built once, under a lock, and appear all at once."""

from pipeline.store.entries import Entry, Store
from pipeline.store.failures import is_disk_full
from pipeline.store.hashes import digest
from pipeline.store.leases import ScratchFolder

__all__ = ["Entry", "ScratchFolder", "Store", "digest", "is_disk_full"]
