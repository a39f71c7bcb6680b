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
