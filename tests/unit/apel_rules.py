"""What an APEL 2.5 server demands of a message. No package has its parser, so these rules follow its source.

They are from apel/db/loader/record_factory.py, apel/db/records/record.py and job.py, and schemas/server.sql.
"""

import time

MANDATORY = {"Site", "LocalJobId", "WallDuration", "CpuDuration", "StartTime", "EndTime"}
INTEGERS = {"WallDuration", "CpuDuration", "Processors", "NodeCount", "MemoryReal", "MemoryVirtual"}
LENGTHS = {
    **dict.fromkeys(("Site", "SubmitHost", "MachineName", "LocalJobId", "LocalUserId", "GlobalUserName"), 255),
    **dict.fromkeys(("FQAN", "VO", "VOGroup", "VORole"), 255),
    "Queue": 100,
    "InfrastructureDescription": 100,
    "InfrastructureType": 20,
    "ServiceLevelType": 50,
}


def parse(message):
    """The records, each as a dict. An assertion fails for a message that the server would reject."""
    header, *lines = message.strip().splitlines()
    assert header == "APEL-individual-job-message: v0.3"
    return [_record(text) for text in "\n".join(lines).split("%%") if text.strip()]


def _record(text):
    pairs = [line.split(":", 1) for line in text.strip().splitlines()]
    assert all(len(pair) == 2 for pair in pairs), text
    record = {key.strip(): value.strip() for key, value in pairs}
    assert record.keys() <= {*MANDATORY, *INTEGERS, *LENGTHS, "ServiceLevel"}
    assert all(record.get(key, "").lower() not in ("", "none", "null") for key in MANDATORY), record
    assert all(0 <= int(record[key]) < 2**31 for key in INTEGERS & record.keys()), record
    assert all(len(record[key]) <= LENGTHS[key] for key in LENGTHS.keys() & record.keys()), record
    assert int(record["StartTime"]) <= int(record["EndTime"]) <= time.time() + 2 * 86400
    # A record without a score passes the first check as "custom", which the second check refuses.
    assert record.get("ServiceLevelType", "").lower() in ("si2k", "hepspec", "hepscore23"), record
    assert 0 < float(record["ServiceLevel"]) < 10**7
    return record
