"""The limits on what a job may ask with condor_chirp. The node and the bridge both apply them."""

import fnmatch
import re
from typing import List, Optional

# These are the starter's own limits on delayed updates.
MAX_ATTRIBUTES = 100
MAX_EXPRESSION = 993

NOT_AUTHENTICATED, NOT_AUTHORIZED, DOES_NOT_EXIST, TOO_BIG = b"-1\n", b"-2\n", b"-3\n", b"-5\n"
INVALID, BAD_DESCRIPTOR, OFFLINE = b"-8\n", b"-12\n", b"-17\n"

# The messages on a stream of the kind CHIRP, each of which is answered with a REQUEST that has the starter's answer.
# The first has a request's line and its data. The others have an offset, as a line, and what the job wrote there.
REQUEST, STDOUT, STDERR = range(3)
MAX_LINE = 4000  # The starter has room for this and a folder.
MAX_DATA = 8 << 20
MAX_MESSAGE = MAX_LINE + MAX_DATA + 1

# The requests that pass to the starter, with a letter for each argument: text, a number, a descriptor, the length
# of the answer, or the size of the data that follows.
FILE_REQUESTS = {
    **dict.fromkeys(("getdir", "getlongdir", "lstat", "rmall", "rmdir", "stat", "statfs", "unlink"), "t"),
    **dict.fromkeys(("link", "rename", "symlink"), "tt"),
    **dict.fromkeys(("access", "chmod", "mkdir", "truncate"), "tn"),
    **dict.fromkeys(("chown", "lchown", "utime"), "tnn"),
    **dict.fromkeys(("readlink", "whoareyou"), "tl"),
    **dict.fromkeys(("close", "fstat", "fstatfs", "fsync"), "d"),
    **dict.fromkeys(("fchmod", "ftruncate"), "dn"),
    **dict.fromkeys(("fchown", "lseek"), "dnn"),
    "open": "ttn",
    "whoami": "l",
    "read": "dl",
    "pread": "dln",
    "sread": "dlnnn",
    "write": "ds",
    "pwrite": "dsn",
    "swrite": "dsnnn",
}
JOB_REQUESTS = {"get_job_attr": "t", "set_job_attr": "tt", "ulog": "t", "version": ""}


def is_allowed(name: str, patterns: List[str]) -> bool:
    plain = re.match(r"[A-Za-z_][A-Za-z0-9_]{0,127}\Z", name) is not None
    return plain and any(fnmatch.fnmatchcase(name.lower(), pattern.lower()) for pattern in patterns)


def split(line: str) -> List[str]:
    return [re.sub(r"\\(.)", r"\1", word) for word in re.findall(r"(?a)(?:\\.|[^\\\s])+", line)]


def join(words: List[str]) -> str:
    return " ".join(re.sub(r"(?a)([\\\s])", r"\\\1", word) for word in words)


def data_size(words: List[str]) -> Optional[int]:
    """How many bytes follow a request, or None if it is not one of those above with the right arguments."""
    letters = {**FILE_REQUESTS, **JOB_REQUESTS}.get(words[0]) if words else None
    if letters is None or len(letters) != len(words) - 1:
        return None
    for letter, word in zip(letters, words[1:]):
        if not re.match(r"[^\0\r\n]+\Z" if letter == "t" else r"-?[0-9]{1,10}\Z", word):
            return None
        if letter != "t" and not (-(2**31) if letter == "n" else 0) <= int(word) < 2**31:
            return None
    return int(words[1 + letters.index("s")]) if "s" in letters else 0
