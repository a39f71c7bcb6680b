"""Container images as a registry holds them."""

import gzip
import hashlib
import io
import json
import tarfile

OCI = {
    "index": "application/vnd.oci.image.index.v1+json",
    "manifest": "application/vnd.oci.image.manifest.v1+json",
    "config": "application/vnd.oci.image.config.v1+json",
    "layer": "application/vnd.oci.image.layer.v1.tar+gzip",
}
DOCKER = {
    "index": "application/vnd.docker.distribution.manifest.list.v2+json",
    "manifest": "application/vnd.docker.distribution.manifest.v2+json",
    "config": "application/vnd.docker.container.image.v1+json",
    "layer": "application/vnd.docker.image.rootfs.diff.tar.gzip",
}


class Link(str):
    """In place of a file's content."""


def digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def layer(files):
    """A name that ends in a slash is a folder."""
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.mode = 0o755
            if isinstance(content, Link):
                entry.type, entry.linkname = tarfile.SYMTYPE, content
            elif name.endswith("/"):
                entry.type = tarfile.DIRTYPE
            else:
                entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content) if entry.size else None)
    return stream.getvalue()


class Store(dict):
    """Each digest's media type and bytes, in an order in which they can be pushed."""

    def add(self, media_type, content):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self[digest(data)] = media_type, data
        return {"mediaType": media_type, "digest": digest(data), "size": len(data)}

    def image(self, *layers, architecture="amd64", types=OCI, **config):
        platform, tars = {"os": "linux", "architecture": architecture}, [*map(layer, layers)]
        rootfs = {"type": "layers", "diff_ids": [*map(digest, tars)]}
        parts = {
            "config": self.add(types["config"], {**platform, "config": config, "rootfs": rootfs}),
            "layers": [self.add(types["layer"], gzip.compress(tar, 1, mtime=0)) for tar in tars],
        }
        return {**self._document(types["manifest"], parts), "platform": platform}

    def index(self, *images, types=OCI):
        return self._document(types["index"], {"manifests": images})

    def _document(self, media_type, parts):
        return self.add(media_type, {"schemaVersion": 2, "mediaType": media_type, **parts})
