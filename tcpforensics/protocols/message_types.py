"""What the first bytes of a segment's payload look like. The values fit in four bits."""

UNRECOGNIZED = 0
TLS_CHANGE_CIPHER_SPEC = 1  # these four are in the order of their content types (RFC 8446 §5.1)
TLS_ALERT = 2
TLS_HANDSHAKE = 3
TLS_APPLICATION_DATA = 4
TLS_CLIENT_HELLO = 5
TLS_SERVER_HELLO = 6
HTTP_REQUEST = 7
HTTP_RESPONSE = 8
HTTP2_PREFACE = 9
SSH_BANNER = 10
DNS_MESSAGE = 11

CLIENT_HELLO = 1  # handshake types (RFC 8446 §4)
SERVER_HELLO = 2
DNS_PORT = 53
RECOGNIZED_BYTES = 6
MAX_PREFIX_BYTES = 1024  # of a payload; holds a usual HTTP head, and the server name in a usual ClientHello
