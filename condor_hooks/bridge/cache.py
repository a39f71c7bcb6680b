"""Gives attempts their places in a site's cache: the files on the shared filesystem that many jobs need."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from condor_hooks.bridge.attempts import AttemptLost
from condor_hooks.bridge.cache_index import COMMON_INPUT, Place
from condor_hooks.bridge.state import SiteState
from condor_hooks.common import disk
from condor_hooks.common.errors import StoreError
from condor_hooks.common.retry import retry
from condor_hooks.data.rendezvous import Rendezvous
from condor_hooks.protocol import layout
from condor_hooks.ssh import LinkDown

T = TypeVar("T")
_POLL, _LONGEST_PAUSE = 0.3, 10
_MAX_LISTING = 100000


class CacheUser:
    """Works for one attempt, on the thread of its hook's call. Each wait raises AttemptLost once that has ended."""

    def __init__(self, state: SiteState, rendezvous: Rendezvous, uid: int, attempt: str) -> None:
        self._state, self._rendezvous, self._uid, self._attempt = state, rendezvous, uid, attempt

    def pause(self, seconds: float = _POLL) -> None:
        time.sleep(seconds)
        self._state.call(self._state.attempts.find, self._uid, self._attempt)

    def take(self, key: str, kind: str) -> Place:
        """Waits while another attempt makes the file. One that a purge has taken is made again."""
        state = self._state
        while True:
            place = state.call(state.cache.take, self._uid, self._attempt, key, kind)
            if place is None:
                self.pause()
            elif place.size is None or (size := self._patiently(functools.partial(self._size, place))) == place.size:
                return place
            else:
                state.call(state.cache.withdraw, place.name, size)

    def take_for_common_input(self, digest: str, size: int) -> Place | None:
        """None if there is no room. The digest is only the hook's word, so each owner has files of her own."""
        state = self._state
        owner = state.call(state.attempts.find, self._uid, self._attempt).owner
        place = self.take(hashlib.sha256(ascii((owner, digest)).encode()).hexdigest(), COMMON_INPUT)
        if place.size is None and not self.reserve(place, size):
            state.call(state.cache.withdraw, place.name, 0)
            return None
        return place

    def reserve(self, place: Place, size: int) -> bool:
        return self._state.call(self._state.cache.reserve, place.name, size)

    def wait_for_room(self, place: Place, size: int) -> None:
        deadline = time.monotonic() + self._state.site.lease
        while not self.reserve(place, size):
            self.reserve(place, 0)  # Or two could each wait for the room that the other has reserved.
            if time.monotonic() > deadline:
                raise AttemptLost("The site's CACHE_SIZE is taken up by the files of running jobs")
            self.pause(1)

    def upload(self, source: Path, place: Place) -> None:
        """Each piece is read back, since many jobs will rely on it. Other transfers have their turns in between."""
        size = source.stat().st_size

        def write(offset: int, data: bytes) -> None:
            with self._rendezvous.session(size) as directory:
                if not offset:
                    directory.make_folder(layout.CACHE)
                chunks = (data[start : start + disk.CHUNK] for start in range(0, len(data), disk.CHUNK))
                directory.write_range(place.path, offset, chunks)
                if directory.checksum(place.path, offset, len(data), "adler32") != disk.digest("adler32", [data]):
                    raise OSError("what was written has not arrived whole")

        with source.open("rb") as file:
            for offset in range(0, size, disk.PIECE):
                self.pause(0)
                self._patiently(functools.partial(write, offset, file.read(disk.PIECE)))
        self._state.call(self._state.cache.complete, place.name)

    def _size(self, place: Place) -> int:
        with contextlib.suppress(FileNotFoundError), self._rendezvous.session() as directory:
            return directory.stat(place.path).size
        return 0

    def _patiently(self, action: Callable[[], T]) -> T:
        try:
            return retry(action, (LinkDown, OSError), self._state.site.lease, self.pause, _LONGEST_PAUSE)
        except (LinkDown, OSError) as error:
            raise AttemptLost(f"Cannot use the cache on the shared filesystem: {error}") from None


def tidy(state: SiteState, rendezvous: Rendezvous) -> None:
    """A file has its record before it exists, so the listing must come first."""
    present: list[str] = []
    with contextlib.suppress(OSError), rendezvous.session() as directory:
        present += directory.list(layout.CACHE, _MAX_LISTING)
    with contextlib.suppress(StoreError):
        state.call(state.cache.expire, [name for name in present if "/" not in name])
