"""Header bits and sentinel values shared by the decoder and its consumers."""

# RFC 9293 §3.1, RFC 3168 §6.1
FIN = 0x01
SYN = 0x02
RST = 0x04
PSH = 0x08
ACK = 0x10
URG = 0x20
ECE = 0x40
CWR = 0x80
AE = 0x100  # Accurate ECN

ECN_CE = 3  # RFC 3168 §5: the IP codepoint for "congestion experienced"

ABSENT = -1  # sentinel for a header field or option that the packet does not carry

MAX_WINDOW_SCALE = 14  # RFC 7323 §2.3
