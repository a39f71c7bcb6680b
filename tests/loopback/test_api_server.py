"""Answers that the testbed's real API server cannot be made to give. A small HTTP server gives them in turn."""

import http.server
import json
import threading
from pathlib import Path

import pytest
import yaml

from condor_hooks.backends.kubernetes import Cluster
from condor_hooks.backends.kubernetes.api import Api
from condor_hooks.backends.kubernetes.backend import PERMISSIONS
from condor_hooks.ssh import LinkDown


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        status, body, headers = self.server.answers.pop(0)
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode() if isinstance(body, str) else json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path):
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as served:
        served.asked, served.answers = [], []
        kubeconfig = {
            "current-context": "c",
            "clusters": [{"name": "c", "cluster": {"server": f"http://127.0.0.1:{served.server_port}"}}],
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "c", "namespace": "own"}}],
            "users": [{"name": "c", "user": {"token": "secret"}}],
        }
        (tmp_path / "config").write_text(json.dumps(kubeconfig))
        served.api = Api(Cluster(str(tmp_path / "config"), "", 60, 1 << 20))
        threading.Thread(target=served.serve_forever, args=(0.01,), daemon=True).start()
        yield served
        served.shutdown()


def page(items, token=""):
    return 200, {"items": items, "metadata": {"continue": token}}, {}


def test_a_list_whose_version_expires_between_pages_begins_again(server):
    server.answers += [page([1], "a"), (410, {"message": "too old"}, {}), page([2], "b"), page([], "c"), page([3])]
    assert server.api.list("pods", "x=y") == [2, 3]
    assert server.asked[-1] == "/api/v1/namespaces/own/pods?labelSelector=x%3Dy&limit=200&continue=c"


@pytest.mark.parametrize(
    "answer", [(404, "no such backend", {}), (503, {"message": "etcd is away"}, {}), (302, "", {})]
)
def test_what_is_not_the_api_servers_own_refusal_proves_no_absence(server, answer):
    server.answers += [answer, (404, {"message": "not found"}, {})]
    with pytest.raises(LinkDown, match=str(answer[0])):
        server.api.get("pods/a")
    assert server.api.get("pods/a") is None


@pytest.mark.parametrize("body", ["<html>Please log in</html>", "", [], {"login": "needed"}])
def test_a_proxys_own_page_is_no_list(server, body):
    server.answers.append((200, body, {}))
    with pytest.raises(LinkDown, match="other than an API server"):
        server.api.list("pods", "x=y")


def test_nothing_is_sent_for_as_long_as_retry_after_says(server):
    server.answers.append((429, "", {"Retry-After": "200"}))
    for _ in range(2):
        with pytest.raises(LinkDown, match="too many requests"):
            server.api.get("pods/a")
    assert len(server.asked) == 1


@pytest.mark.parametrize("text", ["", "users: [{token: secret", "token: secret: x", "- secret"])
def test_a_broken_kubeconfig_is_named_but_not_quoted(tmp_path, text):
    (tmp_path / "config").write_text(text)
    with pytest.raises(LinkDown, match=f"cannot use {tmp_path}/config") as raised:
        Api(Cluster(str(tmp_path / "config"), "own", 60, 1)).get("pods/a")
    assert "secret" not in str(raised.value)


def test_the_shipped_role_has_exactly_what_check_asks_for():
    documents = yaml.safe_load_all((Path(__file__).parents[2] / "k8s/role.yaml").read_text())
    (rules,) = (document["rules"] for document in documents if document["kind"] == "Role")
    assert {rule["resources"][0]: rule["verbs"] for rule in rules} == PERMISSIONS
