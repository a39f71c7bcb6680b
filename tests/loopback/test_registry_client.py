"""What the bridge makes of a registry that misbehaves, and of manifests that anybody may have written."""

import copy
import http.server
import json
import random
import threading

import oci
import pytest

from condor_hooks.images import ImageError, references, registry


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server, name = self.server, self.path.partition("?")[0].rpartition("/")[2]
        server.seen.append((name, self.headers["Authorization"]))
        status, headers = server.answers.pop(0) if server.answers else (200, {})
        body = b'{"token": "secret"}' if name == "token" else server.store.get(name, (0, b""))[1]
        self.send_response(status if body or status != 200 else 404)
        for header in {**headers, "Content-Length": len(body)}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def serve():
    servers = []

    def serve(store, *answers):
        server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.store, server.answers, server.seen = store, [*answers], []
        server.url = f"http://127.0.0.1:{server.server_port}"
        reference = references.admit(f"docker://{server.url[7:]}/a", references.registries(server.url))
        server.repository = registry.Repository(reference, lambda seconds: None)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        servers.append(server)
        return server

    yield serve
    for server in servers:
        server.shutdown()
        server.server_close()


def test_a_busy_registry_is_asked_again_and_a_tag_without_a_digest_is_hashed(serve):
    store = oci.Store()
    digest = store.image({"a": b"a"})["digest"]
    assert serve({"latest": store[digest]}, (429, {}), (503, {})).repository.digest() == digest


def test_the_token_does_not_follow_a_redirect_to_another_server(serve, tmp_path):
    store = oci.Store()
    blob = store.add("layer", b"content")
    elsewhere, server = serve(store), serve({})
    challenge = {"WWW-Authenticate": f'Bearer realm="{server.url}/token",service="a, b"'}
    server.answers += [(401, challenge), (200, {}), (307, {"Location": f"{elsewhere.url}/{blob['digest']}"})]
    server.repository.download(registry.Descriptor(*blob.values()), tmp_path / "blob")
    assert (tmp_path / "blob").read_bytes() == b"content"
    assert (server.seen[-1][1], elsewhere.seen[-1][1]) == ("Bearer secret", None)


def test_a_token_service_that_sends_a_web_page_is_named(serve, monkeypatch):
    monkeypatch.setattr(registry, "_PATIENCE", -1)
    server = serve({"page": ("html", b"<p>Down for maintenance")})
    server.answers.append((401, {"WWW-Authenticate": f'Bearer realm="{server.url}/page"'}))
    with pytest.raises(ImageError, match="has sent no token"):
        server.repository.digest()


@pytest.mark.parametrize(("sent", "cause"), [(b"CONTENT", "something else"), (b"content!", "more than 7 bytes")])
def test_a_blob_must_be_what_its_digest_says(serve, tmp_path, monkeypatch, sent, cause):
    monkeypatch.setattr(registry, "_PATIENCE", 0)
    blob = registry.Descriptor("layer", oci.digest(b"content"), 7)
    with pytest.raises(ImageError, match=cause):
        serve({blob.digest: ("layer", sent)}).repository.download(blob, tmp_path / "blob")


def test_any_manifest_gives_an_image_with_plain_digests_or_a_reason(serve):
    store, chance = oci.Store(), random.Random(1)
    image = store.image({"a": b"a"}, {"b": b"b"})
    documents = [json.loads(store[entry["digest"]][1]) for entry in (image, store.index(image))]
    repository, outcomes = serve(store).repository, set()
    for _ in range(150):
        place = document = copy.deepcopy(chance.choice(documents))
        while isinstance(
            place[key := chance.choice([*(place if type(place) is dict else range(len(place)))])], (dict, list)
        ):
            if chance.random() < 0.3:
                break
            place = place[key]
        place[key] = chance.choice([None, -1, 1.5, True, [], {}, [[]], "", "sha256:../../x", "\0\n", [{"digest": 1}]])
        try:
            found = repository.image(store.add("manifest", document)["digest"], "amd64")
        except ImageError as error:
            assert str(error).isprintable()
            outcomes.add("refused")
        else:
            assert all(blob.digest in store and blob.size >= 0 for blob in (found.config, *found.layers))
            outcomes.add("read")
    assert outcomes == {"read", "refused"}
