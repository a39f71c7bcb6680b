"""A site's map from the names in SingularityImage and REQUIRED_OS to its images."""

import classad2
import pytest
from samples import site
from test_hook import TERMS, resolve

from condor_hooks.common.errors import Error
from condor_hooks.provision.slot import has_image

IMAGES = "rhel8 = /images/el8.sif, /cvmfs/cms:rhel7=/images/el7/\n/cvmfs/osg/el9/ rhel9 = Default"


def node_type(text=IMAGES):
    return site(IMAGES=text).node_type("DEFAULT")


@pytest.mark.parametrize(
    ("attributes", "image"),
    [
        ("", ""),
        ('REQUIRED_OS = "any"', ""),
        ('REQUIRED_OS = "rhel9"', ""),
        ('REQUIRED_OS = "rhel6, rhel8"', "/images/el8.sif"),
        ('REQUIRED_OS = "rhel7"', None),
        ('REQUIRED_OS = "rhel8,rhel9"', ""),
        ('REQUIRED_OS = "RHEL8"', None),
        ('SingularityImage = ""\nREQUIRED_OS = "rhel8"', "/images/el8.sif"),
        ('SingularityImage = "/cvmfs/cms:rhel7"\nREQUIRED_OS = "rhel8"', "/images/el7"),
        ('SingularityImage = "/cvmfs/osg/el9/"', "/cvmfs/osg/el9"),
        ('SingularityImage = "/cvmfs/osg"\nREQUIRED_OS = "any"', None),
        ('SingularityImage = "docker://debian"', None),
        ('SingularityImage = "other"\nContainerImage = "own.sif"', ""),
    ],
)
def test_a_job_matches_exactly_if_the_hook_finds_its_image(attributes, image):
    job, images = classad2.parseOne(f"A = 1\n{attributes}"), dict(node_type().images)
    for has_runtime in (True, False):
        slot = classad2.ClassAd(
            {"HasSingularity": has_runtime, "Requirements": classad2.ExprTree(has_image(node_type()))}
        )
        assert job.matches(slot) == (image == "" or (has_runtime and image is not None))
    if image is None:
        with pytest.raises(Error, match="no container image for"):
            resolve(attributes, images=images)
    else:
        assert resolve(attributes, images=images).policy == TERMS.policy._replace(default_image=image)


@pytest.mark.parametrize(
    ("text", "cause"), [("rhel8", "no absolute path"), ("a = el8.sif", "no absolute path"), ("a=/x a=/y", "two images")]
)
def test_a_mistake_in_the_map_is_named(text, cause):
    with pytest.raises(Error, match=cause):
        node_type(text)
