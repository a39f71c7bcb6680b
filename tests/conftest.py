import hypothesis

hypothesis.settings.register_profile("untimed", deadline=None, suppress_health_check=[hypothesis.HealthCheck.too_slow])
hypothesis.settings.load_profile("untimed")


def pytest_addoption(parser):
    parser.addoption("--condor", type=int, choices=(23, 25), default=23, help="the testbed's HTCondor series")
    parser.addoption("--release", action="store_true", help="also run the long repeats that are marked `release`")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--release"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("release")])
        items[:] = [item for item in items if not item.get_closest_marker("release")]
