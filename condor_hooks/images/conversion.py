"""Makes a SIF file of an image, on the bridge. Nothing from the image is run.

Apptainer unpacks layers that anybody may have written, and adds files of its own among their links. So it works
under bubblewrap, with no network and none of the bridge's files but its programs.
"""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from condor_hooks.common.files import read_end, remove_tree
from condor_hooks.common.text import excerpt
from condor_hooks.images import ImageError
from condor_hooks.images.registry import OCI_MANIFEST, Descriptor, Image, Repository, digest_of

_SHOWN = (
    *("/usr", "/bin", "/sbin", "/lib", "/lib64"),
    *(f"/etc/{name}" for name in ("alternatives", "apptainer", "group", "ld.so.cache", "nsswitch.conf", "passwd")),
)
_EMPTY = ("/etc/hosts", "/etc/resolv.conf")  # Apptainer insists on reading these.
_LAYER = "application/vnd.oci.image.layer.v1.tar"
_LONGEST = 3600


def make_sif(
    repository: Repository,
    image: Image,
    architecture: str,
    apptainer: str,
    folder: Path,
    pause: Callable[[float], None],
) -> Path:
    """`folder` is empty. Jobs' sandboxes share its disk, so this takes at most half of what is free there."""
    result, floor = folder / "image.sif", shutil.disk_usage(folder).free // 2
    too_large = ImageError(f"it needs more than {floor >> 20} MiB on the bridge, which is half of its free disk")
    if image.size > floor:
        raise too_large
    deadline = time.monotonic() + _LONGEST

    def watch() -> None:
        pause(0)
        if shutil.disk_usage(folder).free < floor:
            raise too_large
        if time.monotonic() > deadline:
            raise ImageError(f"it was not fetched and converted within {_LONGEST} s")

    def download(blob: Descriptor, path: Path) -> None:
        repository.download(blob, path, watch)

    if image.config is None:
        download(image.layers[0], result)
        return result
    _write_layout(download, image.config, image.layers, folder / "layout")
    run(apptainer, ["--silent", "pull", f"--arch={architecture}", "/tmp/image.sif", "oci:/tmp/layout"], folder, watch)
    remove_tree(str(folder / "layout"))
    if result.is_symlink() or not result.is_file():
        raise ImageError("Apptainer has made no file of it")
    return result


def run(apptainer: str, arguments: Sequence[str], folder: Path, watch: Callable[[], None] = lambda: None) -> str:
    """Apptainer has `folder` as its /tmp. It is killed if `watch` raises. Returns the end of its output."""
    program = os.path.realpath(shutil.which(apptainer) or apptainer)
    prefix = os.path.dirname(os.path.dirname(program))
    installed = [os.path.join(prefix, name) for name in ("bin", "etc/apptainer", "lib", "libexec", "var/apptainer")]
    argv = ["nice", "bwrap", "--unshare-all", "--die-with-parent", "--new-session", "--proc", "/proc", "--dev", "/dev"]
    argv += [word for path in (*_SHOWN, *installed) for word in ("--ro-bind-try", path, path)]
    argv += [word for name in _EMPTY for word in ("--dev-bind", os.devnull, name)]
    argv += ["--bind", str(folder), "/tmp", "--remount-ro", "/", program, *arguments]
    path = f"{prefix}/bin:/usr/local/bin:/usr/bin:/usr/sbin:/bin"
    variables = {"PATH": path, "HOME": "/tmp", "APPTAINER_CONFIGDIR": "/tmp/config", "APPTAINER_DISABLE_CACHE": "true"}
    with tempfile.TemporaryFile(dir=folder) as log:
        with subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=variables) as process:
            try:
                while process.poll() is None:
                    watch()
                    time.sleep(0.1)
            finally:
                process.kill()
        said = excerpt(read_end(f"/proc/self/fd/{log.fileno()}", 2000), 300)
    if process.returncode:
        raise ImageError(f"Apptainer under bubblewrap has failed on the bridge: {said}")
    return said


def _write_layout(
    download: Callable[[Descriptor, Path], None], config: Descriptor, layers: Sequence[Descriptor], folder: Path
) -> None:
    """An OCI image layout. Docker's formats differ from those of OCI only in their names."""
    (folder / "blobs" / "sha256").mkdir(parents=True)

    def place(digest: str) -> Path:
        return folder / "blobs" / digest.replace(":", "/")

    def entry(media_type: str, blob: Descriptor) -> dict[str, object]:
        if not place(blob.digest).exists():
            download(blob, place(blob.digest))
        return {"mediaType": media_type, "digest": blob.digest, "size": blob.size}

    def layer(blob: Descriptor) -> dict[str, object]:
        return entry(_LAYER + "".join(f"+{kind}" for kind in ("gzip", "zstd") if blob.media_type.endswith(kind)), blob)

    parts = {"config": entry("application/vnd.oci.image.config.v1+json", config), "layers": [*map(layer, layers)]}
    document = json.dumps({"schemaVersion": 2, "mediaType": OCI_MANIFEST, **parts}).encode()
    manifest = Descriptor(OCI_MANIFEST, digest_of(document), len(document))
    place(manifest.digest).write_bytes(document)
    (folder / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": [entry(OCI_MANIFEST, manifest)]}))
    (folder / "oci-layout").write_text(json.dumps({"imageLayoutVersion": "1.0.0"}))
