"""A job's PreCmd and PostCmd, which run in its confinement, and as on an ordinary slot outside its container."""

from typing import Dict

from condor_hooks.agent.errors import JobError
from condor_hooks.protocol.life_cycle import MAIN, POST_SCRIPT_FAILED, PRE, PRE_SCRIPT_FAILED, Exit, Script
from condor_hooks.protocol.messages import SIGNALLED, Job


def as_job(job: Job, script: Script, exits: Dict[str, Exit]) -> Job:
    """The script as a job without streams. A PostCmd is told how the job has ended."""
    environment = dict(script.environment)
    if MAIN in exits:
        kind, code = exits[MAIN]
        environment["_CONDOR_MAINJOB_EXIT_" + ("SIGNAL" if kind == SIGNALLED else "CODE")] = str(code)
    return job._replace(
        executable=script.executable,
        arguments=script.arguments,
        environment=environment,
        stdin="",
        stdout="",
        stderr="",
        kill_signal="SIGKILL",
        image="",
        policy=job.policy._replace(default_image="", starter=""),
    )


def check(name: str, script: Script, ended: Exit) -> None:
    if script.success not in (None, ended):
        raise JobError("%s script failed." % name, PRE_SCRIPT_FAILED if name == PRE else POST_SCRIPT_FAILED)
