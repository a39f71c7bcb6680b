"""A job's image and its common input files, which lie in the site's cache and may show there late."""

import os
from typing import Callable

from condor_hooks.agent.errors import JobError, NodeError
from condor_hooks.common.errors import Damaged, Refused
from condor_hooks.common.files import remove_tree
from condor_hooks.common.retry import retry
from condor_hooks.common.text import native
from condor_hooks.protocol import archive
from condor_hooks.protocol.messages import CACHE_DAMAGED, CommonInput, Job


def receive(job: Job, scratch: str, patience: float, wait: Callable[[float], object]) -> None:
    """`wait` is called during a long copy too, and may end it by raising."""
    own = {*os.listdir(scratch)}

    def unpack(common: CommonInput) -> None:
        def read(size: int) -> bytes:
            wait(0)
            return source.read(size)

        for name in {*os.listdir(scratch)} - own:
            remove_tree(os.path.join(scratch, name))
        with open(native(common.path), "rb") as source:
            archive.extract(read, common.blob, scratch, max_files=common.blob.size)

    def fetch() -> None:
        if job.image_size is not None and os.path.getsize(native(job.image)) != job.image_size:
            raise Damaged("the image has another size")
        if job.common_input is not None:
            unpack(job.common_input)

    try:
        retry(fetch, (FileNotFoundError, Damaged), patience, wait)
    except (FileNotFoundError, Damaged) as error:
        raise NodeError("%s: %s" % (CACHE_DAMAGED, error)) from None
    except Refused as error:
        raise JobError("The job's input was refused: %s" % error) from None
