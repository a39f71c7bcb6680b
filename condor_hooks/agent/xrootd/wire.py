"""The numbers and layouts of the xroot protocol, version 4, as far as the endpoint speaks it."""

import errno
import struct

from condor_hooks.common.text import bytes_of

VERSION, DATA_SERVER = 0x400, 1
HANDSHAKE = struct.pack("!5i", 0, 0, 0, 4, 2012)
REQUEST, RESPONSE = struct.Struct("!2sH16sI"), struct.Struct("!2sHI")  # Each ends with the length of what follows.
RANGE = struct.Struct("!IQI")  # A handle, an offset and a length.
VECTOR_ITEM = struct.Struct("!IIQ")  # A handle, a length and an offset.
MAX_VECTOR_ITEMS, MAX_VECTOR_ITEM = 1024, 2097136

QUERY, CLOSE, PROTOCOL, LOGIN, OPEN, PING, READ = 3001, 3003, 3006, 3007, 3010, 3011, 3013
SYNC, STAT, SET, WRITE, END_SESSION, READ_VECTOR, LOCATE = 3016, 3017, 3018, 3019, 3023, 3025, 3027
OK, ERROR, WAIT = 0, 4003, 4005

QUERY_CHECKSUM, QUERY_CONFIGURATION = 3, 7
OPEN_REPLACE, OPEN_NEW, OPEN_REFRESH, OPEN_WITH_STATUS = 0x2, 0x8, 0x80, 0x400
OPEN_TO_CHANGE = 0x20 | 0x200 | 0x8000  # To update, to append, or only to write.
STAT_FILESYSTEM = 1

_IS_FOLDER, _READABLE = 0x2 | 0x1, 0x10
_FILESYSTEM_ERROR = 3005
_ERRORS = {
    errno.EINVAL: 3000,
    errno.ENAMETOOLONG: 3002,
    errno.EBADF: 3004,
    errno.EIO: 3007,
    errno.ENOSPC: 3009,
    errno.EACCES: 3010,
    errno.ENOENT: 3011,
    errno.ENOTDIR: 3011,
    errno.ENOTSUP: 3013,
    errno.EHOSTUNREACH: 3014,
    errno.EISDIR: 3016,
    errno.EEXIST: 3018,
    errno.EDQUOT: 3021,
}


def text(words: str) -> bytes:
    return bytes_of(words) + b"\0"


def error(problem: OSError) -> bytes:
    number = _ERRORS.get(problem.errno or 0, _FILESYSTEM_ERROR)
    return struct.pack("!I", number) + text((problem.strerror or str(problem))[:1000])


def status(size: int, is_folder: bool, changed: int) -> bytes:
    return text("0 %d %d %d" % (size, _READABLE | _IS_FOLDER * is_folder, changed))
