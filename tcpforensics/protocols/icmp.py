"""Names ICMP and ICMPv6 errors (RFC 792, RFC 1812 §5.2.7.1, RFC 4443 §3)."""

PROHIBITED = "administratively prohibited"
# By type << 8 | code.
ICMP_ERRORS = frozendict({
    0x300: "network unreachable", 0x301: "host unreachable", 0x302: "protocol unreachable", 0x303: "port unreachable",
    0x306: "network unknown", 0x307: "host unknown", 0x309: PROHIBITED, 0x30A: PROHIBITED, 0x30D: PROHIBITED,
    0xB00: "TTL exceeded",
})  # fmt: skip
ICMPV6_ERRORS = frozendict({
    0x100: "no route", 0x101: PROHIBITED, 0x103: "address unreachable", 0x104: "port unreachable", 0x105: PROHIBITED,
    0x106: "rejected route", 0x300: "hop limit exceeded",
})  # fmt: skip


def get_error_name(type_and_code: int, is_ipv6: bool) -> str:
    names = ICMPV6_ERRORS if is_ipv6 else ICMP_ERRORS
    return names.get(type_and_code, f"type {type_and_code >> 8}, code {type_and_code & 0xFF}")
