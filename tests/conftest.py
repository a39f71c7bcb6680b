import hypothesis

hypothesis.settings.register_profile("untimed", deadline=None, suppress_health_check=[hypothesis.HealthCheck.too_slow])
hypothesis.settings.load_profile("untimed")


def pytest_addoption(parser):
    parser.addoption("--condor", type=int, choices=(23, 25), default=23, help="the testbed's HTCondor series")
