import pytest
from samples import bridge

from condor_hooks.bridge.housekeeping import Housekeeping
from condor_hooks.data import quota
from condor_hooks.ssh.link import LocalShell

GPFS = (
    "mmlsquota:user:HEADER:version:reserved:reserved:filesystemName:quotaType:id:name:blockUsage:blockQuota:blockLimit:"
    "blockInDoubt:blockGrace:filesUsage:filesQuota:filesLimit:filesInDoubt:filesGrace:remarks:fid:filesetname:\n"
    "mmlsquota:user:0:1:::gpfs:USR:2000:me:9000:0:0:0:none:90:0:100:1:none::0:root:\n"
    "mmlsquota:user:0:1:::gpfs:GRP:300:cms:700:1000:1100:50:none:5:100:200:0:none::3:projects:\n"
)
LUSTRE = """Disk quotas for grp cms (gid 300):
     Filesystem  kbytes   quota   limit   grace   files   quota   limit   grace
/lustre/a/very/long/name
                  1200*   1000    2000 6d23h59m      7       0      50       -
"""


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (GPFS, (750 << 10, 1000 << 10, 91, 100)),
        (LUSTRE, (1200 << 10, 1000 << 10, 7, 50)),
        ("Welcome, user 2000\n/dev/sda1 10 0 20 0 3 4 5 0\n", (10 << 10, 20 << 10, 3, 4)),
        (
            "Filesystem 1024-blocks Used Available Capacity Mounted on\ngpfs 100 30 60 34% /gpfs\n",
            (30 << 10, 90 << 10, 0, 0),
        ),
        ("12\t/gpfs/a b\n", (12 << 10, 0, 0, 0)),
        ("5 10\n", (5 << 10, 10 << 10, 0, 0)),
        ("5 10 1 2\n", (5 << 10, 10 << 10, 1, 2)),
        ("/lustre 1.2G 5G 6G - 7 0 0 -\n", None),
        ("/lustre [12] 50 60 - [7] 0 0 -\n", None),
        (GPFS.partition("\n")[2], None),
        ("", None),
    ],
)
def test_a_quota_is_read(text, expected):
    assert quota.parse(text) == expected


@pytest.mark.parametrize(("text", "limit"), [("5\t10\n", 10), ("5\tscratch/cms\n", 0), ("5\t.\n", 0)])
def test_a_script_may_print_tabs_and_du_may_name_a_folder_in_the_home(text, limit):
    assert quota.parse(text) == quota.Quota(5 << 10, limit << 10)


def test_a_stated_quota_completes_a_command_and_a_failure_is_no_figure(tmp_path):
    def measured(**knobs):
        housekeeping = Housekeeping(bridge(**knobs).hpc_sites["MN"], LocalShell(), str(tmp_path), tmp_path, str, str)
        housekeeping.measure()
        return housekeeping.disk

    assert measured(QUOTA_COMMAND=f"du -sk {tmp_path}", QUOTA="2TB").limit_bytes == 2 << 40
    failed = measured(QUOTA_COMMAND="no-such-program", QUOTA="2TB")
    assert failed.limit_bytes is None and "QUOTA_COMMAND exited 127" in failed.problem


def test_the_free_space_is_that_of_df_whatever_the_login_prints():
    df = "Filesystem 1024-blocks Used Available Capacity Mounted on\n/dev/gpfs 900 400 500 45% /gpfs\n"
    assert [quota.free_bytes(f"99 100\n{text}") for text in (df, "")] == [500 << 10, None]
