import pytest

from condor_hooks.batch import Listed, Request, State
from condor_hooks.batch.slurm import Slurm


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("4711\n", "4711"),
        ("Welcome to Cluster3\nsbatch: warning: 2 days left\n4711\n", "4711"),
        ("4711;alpha\n", "4711"),
        ("Submitted batch job 4711 on cluster alpha\n", "4711"),
        ("Welcome to Cluster3\n", None),
        ("2026\n4711\n", None),
    ],
)
def test_the_id_is_found_or_not_guessed(output, expected):
    assert Slurm().submitted_id(output) == expected


def test_a_listing_survives_banners_unknown_states_and_a_cut():
    output = (
        "Quota: 99%allocation|1|RUNNING|a|end\nallocation|2|CANCELLED by 1234|b|end\n"
        "allocation|3|NEVER_SEEN|c|end\nallocation|4|PENDING|d|end\nallocation|5|TIMEOUT|e"
    )
    assert Slurm().listed(output) == [
        Listed("1", "a", State.RUNNING, "RUNNING"),
        Listed("2", "b", State.ENDED, "CANCELLED by 1234"),
        Listed("3", "c", State.UNKNOWN, "NEVER_SEEN"),
        Listed("4", "d", State.PENDING, "PENDING"),
    ]


def test_a_sites_options_cannot_change_the_name_by_which_an_allocation_is_found():
    argv = Slurm().submit_command(Request("ours", 2, 90, "/d", "log", ["--job-name=theirs"], ["/d/script", "x"]))
    assert argv.index("--job-name=theirs") < argv.index("--job-name=ours") < argv.index("/d/script")
    assert "--time=2" in argv
