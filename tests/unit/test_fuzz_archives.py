"""Output archives and their manifests, as the hook lets them into a sandbox."""

import io
import stat
import tarfile
import zlib
from pathlib import Path

from fuzzing import encoded, fuzzed, survey
from test_hook import resolve

from condor_hooks.common.errors import Damaged, Refused
from condor_hooks.common.files import remove_tree
from condor_hooks.hook.sandbox import Sandbox
from condor_hooks.protocol.archive import MANIFEST
from condor_hooks.protocol.messages import RESERVED, Blob, Changes, OutputFile, TransferRequest

CHANGES = Changes(["input"], {"0": TransferRequest("", "adler32", [OutputFile("out", "scp://h/out", 1, "1")])})
DEEP = ["/".join(["\U0001f600" * 63] * depth) + "/" for depth in range(1, 20)]
TREES = [["out"], ["folder/", "folder/inner/", "folder/inner/file", "folder/" + "x" * 200], ["input/"], DEEP]
KEPT = ("proxy", ".job.ad", ".job.ad.out")
_SIZE, _CHECKSUM = slice(124, 136), slice(148, 156)


def header(case, name, kind, size, mode):
    """With a right checksum, whatever else is wrong."""
    member = tarfile.TarInfo()
    member.type, member.size, member.mode, member.linkname = kind, size, mode, case.choice(["", "../outside"])
    block = bytearray(member.tobuf(tarfile.GNU_FORMAT))
    block[:100] = name[:100].ljust(100, b"\0")
    if case.sometimes(0.2):
        block[_SIZE] = case.choice([b"\x80" + b"\xff" * 11, b"\xff" * 12, b"77777777777\0", b"-1".ljust(12), bytes(12)])
    if case.sometimes(0.2):
        block = bytearray(case.garble(block).ljust(512, b"\0")[:512])
    block[_CHECKSUM] = b" " * 8
    block[_CHECKSUM] = b"%06o\0 " % sum(block)
    return bytes(block)


def member(case, name, content):
    kind = tarfile.DIRTYPE if name.endswith("/") else tarfile.REGTYPE
    kind = case.choice([bytes([code]) for code in b"\x0001234567SxgLK"]) if case.sometimes(0.3) else kind
    name, parts = encoded(case.near(name) if case.random() < 0.5 else name), []
    if len(name) > 100:
        parts += [header(case, b"././@LongLink", tarfile.GNUTYPE_LONGNAME, len(name), 0), name]
    parts += [header(case, name, kind, len(content), case.randrange(0o10000)), content]
    return b"".join(part + bytes(-len(part) % 512) for part in parts)


@fuzzed
def test_an_output_is_refused_or_adds_only_plain_files_of_its_own_size_to_its_sandbox(cases, tmp_path):
    cases.words += ["outside", str(tmp_path / "outside"), "input", "folder", *KEPT, *RESERVED]
    job, sandbox = resolve()._replace(credentials=["proxy"]), tmp_path / "sandbox"
    (tmp_path / "outside").write_text("outside")
    outside = survey(tmp_path)
    for case in cases:
        remove_tree(str(sandbox))
        sandbox.mkdir()
        for name in ("input", *KEPT):
            (sandbox / name).write_text(name)
        before = survey(sandbox)
        data = member(case, MANIFEST, case.sealed(CHANGES))
        for name in (name for tree in case.choices(TREES, [4, 4, 2, 1], k=case.randint(1, 2)) for name in tree):
            data += member(case, name, b"" if name.endswith("/") else case.randbytes(case.choice([0, 1, 512, 3000])))
        data += bytes(1024)
        data = case.garble(data) if case.sometimes(0.3) else data
        blob = Blob(len(data), zlib.crc32(data))
        data = case.garble(data) if case.random() < 0.1 else data
        try:
            Sandbox(str(sandbox)).accept_output(job, io.BytesIO(data).read, blob)
        except Refused as error:
            cases.reach(Damaged if isinstance(error, Damaged) else Refused)
            assert str(error).isprintable() and len(str(error)) < 2000
            assert survey(sandbox) == before
        else:
            cases.reach("accepted")
            after = survey(sandbox)
            assert all(after.get(str(sandbox / name)) == before[str(sandbox / name)] for name in KEPT)
            assert all(mode & ~0o777 in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK) for mode, _ in after.values())
            for target in (Path(path).resolve() for path, (mode, _) in after.items() if stat.S_ISLNK(mode)):
                assert target.parent == sandbox and Sandbox.is_own(target.name) and not [*target.iterdir()]
            assert sum(len(content) for _, content in after.values()) <= blob.size
        assert survey(tmp_path, without=sandbox) == outside
    cases.expect("accepted", Refused, Damaged)
