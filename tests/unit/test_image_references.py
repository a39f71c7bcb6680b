"""Which docker:// and oras:// URLs a site's REGISTRIES admit, in the slot's START and in the daemon alike."""

import classad2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import site

from condor_hooks.common.errors import Error
from condor_hooks.images import ImageError, references

HUB, DIGEST = "https://registry-1.docker.io", "sha256:" + "0" * 64


def allowed(text):
    return site(REGISTRIES=text).node_type("DEFAULT").registries


def matches(url, registries, **slot):
    start = classad2.ExprTree(references.start_clause(registries))
    return classad2.ClassAd({"ContainerImage": url}).matches(classad2.ClassAd({**slot, "Requirements": start}))


def fetched(url, registries):
    try:
        registry, repository, version = references.admit(url, registries)
    except ImageError:
        return None
    return f"{registry.url} {repository} {version}"


@pytest.mark.parametrize(
    ("registries", "url", "expected"),
    [
        ("docker.io", "docker://debian", f"{HUB} library/debian latest"),
        ("https://index.docker.io/", "docker://docker.io/cmssw/el9:x86_64", f"{HUB} cmssw/el9 x86_64"),
        ("docker.io", "docker://ghcr.io/a/b", None),
        ("docker.io", "docker://localhost/a", None),
        ("docker.io", "docker://squid:3128/a", None),
        ("docker.io/cmssw/*", "docker://cmssw/el9", f"{HUB} cmssw/el9 latest"),
        ("docker.io/cmssw", "docker://cmssw2/el9", None),
        ("docker.io/library", "docker://debian:13", f"{HUB} library/debian 13"),
        ("docker.io/library", "docker://someone/debian", None),
        ("docker.io/library/debian", f"docker://debian:13@{DIGEST}", f"{HUB} library/debian {DIGEST}"),
        ("docker.io/library/debian", "docker://debian/eol", None),
        ("a.org, oras://GHCR.io/lab", "oras://ghcr.IO/lab/x.sif:1", "https://ghcr.io lab/x.sif 1"),
        ("ghcr.io", "docker://ghcr.io.example.org/a", None),
        ("ghcr.io", "docker://ghcrxio/a", None),
        ("ghcr.io", "docker://ghcr.io:8080/a", None),
        ("ghcr.io", "docker://ghcr.io@example.org/a", None),
        ("http://lab:5000", "docker://lab:5000/a", "http://lab:5000 a latest"),
        ("", "docker://debian", None),
        ("", "oras://ghcr.io/a/b", None),
    ],
)
def test_a_job_matches_if_the_daemon_would_fetch_its_image(registries, url, expected):
    assert fetched(url, allowed(registries)) == expected
    assert matches(url, allowed(registries)) == bool(expected)
    assert not matches(url, allowed(registries), HasDockerURL=False)


def test_other_images_match_without_a_registry():
    assert matches("docker.sif", ()) and matches("/cvmfs/a", allowed("docker.io"), HasDockerURL=False)


@settings(max_examples=400)
@given(st.lists(st.sampled_from(["a.org", "docker.io", "lab", "library", "..", *"//.:@?#%\\ \n", "x", "80"])))
def test_no_url_leads_out_of_the_listed_repositories(parts):
    registries = allowed("a.org/lab, docker.io/lab")
    for start in ("docker://", "docker://a.org/lab", "oras://lab"):
        if found := fetched(start + "".join(parts), registries):
            url, repository, version = found.split(" ")
            assert url in ("https://a.org", HUB) and (repository + "/").startswith(("lab/", "library/lab/"))
            assert not {*"?#%\\\n"} & {*found} and ".." not in (*repository.split("/"), version)
            assert matches(start + "".join(parts), registries)


@pytest.mark.parametrize(
    ("text", "cause"), [("cmssw", "write docker.io/cmssw"), ("ghcr.io/a:1", "without a tag"), ("*", "not a host")]
)
def test_a_mistake_in_the_list_is_named(text, cause):
    with pytest.raises(Error, match=cause):
        allowed(text)
