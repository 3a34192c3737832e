"""The limits on a connection, which rest on a class of uvicorn that is not public."""

import socket

import pytest
from support.serving import served

from redan.service.settings import ConnectionLimits


def connected(client):
    return socket.create_connection(("127.0.0.1", client.base_url.port), timeout=20)


def hung_up(peer):
    try:
        return peer.recv(100) == b""
    except ConnectionResetError:
        return True


def test_endless_headers_are_cut_off(model):
    with served(model) as client, connected(client) as peer:
        peer.sendall(b"GET /healthz HTTP/1.1\r\nx: " + b"x" * 2 * ConnectionLimits().max_header_bytes)
        assert hung_up(peer)


@pytest.mark.parametrize("sent", [b"", b"POST /v1/predict HTTP/1.1\r\ncontent-length: 9\r\n\r\n{"])
def test_a_stalled_request_is_cut_off(model, sent):
    with (
        served(model, connections=ConnectionLimits(request_seconds=0.2)) as client,
        connected(client) as peer,
    ):
        peer.sendall(sent)
        assert hung_up(peer)


def test_a_connection_too_many_is_closed(model):
    with served(model, connections=ConnectionLimits(max_connections=1)) as client:
        assert client.flagged({}) == [False]
        with connected(client) as peer:
            assert hung_up(peer)


def test_a_request_that_outlasts_the_shutdown_is_told_so(model, caplog):
    with socket.socket() as peer:
        with served(model, connections=ConnectionLimits(shutdown_seconds=0.05)) as client:
            peer.settimeout(30)
            peer.connect(("127.0.0.1", client.base_url.port))
            peer.sendall(b"POST /v1/predict HTTP/1.1\r\nexpect: 100-continue\r\ncontent-length: 9\r\n\r\n")
            assert b" 100 " in peer.recv(999)
        assert b" 503 " in peer.recv(999)
        assert "Traceback" not in caplog.text
