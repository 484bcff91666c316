"""Causes that limit a transfer. Plain integers, so that compiled modules compare them in C."""

BOTTLENECK = 0
PACKET_LOSS = 1
TIMEOUTS = 2
POLICER = 3
RECEIVE_WINDOW = 4
RECEIVER_APPLICATION = 5
SEND_BUFFER = 6
SENDER_APPLICATION = 7
SLOW_START = 8
ROUND_TRIPS = 9
NAGLE = 10
BLACK_HOLE = 11
CONNECTION_FAILED = 12
UNDETERMINED = 13
IDLE = 14  # no endpoint was waiting for this flow; excluded from the shares

SLOW_START_GROWTH = 1.25  # per round; 1.5 with delayed ACKs, far less in congestion avoidance from 5 segments
HEAVY_LOSS_RATE = 0.025  # of segments; keeps bytes in flight constant; an empty token bucket drops more
NEAR_HOST_RTT_SHARE = 0.1  # of the base RTT: a capture point this close to a host counts as at that host

LIMITS = (
    "bottleneck_bandwidth",
    "packet_loss",
    "timeouts",
    "policer",
    "receive_window",
    "receiver_application",
    "send_buffer",
    "sender_application",
    "slow_start",
    "round_trips",
    "nagle_delayed_ack",
    "mtu_black_hole",
    "connection_failed",
    "undetermined",
)
CAUSE_NAMES = (*LIMITS, "idle")
