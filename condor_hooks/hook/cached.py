"""The parts of a job that come from the site's cache: an image from a registry, and common input files."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable

from condor_hooks.condor.jobad import Ad
from condor_hooks.hook.calls import Terms
from condor_hooks.hook.client import Client, Requeue
from condor_hooks.hook.holds import Hold
from condor_hooks.hook.sandbox import Sandbox
from condor_hooks.protocol.life_cycle import CANNOT_START_CONTAINER, HoldCode
from condor_hooks.protocol.messages import CommonInput, Job


def with_image(job: Job, ad: Ad, terms: Terms, client: Client) -> Job:
    """Waits until the daemon has the image, if the job names one by its URL."""
    if not (url := ad.text("ContainerImage")):
        return job
    from condor_hooks.images import references

    if not references.is_url(url):
        return job
    if not terms.cache:
        raise Requeue("The node's agent is too old for this job")
    reply = client.call("image", text=url)
    if reply.cached is None:
        raise Hold(f"Cannot fetch the image {url[:200]}: {reply.trouble}", HoldCode(CANNOT_START_CONTAINER))
    return job._replace(image=reply.cached, image_size=reply.offset)


def with_common_input(job: Job, ad: Ad, terms: Terms, client: Client, sandbox: Sandbox) -> tuple[Job, set[str]]:
    """Also returns the names in the sandbox that need not travel with the job."""
    entries = common_entries(ad)
    names = common_names(ad, entries, sandbox.input_names(job)) if entries and terms.cache else set()
    if not names:
        return job, names
    import hashlib

    archive, digest = sandbox.common_archive(names), hashlib.sha256()
    for chunk in archive.chunks():
        client.check()
        digest.update(chunk)
    path = client.share(archive, digest.hexdigest(), terms.lease)
    return (job._replace(common_input=CommonInput(path, archive.blob)), names) if path else (job, set())


def common_entries(ad: Ad) -> list[str]:
    """What transfer_common_input and container_is_common have listed."""
    listed = ad.text("CommonInputCatalogs") or ad.text("_x_common_input_catalogs") or ""  # Early 25 has the second.
    catalogs = [f"_x_catalog_{name}" for name in re.findall(r"[^,\s]+", listed)]
    return [entry for attribute in ("CommonInputFiles", *catalogs) for entry in ad.files(attribute) or ()]


def common_names(ad: Ad, entries: Collection[str], present: Collection[str]) -> set[str]:
    """The cache goes by content, so a wrong guess here never gives a job wrong files."""

    def names(paths: Iterable[str]) -> set[str]:
        return {name for path in map(os.path.normpath, paths) for name in (os.path.basename(path), path.split("/")[0])}

    lists = ("TransferInput", "TransferIntermediate", "Cmd", "In")
    own = {entry for name in lists for entry in ad.files(name) or ()} - {*entries}
    # The ad does not say what was in a folder that is listed with a slash.
    if any(entry.endswith("/") for entry in entries) and not any(entry.endswith("/") for entry in own):
        return {*present} - names(own)
    is_nested = ad.flag("PreserveRelativePaths", False)
    return {*present} & (names(entries) - names(own) if is_nested else {*map(os.path.basename, entries)})
