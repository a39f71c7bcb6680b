import contextlib
import json
import zlib
from typing import Union, get_args, get_origin

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from samples import NODE

from condor_hooks.common import codec
from condor_hooks.common.errors import Damaged, Refused
from condor_hooks.common.text import bytes_of, text_of
from condor_hooks.protocol import layout
from condor_hooks.protocol.capabilities import AgentInfo
from condor_hooks.protocol.gpus import Device, Survey
from condor_hooks.protocol.life_cycle import Exit, HoldCode
from condor_hooks.protocol.messages import (
    Blob,
    Checkpoint,
    Chirp,
    ConnectedJob,
    Ending,
    Outcome,
    OutputFile,
    Progress,
    Report,
    Resources,
    SelfTestResult,
    StartdLoad,
    Tail,
    TransferRequest,
    Usage,
)

numbers = st.integers(0, 2**62)
seconds = st.floats(0, 1e9)
texts = st.binary(max_size=20).map(text_of)
parcels = st.lists(st.builds(OutputFile, texts, texts, numbers, texts), max_size=2)
progresses = st.builds(
    Progress,
    st.builds(Usage, st.floats(0, 1e9), st.floats(0, 1e9), numbers, numbers, st.none() | st.floats(0, 8)),
    st.none() | st.builds(Tail, numbers, texts),
    st.none(),
    st.none() | st.dictionaries(texts, st.builds(Chirp, texts, st.booleans()), max_size=3),
    st.none()
    | st.builds(
        Outcome,
        texts,
        numbers,
        texts,
        st.floats(0, 1e9),
        st.none() | st.builds(Blob, numbers, numbers),
        st.none() | texts,
        st.none() | st.builds(HoldCode, numbers, numbers),
        st.none() | st.dictionaries(texts, st.builds(Exit, texts, numbers), max_size=2),
    ),
    st.none()
    | st.dictionaries(texts, st.builds(TransferRequest, texts, texts, parcels, st.none() | texts), max_size=2),
    st.none() | st.dictionaries(texts, seconds, max_size=2),
    st.none() | st.lists(st.builds(Checkpoint, numbers, numbers, st.builds(Blob, numbers, numbers)), max_size=2),
    st.none() | numbers,
    st.none() | st.lists(texts, max_size=2),
    st.none() | st.lists(texts, max_size=2),
    st.none() | seconds,
)
endings = st.dictionaries(texts, st.builds(Ending, texts, st.just(Outcome("exited"))), max_size=2)
claim = st.builds(ConnectedJob, texts, st.just({"Owner": "é"}), numbers, seconds, seconds, st.just(Usage()), st.none())
claims = st.none() | st.dictionaries(texts, claim, max_size=2)
resources = st.builds(Resources, numbers, numbers, numbers)
loads = st.none() | st.builds(StartdLoad, resources, seconds, st.booleans(), endings, claims)
attempts = st.dictionaries(texts, progresses, max_size=3)
services = st.none() | st.dictionaries(texts, texts, max_size=2)
surveys = st.none() | st.builds(Survey, st.lists(texts.map(Device), max_size=2), numbers, texts, texts, st.none())
agents = st.none() | st.builds(AgentInfo, texts, st.lists(texts, max_size=2))
node_fields = (texts, st.booleans(), seconds, seconds, loads, services, surveys, agents, st.none() | texts)
reports = st.builds(Report, st.just(NODE), numbers, attempts, *node_fields)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["usage", "size", "x"]), inner, max_size=3)
    ),
)


def sealed(body):
    return b"condor-hooks 1 %d %08x\n" % (len(body), zlib.crc32(body)) + body


@given(reports)
def test_a_report_reads_back_as_written(report):
    assert codec.unseal(Report, codec.seal(report)) == report


@given(reports, st.data())
def test_a_truncated_file_is_damaged(report, data):
    whole = codec.seal(report)
    with pytest.raises(Damaged):
        codec.unseal(Report, whole[: data.draw(st.integers(0, len(whole) - 1))])


@given(reports, st.data())
def test_a_file_with_any_byte_changed_is_refused(report, data):
    whole = bytearray(codec.seal(report))
    whole[data.draw(st.integers(0, len(whole) - 1))] ^= data.draw(st.integers(1, 255))
    with pytest.raises(Refused):
        codec.unseal(Report, bytes(whole))


@given(reports, st.sampled_from(Report._fields), json_values)
@example(Report(NODE, 0, {}, self_test=SelfTestResult("key", "", True)), "self_test", None)
def test_any_value_in_any_field_is_refused_or_has_the_declared_type(report, field, value):
    body = json.dumps({**json.loads(codec.dumps(report)), field: value}).encode()
    with contextlib.suppress(Refused):
        read = codec.unseal(Report, sealed(body))
        declared = Report.__annotations__[field]
        choices = get_args(declared) if get_origin(declared) is Union else [declared]
        assert type(getattr(read, field)) in [get_origin(choice) or choice for choice in choices]
        assert all(type(progress) is Progress for progress in read.attempts.values())


@given(st.binary())
def test_arbitrary_bytes_are_refused(body):
    with pytest.raises(Refused):
        codec.unseal(Report, sealed(body))


def test_a_whole_number_where_a_float_is_declared_is_read_as_a_float():
    assert repr(codec.loads(Usage, b'{"user_cpu": 3}').user_cpu) == "3.0"


@pytest.mark.parametrize("value", ["-1", "NaN", "Infinity", "1e300", "true", '"1"', "9" * 5000])
def test_impossible_numbers_are_refused(value):
    with pytest.raises(Refused):
        codec.loads(Usage, b'{"user_cpu": %s}' % value.encode())


def test_a_field_that_an_older_writer_lacks_gets_its_default():
    assert codec.loads(Outcome, b'{"kind": "exited"}') == Outcome("exited", 0, "", 0.0, None)


@given(st.binary())
def test_any_file_name_survives_as_text(name):
    assert bytes_of(codec.loads(Outcome, codec.dumps(Outcome(text_of(name)))).kind) == name


@pytest.mark.parametrize(
    "name", ["0123abcd.cn1.1.partial", "0123abcd...1", "0123abcd.a b.1", "0123abcd.cn1.1\n", "x.cn1.1"]
)
def test_only_well_formed_names_are_reports(name):
    assert layout.parse_report_name("0123abcd.cn1.17") == (("0123abcd", "cn1"), 17)
    assert layout.parse_report_name(name) is None


def test_an_unused_optional_field_is_left_out_for_readers_that_do_not_know_it():
    assert json.loads(codec.dumps(Outcome("exited"))) == {"kind": "exited", "code": 0, "reason": "", "seconds": 0}


LATER = b'{"usage": {"watts": 3, "disk_kb": 7}, "stages": {"0": {"url": "", "algorithm": "", "parcels": [], "x": []}}}'


def test_an_unknown_field_is_refused_by_default():
    with pytest.raises(Refused, match=r"Progress\.usage has the unknown field 'watts'"):
        codec.loads(Progress, LATER)


def test_a_reader_that_asks_for_the_unknown_fields_gets_their_names_and_all_the_rest():
    unknown = []
    progress = codec.unseal(Progress, sealed(LATER), unknown)
    assert progress == Progress(Usage(disk_kb=7), stages={"0": TransferRequest("", "", [])})
    assert unknown == ["Progress.usage.watts", "Progress.stages.x"]


def test_a_reader_that_tolerates_unknown_fields_still_refuses_a_wrong_type():
    with pytest.raises(Refused, match=r"Usage\.disk_kb has the wrong type"):
        codec.loads(Usage, b'{"watts": 3, "disk_kb": "7"}', [])


def test_a_record_file_reads_back_and_has_the_given_mode(tmp_path):
    codec.write(tmp_path / "record", Blob(1, 2), 0o400)
    assert codec.read(Blob, tmp_path / "record") == Blob(1, 2)
    assert (tmp_path / "record").stat().st_mode & 0o777 == 0o400
