"""Brings the images that jobs name by docker:// and oras:// into a site's cache, each digest once."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from condor_hooks.bridge.attempts import AttemptLost
from condor_hooks.bridge.cache import CacheUser
from condor_hooks.bridge.cache_index import IMAGE, Place
from condor_hooks.common.files import remove_tree
from condor_hooks.config.settings import Bridge, Site
from condor_hooks.images import ImageError, references
from condor_hooks.images.references import Registry

if TYPE_CHECKING:
    from condor_hooks.images.registry import Repository

log = logging.getLogger(__name__)
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}  # OCI has the kernel's names for the others.
_REMEMBER_FAILURE = 60  # So that the jobs that have waited for an image do not each try it again.


class ImageFetcher:
    def __init__(self, bridge: Bridge, site: Site) -> None:
        self._site, self._apptainer = site, bridge.apptainer
        self._folder = bridge.daemon_dir / "images" / site.id
        self._turn = threading.Lock()  # One image at a time has the bridge's disk and processors.
        self._failures: dict[tuple[str, str], tuple[float, str]] = {}
        remove_tree(str(self._folder))

    def fetch(self, url: str, allowed: Iterable[Registry], machine: str, cache: CacheUser) -> Place:
        """Returns once the image is in the cache. `machine` is the node's architecture, as its kernel names it."""
        from condor_hooks.images.registry import Repository  # Only a site with REGISTRIES needs requests.

        repository = Repository(references.admit(url, allowed), cache.pause)
        digest, architecture = repository.digest(), _ARCHITECTURES.get(machine, machine)
        key = f"{digest} {architecture}"
        place = cache.take(key, IMAGE)
        if place.size is None:
            with self._remembering_failure(url, key):
                began, size = time.monotonic(), self._make(repository, digest, architecture, cache, place)
            place, seconds = place._replace(size=size), time.monotonic() - began
            log.info("%s: %s (%s) is in the cache: %d MiB in %.0f s", self._site.id, url, key, size >> 20, seconds)
        return place

    def _make(self, repository: Repository, digest: str, architecture: str, cache: CacheUser, place: Place) -> int:
        from condor_hooks.images import conversion

        def make_room(size: int) -> None:
            if size > self._site.cache_size:
                limit = self._site.cache_size
                raise ImageError(f"it has {size >> 20} MiB, and the site's CACHE_SIZE is {limit >> 20} MiB")
            cache.wait_for_room(place, size)

        image, folder = repository.image(digest, architecture), self._folder / place.name
        make_room(image.size)  # The SIF file will be about as large as the compressed layers.
        try:
            with self._having_turn(cache):
                folder.mkdir(parents=True)
                sif = conversion.make_sif(repository, image, architecture, self._apptainer, folder, cache.pause)
            make_room(size := sif.stat().st_size)
            cache.upload(sif, place)
        except OSError as error:
            raise AttemptLost(f"The bridge cannot convert the job's image: {error}") from None
        finally:
            remove_tree(str(folder))
        return size

    @contextlib.contextmanager
    def _having_turn(self, cache: CacheUser) -> Iterator[None]:
        while not self._turn.acquire(timeout=1):
            cache.pause(0)
        try:
            yield
        finally:
            self._turn.release()

    @contextlib.contextmanager
    def _remembering_failure(self, url: str, key: str) -> Iterator[None]:
        """By the URL too, since a repository that lacks a digest says nothing of one that has it."""
        now = time.monotonic()
        self._failures = {image: failure for image, failure in [*self._failures.items()] if now < failure[0]}
        if failure := self._failures.get((url, key)):
            raise ImageError(failure[1])
        try:
            yield
        except ImageError as error:
            self._failures[url, key] = time.monotonic() + _REMEMBER_FAILURE, str(error)
            raise
