"""Lets a job use an earlier run in place of a new one: after a reboot, or if its output could not be stored."""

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


def queued_servers(job: Job) -> dict[str, str]:
    """The server of each output that goes to the transfer queue."""
    if job.routes is None:
        return {}
    urls = {"": job.routes.destination, **dict(sorted(job.routes.remaps.items()))}
    return {
        name: url_rules.server_of(url) for name, url in urls.items() if url_rules.is_queued(url, job.routes.schemes)
    }


def can_outlast_starter(job: Job, ad: Ad) -> bool:
    """Not if it has files open on the access point, or a person at its terminal."""
    return not (job.hint_streamed or job.hint_interactive or ad.flag("CondorHooksWantIOProxy", False))


def key(job: Job, ad: Ad, sandbox: Sandbox, names: set[str]) -> str:
    """A digest of all that decides the job's output. `names` are its inputs in the sandbox.

    The slot, the requests, the credentials and the URLs of the output have no part in it. Which files go to a URL has.
    """
    queued = queued_servers(job)
    servers = [*queued.values()]
    programs = ["", *sorted(job.scripts or ())]
    environments = [{**jobad.environment(ad, name), "BEARER_TOKEN": ""} for name in programs]
    scripts = [script._replace(environment={}) for _, script in sorted((job.scripts or {}).items())]
    # A folder's checksum does not cover the names in it.
    inputs = sorted(
        (name, found.checksum, found.is_folder and layout.input_version(found.source))
        for name, found in (job.routes.inputs if job.routes else {}).items()
    )
    facts = [
        [job.executable, job.arguments, job.stdin, job.stdout, job.stderr, job.outputs, job.success, scripts],
        [[sorted(environment.items()) for environment in environments], job.image, job.policy.default_image],
        [ad.text("XrootdInputs"), ad.number("CheckpointNumber"), ad.number("NumJobCompletions"), inputs],
        {name: servers.index(server) for name, server in queued.items()},
        can_outlast_starter(job, ad),
    ]
    digest = hashlib.sha256(codec.dumps(facts))
    for chunk in sandbox.common_archive(names - {*credentials.token_files(ad)}).chunks():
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
