# cython: language_level=3
"""Names a connection's server, its protocol, and the operating system of either host."""

from tcpforensics.analysis.connection.evidence import ConnectionResult
from tcpforensics.protocols.http import parse_host
from tcpforensics.protocols.tls import parse_server_name, parse_version
from tcpforensics.tracking.flow import Flow
from tcpforensics.tracking.transaction_kinds import PROTOCOL_NAMES

TIMESTAMP_OPTION_BYTES = 12
MAX_UNSCALED_WINDOW = 65535
MIN_LINUX_WINDOW_SCALE = 7  # for its default maximum buffer of 6 MB; BSD and macOS use 6 or less


def get_server_name(result: ConnectionResult) -> str | None:
    """Return the name that the client asked for, from the TLS SNI, the HTTP Host field or DNS."""
    transactions, name = result.transactions, None
    if transactions is not None and transactions.tls is not None and transactions.tls.client_hello is not None:
        name = parse_server_name(transactions.tls.client_hello)
    elif transactions is not None and transactions.first_request_head is not None:
        name = parse_host(transactions.first_request_head)
    return result.application.name if name is None or name == result.get_host(result.server) else name


def get_protocol(result: ConnectionResult) -> str | None:
    transactions = result.transactions
    if transactions is None:
        return None
    if transactions.tls is None:
        return PROTOCOL_NAMES[transactions.protocol]
    return (transactions.tls.server_hello and parse_version(transactions.tls.server_hello)) or "TLS"


def identify_system(flow: Flow) -> str | None:
    """Return "linux", "windows" or "bsd" for the sender of `flow`, by its initial TTL and its SYN; or None."""
    if 64 < flow.ttl <= 128:
        return "windows"
    window, mss = flow.progress.syn_window, flow.advertised_mss
    if not flow.syn_frame or flow.ttl > 64 or mss <= TIMESTAMP_OPTION_BYTES:
        return None
    if window == MAX_UNSCALED_WINDOW and 0 < flow.advertised_window_scale < MIN_LINUX_WINDOW_SCALE:
        return "bsd"
    # Linux rounds the SYN's window down to whole segments, and offers more than small stacks do.
    is_rounded: bool = window % mss == 0 or window % (mss - TIMESTAMP_OPTION_BYTES) == 0
    return (
        "linux"
        if flow.advertised_window_scale >= MIN_LINUX_WINDOW_SCALE or (is_rounded and window >= 10 * mss)
        else None
    )
