"""The kinds of transaction and of application protocol, and the scale of the response-time histogram."""

REQUEST = 0
GREETING = 1  # the server speaks first, as in SMTP; the "request" is the connect
TLS_HELLO = 2  # a round trip of the TLS handshake

UNKNOWN_PROTOCOL = 0
HTTP1 = 1
HTTP2 = 2
SSH = 3
UPGRADED = 4  # WebSocket, in which either side sends at any time
PROTOCOL_NAMES = (None, "HTTP/1", "HTTP/2", "SSH", "WebSocket")
HTTPS_PORT = 443

MIN_WAIT_S = 0.1  # a person perceives a shorter delay as none
MIN_DURATION_S = 1e-6
HISTOGRAM_BASE = 1.02  # percentiles are within 1%
