"""One ID space for all protocol layers. A skipped frame is counted under the last layer decoded."""

# Below 256: IP protocol numbers.
HOP_BY_HOP = 0
ICMP = 1
IPV4_IN_IP = 4
TCP = 6
UDP = 17
IPV6_IN_IP = 41
ROUTING = 43
FRAGMENT = 44
GRE = 47
AUTHENTICATION = 51
ICMPV6 = 58
DESTINATION_OPTIONS = 60
L2TP_IN_IP = 115
MPLS_IN_IP = 137
ETHERNET_IN_IP = 143

# From 256: headers without an assigned number, and reasons why decoding stopped.
ANY_IP = 256
LLC = 257
TRUNCATED = 258
MALFORMED = 259
NESTING_TOO_DEEP = 260
PENDING_FRAGMENT = 261
NOT_IP = 262
UNKNOWN_LINK = 263
NOT_A_PACKET = 264
WIFI_NO_DATA = 265
WIFI_ENCRYPTED = 266
TRUNCATED_TCP = 267
MALFORMED_TCP = 268
VXLAN = 269
GENEVE = 270
GTP = 271
L2TP = 272
TZSP = 273
WIFI_SUBFRAME = 274

# From 0x600: EtherTypes (IEEE 802.3 §3.2.6).
MIN_ETHERTYPE = 0x600
IPV4 = 0x0800
ERSPAN_3 = 0x22EB
ETHERNET = 0x6558
VLAN = 0x8100
IPV6 = 0x86DD
PPP = 0x880B
MPLS = 0x8847
MPLS_MULTICAST = 0x8848
PPPOE = 0x8864
SERVICE_VLAN = 0x88A8
ERSPAN = 0x88BE
FABRICPATH = 0x8903
LEGACY_QINQ = 0x9100

LAYER_NAMES = {
    ICMP: "ICMP",
    2: "IGMP",
    UDP: "UDP",
    GRE: "GRE",
    50: "IPsec ESP (encrypted)",
    ICMPV6: "ICMPv6",
    88: "EIGRP",
    89: "OSPF",
    103: "PIM",
    112: "VRRP",
    L2TP_IN_IP: "L2TPv3",
    132: "SCTP",
    TRUNCATED: "cut before the TCP header",
    TRUNCATED_TCP: "cut inside the TCP header",
    MALFORMED: "malformed header",
    MALFORMED_TCP: "malformed TCP header",
    NESTING_TOO_DEEP: "too many nested headers",
    PENDING_FRAGMENT: "IP fragment",
    NOT_IP: "not IP",
    UNKNOWN_LINK: "unsupported link type",
    NOT_A_PACKET: "not a packet",
    WIFI_NO_DATA: "Wi-Fi management or control",
    WIFI_ENCRYPTED: "Wi-Fi (encrypted)",
    0x0806: "ARP",
    0x8809: "LACP",
    0x888E: "EAPOL",
    0x88CC: "LLDP",
    0x88E5: "MACsec (encrypted)",
    0x88F7: "PTP",
}


def get_layer_name(layer: int) -> str:
    return LAYER_NAMES.get(layer, f"IP protocol {layer}" if layer < ANY_IP else LAYER_NAMES[NOT_IP])
