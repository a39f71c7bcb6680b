"""Which tests run, and in which order the workers take them. docs/testbed.md describes the levels and the markers."""

import hypothesis
import pytest

SERIES = {"23": [23], "25": [25], "both": [25, 23]}
# No worker should begin a long module when the others are nearly done.
LONGEST_FIRST = """bench kubernetes connected lumberjack lumberjack_by_hand grid_storage connected_isolation
    provisioning batch_systems running_jobs login federation_faults faults site_features routes_live tunnels
    scp_plugin software transfer_queue split_gpus differential federation gpus_live report_live maintenance
    monitoring_live accounting_live install_live commissioning check_node self_test lost_links lost_nodes
    queued_transfers interrupted_uploads setuid_apptainer logins storage_for_two_users shared_filesystem upkeep
    centre routes_slurm allocations store damaged_archives few_sessions purges site_environment kept_results
    registries life_cycle endings checkpoints streams ssh_to_job alarms_live requests_live downtimes drains
    saving_hours"""

pytest.register_assert_rewrite("differential")


def pytest_addoption(parser):
    parser.addoption(
        "--condor",
        choices=SERIES,
        default="23",
        help="the testbed's HTCondor series; `both` runs all tests on 23, and those marked `both_series` on 25 too",
    )
    parser.addoption("--release", action="store_true", help="also run the long repeats that are marked `release`")
    parser.addoption("--fuzz-from", type=int, default=0, metavar="N", help="the number of each fuzzer's first case")
    parser.addoption("--fuzz-seconds", type=float, default=0, metavar="S", help="how long each fuzzer runs")


def pytest_configure(config):
    hypothesis.settings.register_profile(
        "seeded",
        derandomize=config.getoption("--hypothesis-seed") is None,
        database=None,
        deadline=None,
        suppress_health_check=[hypothesis.HealthCheck.too_slow],
    )
    hypothesis.settings.load_profile("seeded")


def pytest_generate_tests(metafunc):
    if "series" in metafunc.fixturenames:
        metafunc.parametrize("series", SERIES[metafunc.config.getoption("--condor")], indirect=True, scope="session")


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    """Groups are marked before xdist reads them, and sorted after pytest has sorted the tests by their fixtures."""
    wanted = {item: _is_wanted(item) for item in items}
    config.hook.pytest_deselected(items=[item for item in items if not wanted[item]])
    items[:] = [item for item in items if wanted[item]]
    for item in items:
        # Tests that share a module's set-up stay on one worker.
        group = (item.path.stem, _stage(item), _parameter(item, "knobs"))
        item.add_marker(pytest.mark.xdist_group("-".join(str(part) for part in group if part is not None)))
    result = yield
    ranks = {f"test_{name}": rank for rank, name in enumerate(LONGEST_FIRST.split())}
    items.sort(key=lambda item: (_stage(item), ranks.get(item.path.stem, len(ranks)), item.path))
    return result


def _parameter(item, name):
    return item.callspec.params.get(name) if hasattr(item, "callspec") else None


def _is_wanted(item):
    release = item.config.getoption("--release")
    if item.get_closest_marker("release") and not release:
        return False
    if _parameter(item, "series") == 25 and item.config.getoption("--condor") == "both":
        mark = item.get_closest_marker("both_series")
        return mark is not None and (release or not mark.kwargs.get("release"))
    return True


def _stage(item):
    """The order lets a worker have one rig at a time and start each once. Short tests fill the gaps at the end."""
    if item.path.parent.name != "e2e":
        return 3 if item.path.parent.name == "loopback" else 4
    if "pool" not in item.fixturenames:  # it starts a rig of its own
        return 0
    return 1 if _parameter(item, "series") == 25 else 2
