"""The size limit of the cache, and eviction of its least recently used items."""

import math
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from qulymph.errors import QulymphError
from qulymph.filesystem import get_cache_directory, write_atomically

_CATEGORIES = "analyses", "training", "bags", "maps", "networks"
"""The subdirectories whose children are evicted as units. The rest of the cache is small."""
_DEFAULT_LIMIT_GB = 50
_MAX_DEFAULT_DISK_FRACTION = 0.1
_IN_USE_SECONDS = 600
_EVICTION_INTERVAL_SECONDS = 300
_ABANDONED_SECONDS = 24 * 3600


@dataclass(frozen=True)
class CacheUsage:
    """The location and limit of the cache, with its item count and size by category."""

    directory: Path
    limit_gb: float
    items: dict[str, int]
    gigabytes: dict[str, float]

    def __str__(self) -> str:
        total_gb = sum(self.gigabytes.values())
        lines = [f"{self.directory} holds {total_gb:.2f} of {self.limit_gb:.3g} GB."]
        for category in _CATEGORIES:
            size_gb = self.gigabytes[category]
            lines.append(f"  {category}: {self.items[category]:,}, {size_gb:.2f} GB")
        return "\n".join(lines)


class _CacheItem(NamedTuple):
    last_use_time: float
    size_gb: float
    path: Path

    @property
    def idle_seconds(self) -> float:
        return time.time() - self.last_use_time

    @property
    def holds_bags(self) -> bool:
        """Whether this is the temporary data of a training run, which deletes it when it ends."""
        return self.path.parent.name == "bags"


def _read_limit_gb() -> float:
    directory = get_cache_directory()
    with suppress(OSError, ValueError):
        return float((directory / "limit").read_text())
    directory.mkdir(parents=True, exist_ok=True)
    disk_bytes = shutil.disk_usage(directory).total
    return min(_DEFAULT_LIMIT_GB, _MAX_DEFAULT_DISK_FRACTION * disk_bytes / 1e9)


def _list_items(*categories: str) -> list[_CacheItem]:
    items = []
    for category in categories:
        for path in (get_cache_directory() / category).glob("*"):
            with suppress(OSError):  # Another process may be changing the item.
                byte_count = sum(file.stat().st_size for file in [path, *path.rglob("*")])
                items.append(_CacheItem(path.stat().st_mtime, byte_count / 1e9, path))
    return items


def _remove_item(item: _CacheItem) -> None:
    """Delete `item`. Windows keeps a file that is open or mapped, until a later eviction."""
    if item.path.is_dir():
        shutil.rmtree(item.path, ignore_errors=True)
    else:
        with suppress(OSError):
            item.path.unlink()


def evict_items(force: bool = False) -> None:
    """Remove the least recently used items that are not in use, until the cache is within limit.

    Without `force`, this runs at most once per `_EVICTION_INTERVAL_SECONDS`.
    """
    timestamp_file = get_cache_directory() / "trimmed"
    with suppress(OSError):
        if not force and time.time() - timestamp_file.stat().st_mtime < _EVICTION_INTERVAL_SECONDS:
            return
    with suppress(OSError):  # Without the timestamp, eviction only runs more often.
        timestamp_file.parent.mkdir(parents=True, exist_ok=True)
        timestamp_file.touch()
    items = sorted(_list_items(*_CATEGORIES))
    excess_gb = sum(item.size_gb for item in items) - _read_limit_gb()
    for item in items:
        if item.holds_bags:
            should_evict = item.idle_seconds > _ABANDONED_SECONDS
        else:
            should_evict = excess_gb > 0 and item.idle_seconds > _IN_USE_SECONDS
        if should_evict:
            _remove_item(item)
            excess_gb -= item.size_gb


def cache(*, clear: bool = False, limit_gb: float | None = None) -> CacheUsage:
    """Return the usage of the cache, after setting `limit_gb` and applying `clear` if given."""
    if limit_gb is not None:
        if not 0 <= limit_gb < math.inf:
            raise QulymphError(f"The cache cannot hold {limit_gb} GB; give a number from 0 up.")
        write_atomically(get_cache_directory() / "limit", str(limit_gb).encode())
        evict_items(force=True)
    if clear:
        for item in _list_items(*_CATEGORIES):
            # A training run in progress cannot recompute its bags.
            if not item.holds_bags or item.idle_seconds > _IN_USE_SECONDS:
                _remove_item(item)
    item_counts = {}
    sizes_gb = {}
    for category in _CATEGORIES:
        items = _list_items(category)
        item_counts[category] = len(items)
        sizes_gb[category] = sum(item.size_gb for item in items)
    return CacheUsage(get_cache_directory(), _read_limit_gb(), item_counts, sizes_gb)
