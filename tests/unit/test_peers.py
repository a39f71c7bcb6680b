"""Who has connected to a port on loopback. tests/e2e/test_tunnels.py tries it with a second user."""

import os
import socket

import pytest

from condor_hooks.agent.services import peers
from condor_hooks.protocol import tunnel

CLIENTS = [(socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::ffff:127.0.0.1")]


@pytest.fixture(params=["sock_diag", "/proc"])
def finder(request, monkeypatch):
    if request.param == "/proc":
        monkeypatch.setattr(peers, "_NETLINK_SOCK_DIAG", 31)  # No kernel has this one.
    else:
        monkeypatch.setattr(peers, "_search_proc", None)
    return peers.PeerFinder()


@pytest.fixture(params=CLIENTS, ids=["IPv4", "IPv6"])
def pair(request):
    family, address = request.param
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.socket(family) as client:
        client.bind((address, 0))  # The port that connect() would pick may be that of other connections too.
        client.connect((address, listener.getsockname()[1]))
        with listener.accept()[0] as served:
            yield client, served


def test_a_client_is_known_also_once_it_has_finished_sending(finder, pair):
    client, served = pair
    assert finder.uid(served) == os.geteuid()
    client.shutdown(socket.SHUT_WR)
    assert (served.recv(1), finder.uid(served)) == (b"", os.geteuid())


def test_a_client_that_has_closed_is_not_taken_for_root(finder, pair):
    client, served = pair
    client.close()
    assert (served.recv(1), finder.uid(served)) == (b"", None)


def test_a_listener_on_the_port_of_a_vanished_client_does_not_stand_for_it(pair):
    client, served = pair
    addresses = served.getpeername(), served.getsockname()
    tunnel.reset_on_close(client)
    client.close()
    with socket.create_server(addresses[0]):
        assert (peers._ask_kernel(*addresses), peers._search_proc(*addresses)) == (None, None)
