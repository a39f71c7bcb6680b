import pytest
from hypothesis import given
from hypothesis import strategies as st

from condor_hooks.common.errors import Error
from condor_hooks.common.text import bytes_of
from condor_hooks.condor import jobad
from condor_hooks.condor.jobad import Ad


@given(st.lists(st.text()))
def test_any_quoted_words_are_split_as_they_were(words):
    assert jobad.split_words(" ".join("'" + word.replace("'", "''") + "'" for word in words)) == words


def test_an_unbalanced_quote_is_refused():
    with pytest.raises(Error, match="Unbalanced quote"):
        jobad.split_words("a 'b")


def test_bytes_that_are_not_utf8_pass_through_an_ad():
    (word,) = jobad.arguments(Ad(b'Arguments = "caf\xe9\xc3\xa9\xc2\xa0\\x"\n'))
    assert bytes_of(word) == b"caf\xe9\xc3\xa9\xc2\xa0\\x"


def test_an_environment_entry_without_a_value_is_refused():
    with pytest.raises(Error, match="'LONELY'"):
        jobad.environment(Ad(b'Environment = "A=1 LONELY"\n'))


@pytest.mark.parametrize(
    ("expression", "is_constant"),
    [("1024", True), ("2 * 1024", True), ("DiskUsage", False), ("MAX({1024, (DiskUsage + 1) * 1.25})", False)],
)
def test_a_request_is_the_users_own_unless_it_follows_another_attribute(expression, is_constant):
    job = jobad.Ad(f"DiskUsage = 5\nRequestDisk = {expression}".encode())
    assert (job.is_constant("RequestDisk"), job.is_constant("Absent")) == (is_constant, False)
