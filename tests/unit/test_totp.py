import base64

import pytest

from condor_hooks.common.errors import Error
from condor_hooks.ssh import totp

SECRET = base64.b32encode(b"12345678901234567890").decode()  # of RFC 6238's examples


@pytest.mark.parametrize(
    "text",
    [
        f"{SECRET}\n",
        f"\ufeff{SECRET[:4]} {SECRET[4:].lower()}\r\n",
        f"otpauth://totp/HPC:grid01?secret={SECRET}&issuer=HPC\n",
    ],
)
def test_a_secret_is_read_as_people_store_it(tmp_path, text):
    (tmp_path / "secret").write_text(text)
    assert totp.read(str(tmp_path / "secret")).at(1111111109) == "081804"


@pytest.mark.parametrize("text", ["", "not base32!", f"otpauth://hotp/x?secret={SECRET}&counter=1", "https://x"])
def test_a_wrong_secret_is_refused_and_not_shown(tmp_path, text):
    (tmp_path / "secret").write_text(text)
    with pytest.raises(Error, match="holds neither") as refusal:
        totp.read(str(tmp_path / "secret"))
    assert SECRET not in str(refusal.value)


def test_no_code_is_given_twice_or_as_it_expires(tmp_path, monkeypatch):
    (tmp_path / "secret").write_text(SECRET)
    generator, waits = totp.read(str(tmp_path / "secret")), []
    monkeypatch.setattr(totp.time, "sleep", waits.append)

    def code(now):
        monkeypatch.setattr(totp.time, "time", lambda: now)
        return totp.next_code(generator, tmp_path / "used")

    assert [code(3005), code(3010), code(3089)] == [generator.at(3000), generator.at(3030), generator.at(3090)]
    assert waits == [0, 20, 1]
