"""What the commands say of a database that is damaged or missing."""

import contextlib
import os
import random
import sqlite3

import pytest
from ledgers import entry
from samples import bridge

from condor_hooks.bridge.ledger import FILE
from condor_hooks.check import FAILED, GOOD, host


def overwrite_second_page(path):
    with open(path, "r+b") as file:
        file.seek(4096)
        file.write(b"\xff" * 4096)


DAMAGES = {
    "empty": lambda path: path.write_bytes(b""),
    "text": lambda path: path.write_text("This is no database.\n" * 50),
    "truncated": lambda path: os.truncate(path, 5000),
    "schema": lambda path: path.write_bytes(path.read_bytes().replace(b"CREATE TABLE", b"CREATE \xffABLE")),
    "overwritten": overwrite_second_page,
}
READERS = [("state.sqlite", "usage"), *((FILE, words) for words in ("usage", "apel", "apel --dry-run", "logs 0.0"))]


@pytest.fixture
def databases(run, ledger, tmp_path):
    """Both databases with all that they hold in their main files, as a daemon that has stopped leaves them."""
    ledger.write([entry()])
    for name in ("state.sqlite", FILE):
        with contextlib.closing(sqlite3.connect(tmp_path / "bridge" / name)) as connection:
            connection.execute("VACUUM INTO ?", (str(tmp_path / name),))
        with contextlib.closing(sqlite3.connect(tmp_path / name)) as copy:
            copy.execute("PRAGMA journal_mode = WAL")
        for path in (tmp_path / "bridge").glob(f"{name}*"):
            path.unlink()
        (tmp_path / name).rename(tmp_path / "bridge" / name)
    return tmp_path / "bridge"


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize(("name", "words"), READERS)
def test_a_damaged_database_gets_one_line_and_is_left_as_it_is(run, databases, name, words, damage):
    DAMAGES[damage](databases / name)
    before = (databases / name).read_bytes()
    code, output = run(*words.split())
    assert (code, output.count("\n")) == (1, 1) and f"{databases / name} is damaged" in output
    assert (databases / name).read_bytes() == before


@pytest.mark.parametrize("damage", [{"identity": "{"}, {"steps": '{"sent": 1e99}'}, {"cpus": "x"}, {"host": None}])
@pytest.mark.parametrize("words", ["usage", "apel", "logs 0.0"])
def test_a_damaged_row_of_the_ledger_gets_one_line(run, ledger, words, damage):
    ledger.write([entry(**damage)])
    code, output = run(*words.split())
    assert (code, output.count("\n")) == (1, 1) and "is damaged (the attempt '0000" in output


@pytest.mark.parametrize("kind", ["folder", "pipe", "device"])
@pytest.mark.parametrize(("name", "words"), READERS)
def test_a_database_that_is_no_file_gets_one_line(run, databases, name, words, kind):
    (databases / name).unlink()
    {"folder": os.mkdir, "pipe": os.mkfifo, "device": lambda path: path.symlink_to("/dev/zero")}[kind](databases / name)
    code, output = run(*words.split())
    assert (code, output.count("\n")) == (1, 1) and f"{databases / name} is damaged (it is no file)" in output


@pytest.mark.parametrize(
    "change", ["kind = NULL", "kind = X'ff'", "key = NULL", "body = 7", "body = replace(body, '.0}', 'e8}')"]
)
def test_a_damaged_row_of_the_store_gets_one_line(run, databases, tmp_path, change):
    with contextlib.closing(sqlite3.connect(databases / "state.sqlite")) as connection, connection:
        connection.execute(f"UPDATE records SET {change}")
    code, output = run("usage")
    assert (code, output.count("\n")) == (1, 1) and "state.sqlite is damaged" in output


@pytest.mark.parametrize("name", ["state.sqlite", FILE])
def test_no_changed_byte_of_a_database_gives_a_traceback(run, databases, name):
    whole, chance = (databases / name).read_bytes(), random.Random(1)
    for place in chance.sample([place for place, byte in enumerate(whole) if byte], 40):
        for path in databases.glob(f"{name}*"):
            path.unlink()
        (databases / name).write_bytes(whole[:place] + bytes([chance.randrange(256)]) + whole[place + 1 :])
        for words in (words for file, words in READERS if file == name and words != "apel"):
            code, output = run(*words.split())
            assert code == 0 or output.count("\n") == 1, (place, words, output)


@pytest.mark.parametrize(("name", "words"), [*READERS, (FILE, "trace MN --token /dev/null")])
def test_a_missing_database_gets_one_line_and_is_not_made(run, databases, name, words):
    (databases / name).unlink()
    code, output = run(*words.split())
    assert (code, output.count("\n")) == (1, 1) and f"there is no {databases / name}" in output
    assert not [*databases.glob(f"{name}*")]


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("name", ["state.sqlite", FILE])
def test_check_finds_a_damaged_database(databases, tmp_path, name, damage):
    def findings():
        return [*host.databases(bridge({"CONDOR_HOOKS_STATE_DIR": str(tmp_path)}))]

    assert [finding.verdict for finding in findings()] == [GOOD]
    DAMAGES[damage](databases / name)
    (finding,) = findings()
    assert finding.verdict == FAILED and f"{databases / name} is damaged" in finding.text


def test_check_makes_no_database(tmp_path):
    (tmp_path / "bridge").mkdir()
    (finding,) = host.databases(bridge({"CONDOR_HOOKS_STATE_DIR": str(tmp_path)}))
    assert finding.verdict == GOOD and not [*(tmp_path / "bridge").iterdir()]
