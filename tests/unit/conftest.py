import logging
import threading

import pytest
from fuzzing import Cases
from ledgers import APEL_SITE, APRIL, HOUR
from samples import KNOBS, SITE

from condor_hooks import cli
from condor_hooks.accounting import settings
from condor_hooks.bridge.ledger import FILE, Ledger
from condor_hooks.bridge.store import Store
from condor_hooks.condor import config
from condor_hooks.provision.records import Charge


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


@pytest.fixture
def ledger(tmp_path):
    (tmp_path / "bridge").mkdir()
    return Ledger(tmp_path / "bridge" / FILE)


@pytest.fixture
def run(ledger, tmp_path, monkeypatch, capsys):
    state = Store(tmp_path / "bridge/state.sqlite")
    state.table("OLD.charge", Charge)["89abcdef"] = Charge("DEFAULT", 4, APRIL, APRIL + HOUR)
    given = {**KNOBS, "CONDOR_HOOKS_STATE_DIR": str(tmp_path), "CONDOR_IDS": "0.0", "LOG": str(tmp_path)}
    given |= {
        **APEL_SITE,
        settings.PREFIX + "APEL_DIRECTORY": str(tmp_path),
        SITE + "SLOT_ATTRS": "ApelSpecs = [HEPSPEC = 9]",
    }
    monkeypatch.setattr("condor_hooks.config.accounts.become", lambda _account: None)  # It would change pytest's umask.
    monkeypatch.setattr(config, "read", lambda: given)

    def command(*words):
        return cli.main(words), "".join(capsys.readouterr())

    command.knobs = given
    return command
