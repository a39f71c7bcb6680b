"""The manual's links lead somewhere, and the knobs that it names exist."""

import re
from pathlib import Path

import pytest

from condor_hooks.condor import knobs
from condor_hooks.install import declarations

TOP = Path(__file__).parents[2]
PAGES = [TOP / "README.md", *sorted((TOP / "docs").glob("*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)

FULL_NAME = re.compile(r"\bCONDOR_HOOKS_(?:\w|<[A-Z]+>)*")
# A job gets one of these environment variables for each forwarded port and each mirror.
JOB_VARIABLE = re.compile(r"CONDOR_HOOKS_(FORWARD|MIRROR)_\w+")


def declared_knobs():
    """Each group's prefix as a pattern, with the endings of its knobs."""
    chosen_name = "(?:<[A-Z]+>|[A-Z0-9]+)"  # a placeholder, or what an example calls its site, node type or route
    for group in declarations.groups():
        prefix = group.prefix + "(?:TYPE_<TYPE>_)?" if group.title == "Each node type" else group.prefix
        yield re.sub("<[A-Z]+>", chosen_name, prefix), knobs.names(group.settings, "")


def other_names():
    """The daemons' names, environment variables and the like, which the source and the drop-ins spell out."""
    files = [*(TOP / "condor_hooks").rglob("*.py"), *(TOP / "etc").rglob("*.conf"), *TOP.glob("job_router_routes/*")]
    return {name for path in files for name in FULL_NAME.findall(path.read_text()) if "_SITE_" not in name}


DECLARED, OTHER_NAMES = list(declared_knobs()), other_names()


def without_code_blocks(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text())


def anchors(page):
    """The anchors that GitHub gives to the page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", without_code_blocks(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def relative_links(page):
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", without_code_blocks(page)) if "://" not in link]


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def exists(name):
    """Whether this is a knob, the prefix of a group of knobs, or another name that the product uses."""
    is_knob = any(re.fullmatch(f"{prefix}(?:{'|'.join(endings)})?", name) for prefix, endings in DECLARED)
    return is_knob or name in OTHER_NAMES or bool(JOB_VARIABLE.fullmatch(name))


def endings_introduced_by(text):
    """The endings of all knobs whose prefix the text writes out."""
    return {ending for prefix, endings in DECLARED if re.search(prefix, text) for ending in endings}


@every_page
def test_every_relative_link_leads_to_a_file_and_a_heading_that_exist(page):
    assert [link for link in relative_links(page) if not resolves(page, link)] == []


def test_the_readme_links_every_page():
    linked = {TOP / link for link in relative_links(TOP / "README.md")}
    assert {*PAGES[1:], TOP / "CHANGELOG.md"} - linked == set()


@every_page
def test_every_knob_that_is_named_in_full_exists(page):
    assert [name for name in FULL_NAME.findall(page.read_text()) if not exists(name)] == []


@every_page
def test_every_shortened_knob_exists_under_a_prefix_that_its_section_has_written_out(page):
    unclear = [
        found[0]
        for section in re.split(r"(?m)^#+ ", without_code_blocks(page))
        for found in re.finditer(r"`\.\.\._(\w+)", section)
        if found[1] not in endings_introduced_by(section[: found.start()])
    ]
    assert unclear == []


def test_the_tutorial_shows_its_tested_example_of_ten_knobs():
    example = (TOP / "docs/examples/tutorial.conf").read_text()
    assert f"```\n{example}```" in (TOP / "docs/tutorial.md").read_text()
    assert len(example.splitlines()) == 10


def test_each_promise_of_the_trust_model_names_a_test_that_exists():
    named = re.findall(r"\[`(\w+)`\]\(\.\./(tests/\S+?)\)", (TOP / "docs/trust.md").read_text())
    assert named and [name for name, path in named if not re.search(rf" {name}[(:]", (TOP / path).read_text())] == []
