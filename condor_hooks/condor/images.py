"""The container images that CMS and OSG jobs ask for by name, and a site's map from those names to its images."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from condor_hooks.common.text import quoted
from condor_hooks.condor.jobad import Ad

DEFAULT = "default"  # In place of a path: the job runs as one that names no image.
_ANY_OS = "any"


def names_in(job: Ad) -> list[str] | None:
    """The names of which the job needs one. None if it needs none, or brings its own image."""
    if job.text("ContainerImage"):
        return None
    if image := job.text("SingularityImage"):
        return [image.removesuffix("/")]
    systems = re.findall(r"[^,\s]+", job.text("REQUIRED_OS") or "")
    return systems if systems and _ANY_OS not in map(str.lower, systems) else None


def choose(images: Mapping[str, str], names: Sequence[str]) -> str | None:
    """The first image that the site has. It is empty for DEFAULT, which is preferred as it needs no runtime."""
    paths = [images[name] for name in names if name in images]
    return "" if DEFAULT in paths else next(iter(paths), None)


def start_clause(images: Mapping[str, str]) -> str:
    """Whether a slot can give a job what `names_in` finds. A slot that is only planned counts as having a runtime."""
    plain = [name for name in images if images[name] == DEFAULT]
    if len(plain) == len(images):
        return _asks_for_one_of(plain)
    return f"{_asks_for_one_of([*images])} && (MY.HasSingularity =!= false || {_asks_for_one_of(plain)})"


def _asks_for_one_of(names: Sequence[str]) -> str:
    """It is also true of a job that asks for none."""

    def given(name: str) -> str:
        return f'isString(TARGET.{name}) && TARGET.{name} =!= ""'

    systems, spellings = "TARGET.REQUIRED_OS", ",".join(name + end for name in names for end in ("", "/"))
    by_image = f"stringListMember(TARGET.SingularityImage, {quoted(spellings)})"
    by_system = f"stringListIMember({quoted(_ANY_OS)}, {systems})"
    by_system += f" || stringListsIntersect({systems}, {quoted(','.join(names))})"
    return (
        f"({given('ContainerImage')} || ifThenElse({given('SingularityImage')}, {by_image}, "
        f"!({given('REQUIRED_OS')}) || {by_system}))"
    )
