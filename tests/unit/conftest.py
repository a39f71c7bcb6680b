import logging
import threading

import pytest
from fuzzing import Cases


@pytest.fixture
def cases(request, monkeypatch):
    """The cases of a fuzzed test. No thread may die of one, and none may log an error or forge a line of the log."""

    class Watcher(logging.Handler):
        def emit(self, record):
            text = record.getMessage()
            if record.levelno >= logging.ERROR or not text.isprintable() or len(text) > 2000:
                faults.append((cases.number, self.format(record)[-3000:]))

    option, faults, logger = request.config.getoption, [], logging.getLogger("condor_hooks")
    cases = Cases(option("--fuzz-from"), option("--fuzz-seconds") or request.param)
    monkeypatch.setattr(threading, "excepthook", lambda death: faults.append((cases.number, repr(death.exc_value))))
    monkeypatch.setattr(logger, "handlers", [Watcher()])
    monkeypatch.setattr(logger, "propagate", False)
    request.addfinalizer(lambda: logger.setLevel(logging.NOTSET))
    logger.setLevel(logging.INFO)
    yield cases
    print(f"The last case was number {cases.number}.")
    assert faults[:3] == []
