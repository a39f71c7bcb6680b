"""Lets a job whose output could not be stored use that output, in place of running again."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping

from condor_hooks.common import codec
from condor_hooks.condor import jobad
from condor_hooks.condor.jobad import Ad
from condor_hooks.hook import credentials
from condor_hooks.hook.sandbox import Sandbox
from condor_hooks.protocol import layout, url_rules
from condor_hooks.protocol.messages import Job, TransferRequest


def key(job: Job, ad: Ad, sandbox: Sandbox) -> str | None:
    """A digest of all that decides the job's output, or None if it sends nothing to the queue.

    The slot, the requests, the credentials and the URLs of the output have no part in it. Which files go to a URL has.
    """
    if job.routes is None:
        return None
    urls = {"": job.routes.destination, **dict(sorted(job.routes.remaps.items()))}
    queued = {
        name: url_rules.server_of(url) for name, url in urls.items() if url_rules.is_queued(url, job.routes.schemes)
    }
    if not queued:
        return None
    servers = [*queued.values()]
    programs = ["", *sorted(job.scripts or ())]
    environments = [{**jobad.environment(ad, name), "BEARER_TOKEN": ""} for name in programs]
    scripts = [script._replace(environment={}) for _, script in sorted((job.scripts or {}).items())]
    # A folder's checksum does not cover the names in it.
    inputs = sorted(
        (name, found.checksum, found.is_folder and layout.input_version(found.source))
        for name, found in job.routes.inputs.items()
    )
    facts = [
        [job.executable, job.arguments, job.stdin, job.stdout, job.stderr, job.outputs, job.success, scripts],
        [[sorted(environment.items()) for environment in environments], job.image, job.policy.default_image],
        [ad.text("XrootdInputs"), ad.number("CheckpointNumber"), ad.number("NumJobCompletions"), inputs],
        {name: servers.index(server) for name, server in queued.items()},
    ]
    digest = hashlib.sha256(codec.dumps(facts))
    for chunk in sandbox.common_archive(sandbox.input_names(job) - {*credentials.token_files(ad)}).chunks():
        digest.update(chunk)
    return digest.hexdigest()


def readdressed(stages: Mapping[str, TransferRequest], job: Job) -> dict[str, TransferRequest]:
    """The output of an earlier run, with the URLs that the job has now."""
    destinations = url_rules.Destinations(job)
    return {
        number: stage._replace(
            parcels=[file._replace(url=destinations.url(file.name, not file.checksum)) for file in stage.parcels]
        )
        for number, stage in stages.items()
    }
