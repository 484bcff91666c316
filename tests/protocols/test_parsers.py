from random import Random

import dpkt
import pytest

from tcpforensics.protocols import dns, http, tls
from tests.dialogue import PAYLOADS, build_client_hello, build_hello

DNS_RESPONSE = bytes(
    dpkt.dns.DNS(
        id=7,
        op=0x8180,
        qd=[dpkt.dns.DNS.Q(name="Shop.example")],
        an=[
            dpkt.dns.DNS.RR(name="Shop.example", type=dpkt.dns.DNS_CNAME, cname="edge.example"),
            dpkt.dns.DNS.RR(name="edge.example", ip=b"\x0a\0\0\x02"),
        ],
    )
)
NAME_PARSERS = [
    (lambda data: (message := dns.parse_dns(data)) and message.name, DNS_RESPONSE),
    (tls.parse_server_name, PAYLOADS["CLIENT_HELLO"]),
    (http.parse_host, PAYLOADS["GET"]),
]


def test_dns_response_follows_compressed_names():
    assert dns.parse_dns(DNS_RESPONSE) == (7, True, False, 0, 2, "shop.example", True, (b"\x0a\0\0\x02",))


@pytest.mark.parametrize(("parse_name", "message"), NAME_PARSERS)
def test_truncated_name_is_no_name(parse_name, message):
    assert parse_name(message) == "shop.example"
    assert {parse_name(message[:length]) for length in range(len(message))} <= {None, "shop.example"}


def test_server_name_with_control_characters_is_no_name():
    assert tls.parse_server_name(build_client_hello(b"a\x1b[2Jb")) is None


@pytest.mark.parametrize(
    ("request_head", "expected"),
    [
        (b"GET / HTTP/1.1\r\nAccept: */*\r\nhost: [fd00::2]:8080\r\n", "fd00::2"),
        (b"POST / HTTP/1.1\r\nAccept: */*\r\n\r\nHost: in.the.body\r\n", None),
    ],
)
def test_host_comes_only_from_the_head(request_head, expected):
    assert http.parse_host(request_head) == expected


def test_path_has_no_query_or_credentials():
    assert http.parse_path(PAYLOADS["GET"]) == "/orders"
    assert http.parse_path(b"GET http://user:secret@a.example/x;session=1 HTTP/1.1") == "/x"


def test_server_hello_gives_version_and_alpn():
    hello = build_hello(2, b"\xc0\x2f\0", [(16, b"\0\x03\x02h2")])
    assert (tls.parse_version(hello), tls.parse_alpn(hello)) == ("TLS 1.2", "h2")
    assert tls.parse_version(PAYLOADS["SERVER_HELLO"]) == "TLS 1.3"


def test_mutated_messages_give_a_value_or_none():
    rng = Random(1)
    parsers = (
        tls.parse_server_name,
        tls.parse_alpn,
        tls.parse_version,
        tls.parse_alert,
        http.parse_host,
        http.parse_path,
    )
    for _ in range(2000):
        data = bytearray(rng.choice([DNS_RESPONSE, *PAYLOADS.values()]))
        for _ in range(rng.randrange(4)):
            data[rng.randrange(len(data))] = rng.choice([0, 255, rng.randrange(256)])
        message = bytes(data[: rng.randrange(len(data) + 1)])
        assert all(isinstance(parse(message), str | None) for parse in parsers)
        assert isinstance(dns.parse_dns(message), dns.DnsMessage | None)
