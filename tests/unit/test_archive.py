import contextlib
import io
import os
import stat
import tarfile
import tempfile
import tracemalloc
import zlib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from condor_hooks.common.errors import Damaged, Refused
from condor_hooks.protocol import archive, tar_headers
from condor_hooks.protocol.archive import Archive, Member
from condor_hooks.protocol.messages import Blob
from condor_hooks.protocol.tar_headers import FILE, FOLDER, Header

names = (
    st.binary(min_size=1, max_size=150)
    .filter(lambda name: not {*name} & {0, 47} and name not in (b".", b".."))
    .map(os.fsdecode)
)
files = st.tuples(st.binary(max_size=1500), st.integers(0, 0o777).map(lambda mode: mode | 0o400))
trees = st.dictionaries(
    names, st.recursive(files, lambda inner: st.dictionaries(names, inner, max_size=3), max_leaves=6), max_size=3
)


def plant(folder, tree):
    for name, node in tree.items():
        if isinstance(node, dict):
            (folder / name).mkdir()
            plant(folder / name, node)
        else:
            (folder / name).write_bytes(node[0])
            (folder / name).chmod(node[1])


def survey(folder):
    return {
        path.name: survey(path) if path.is_dir() else (path.read_bytes(), stat.S_IMODE(path.stat().st_mode))
        for path in folder.iterdir()
    }


@contextlib.contextmanager
def packed(tree):
    """Yields an archive of the tree, and an empty folder."""
    with tempfile.TemporaryDirectory() as source, tempfile.TemporaryDirectory() as target:
        plant(Path(source), tree)
        yield Archive(b"manifest", [member for name in tree for member in archive.walk(source, name)]), Path(target)


def extract(data, folder, blob=None, max_files=1000):
    return archive.extract(io.BytesIO(data).read, blob or Blob(len(data), zlib.crc32(data)), str(folder), max_files)


def foreign(*members):
    """Headers alone, whatever they say of their content."""
    data = b""
    for name, fields in ((archive.MANIFEST, {}), *members):
        member = tarfile.TarInfo(name)
        for field, value in fields.items():
            setattr(member, field, value)
        data += member.tobuf(tarfile.GNU_FORMAT)
    return data + bytes(2048)


@given(trees)
def test_a_tree_arrives_as_it_left(tree):
    with packed(tree) as (source, target):
        data = b"".join(source.chunks())
        assert extract(data, target, source.blob) == b"manifest"
        assert survey(target) == tree


@given(trees)
def test_the_stream_is_an_ordinary_tar_file(tree):
    with packed(tree) as (source, _), tarfile.open(fileobj=io.BytesIO(b"".join(source.chunks()))) as tar:
        assert {name for name in tar.getnames()[1:] if "/" not in name} == {*tree}


sizes = st.sampled_from([0, 1, (8 << 30) - 1, 8 << 30, 1 << 62]) | st.integers(0, 1 << 40)


@given(names | st.integers(98, 513).map("x".__mul__), st.sampled_from([FILE, FOLDER]), st.integers(0, 0o777), sizes)
def test_a_header_has_the_bytes_of_tarfile_on_which_stored_digests_rest(name, kind, mode, size):
    member, header = tarfile.TarInfo(name), Header(name, kind, mode, size)
    member.type, member.mode, member.size = kind, mode, size
    data = tar_headers.encode(header)
    assert data == member.tobuf(tarfile.GNU_FORMAT)
    assert tar_headers.decode(data[-512:], data[512:-512] or None) == header


def test_small_files_share_the_reads_of_their_archive(tmp_path):
    source, asked = Archive(b"", [Member(str(number), 0o600, 1, b"x") for number in range(500)]), []
    stream = io.BytesIO(b"".join(source.chunks()) + b"what follows")
    archive.extract(lambda size: asked.append(size) or stream.read(size), source.blob, str(tmp_path), 500)
    assert asked == [source.size] and len(os.listdir(tmp_path)) == 500


@given(trees, st.data())
def test_a_stream_resumes_at_any_offset_with_the_same_bytes_and_checksum(tree, data):
    with packed(tree) as (source, _):
        whole = b"".join(source.chunks())
        offset = data.draw(st.integers(0, len(whole)))
        assert b"".join(source.chunks(offset)) == whole[offset:]
        assert source.blob == (len(whole), zlib.crc32(whole))


def test_the_checksum_is_right_after_an_interrupted_first_pass():
    source = Archive(b"", [Member(name, 0o600, archive.CHUNK, os.urandom(archive.CHUNK)) for name in "abc"])
    first = next(source.chunks())
    whole = first[:1000] + b"".join(source.chunks(1000))
    assert source.blob == (len(whole), zlib.crc32(whole))


@given(trees, st.data(), st.booleans())
def test_any_truncation_or_change_is_damage_and_not_the_jobs_fault(tree, data, truncate):
    with packed(tree) as (source, target):
        whole = bytearray(b"".join(source.chunks()))
        place = data.draw(st.integers(0, len(whole) - 1))
        whole[place] ^= data.draw(st.integers(1, 255))
        with pytest.raises(Damaged):
            extract(bytes(whole[:place] if truncate else whole), target, source.blob)


hostile_members = st.tuples(
    st.lists(st.sampled_from(["..", ".", "", "a", "b", "x" * 200]), min_size=1, max_size=4).map("/".join),
    st.fixed_dictionaries(
        {
            "type": st.sampled_from([tarfile.REGTYPE, tarfile.DIRTYPE] * 5 + [bytes([code]) for code in b"12346SxgLK"]),
            "linkname": st.sampled_from(["", "..", "/etc/passwd"]),
            "mode": st.integers(0, 0o7777),
            "size": st.sampled_from([0, 0, 0, -1, 512, 1 << 40]),
        }
    ),
)


@given(st.lists(hostile_members, max_size=5))
def test_whatever_an_archive_holds_only_plain_files_and_folders_appear_and_only_inside(members):
    data = foreign(*members)
    with tempfile.TemporaryDirectory() as top:
        target = Path(top, "a", "b", "c", "d")
        target.mkdir(parents=True)
        with contextlib.suppress(Refused):
            extract(data, target)
        made = {path: path.lstat() for path in Path(top).rglob("*") if path not in (target, *target.parents)}
        assert all(target in path.parents for path in made)
        assert all(
            stat.S_IFMT(one.st_mode) in (stat.S_IFREG, stat.S_IFDIR) and not one.st_mode & 0o7000
            for one in made.values()
        )
        assert sum(one.st_size for one in made.values() if stat.S_ISREG(one.st_mode)) <= len(data)


@pytest.mark.parametrize(
    ("members", "reason"),
    [
        ([("a/../../b", {})], "leaves the sandbox"),
        ([("a", {"type": tarfile.SYMTYPE})], "is a link"),
        ([("a", {"type": tarfile.GNUTYPE_SPARSE})], "special file"),
        ([("a", {"size": 1 << 40})], "larger than the archive"),
        ([("a", {}), ("a", {})], "twice"),
        ([("a", {}), ("a/b", {})], "before its folder"),
        ([("x" * 256, {})], "too long"),
        ([(str(number), {}) for number in range(4)], "more than 3 files"),
    ],
)
def test_a_refusal_says_why(tmp_path, members, reason):
    with pytest.raises(Refused, match=reason) as refusal:
        extract(foreign(*members), tmp_path, max_files=3)
    assert not isinstance(refusal.value, Damaged)


def test_a_large_file_streams_in_constant_memory(tmp_path):
    with open(tmp_path / "big", "wb") as big:
        big.truncate(100 << 20)
    source = Archive(b"", archive.walk(str(tmp_path), "big"))
    (tmp_path / "out").mkdir()
    tracemalloc.start()
    try:
        with open(tmp_path / "stream", "w+b") as stream:
            stream.writelines(source.chunks())
            stream.seek(0)
            archive.extract(stream.read, source.blob, str(tmp_path / "out"), 1)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()
    assert (tmp_path / "out/big").stat().st_size == 100 << 20
