"""Time-based one-time passwords. ssh runs this module to answer a prompt.

usage: totp.py SECRET_FILE USED_FILE
"""

from __future__ import annotations

import contextlib
import os
import re
import sys
import time
from pathlib import Path

import pyotp

from condor_hooks.common import inputs
from condor_hooks.common.errors import Error

_LAST_SECONDS = 2  # of a code's life, in which it might arrive too late


def read(path: str) -> pyotp.TOTP:
    """The file holds the secret in base32, or the otpauth:// address of the site's QR code."""
    try:
        text = inputs.read_text(path).strip()
        generator = pyotp.parse_uri(text) if "://" in text else pyotp.TOTP(re.sub(r"[\s-]", "", text))
        if not isinstance(generator, pyotp.TOTP) or not generator.byte_secret():
            raise ValueError
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
    except ValueError:
        raise Error(f"{path} holds neither a base32 secret nor an otpauth://totp address") from None
    return generator


def next_code(generator: pyotp.TOTP, used: Path) -> str:
    """Wait for a code that has not been given, since a server refuses one that it has seen.

    The time of the file `used` is when the last was given.
    """
    period, earliest = generator.interval, time.time()
    with contextlib.suppress(FileNotFoundError):
        earliest = max(earliest, (min(used.stat().st_mtime, earliest) // period + 1) * period)
    if period - earliest % period < min(_LAST_SECONDS, period / 4):
        earliest += period - earliest % period
    time.sleep(max(0.0, earliest - time.time()))
    used.touch()
    os.utime(used, (earliest, earliest))
    return generator.generate_otp(int(earliest // period))


if __name__ == "__main__":
    print(next_code(read(sys.argv[1]), Path(sys.argv[2])))
