"""What a node finds out about itself."""

from condor_hooks.agent import description
from condor_hooks.common.files import read_end


def test_the_processors_flags_are_whole_when_cpuinfo_is_cut_short(tmp_path, monkeypatch):
    cpuinfo = "processor : 0\nflags : sse4_2 avx avx2\n\nprocessor : 1\nflags : sse4_2 a"
    monkeypatch.setattr(description, "read_end", lambda path: cpuinfo if "cpuinfo" in path else read_end(path))
    assert description.describe(str(tmp_path), False).cpu_flags == ["sse4_2", "avx", "avx2"]
