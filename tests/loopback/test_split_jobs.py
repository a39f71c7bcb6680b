"""What a job on a split slot gets, and what the hook tells the starter of it."""

from jobs import HELD


def test_a_job_has_its_input_and_returns_its_output_and_exit_code(bridge):
    job = bridge.start().submit("tr a-z A-Z <in >made; echo $NODE; echo e >&2; exit 3", files={"in": "text"}).wait()
    assert (job.read("made"), job.read(), job.read("err")) == ("TEXT", "cn1\n", "e\n")
    assert (job.result["ExitBySignal"], job.result["ExitCode"]) == (False, 3)


def test_urls_are_fetched_from_the_sites_storage_and_stored_there(bridge):
    bridge.start(**bridge.storage_knobs)
    (bridge.storage / "in").write_text("text")
    urls = {"TransferInput": f"{bridge.storage_url}/in", "TransferOutputRemaps": f"made = {bridge.storage_url}/made"}
    bridge.submit("tr a-z A-Z <in >made", **urls).wait()
    assert (bridge.storage / "made").read_text() == "TEXT"
    missing = bridge.submit("true", TransferInput=f"{bridge.storage_url}/absent").wait(HELD)
    assert "No such file" in missing.hold_reason
