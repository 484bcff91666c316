"""The causes that a conclusion can have, and the variables that its rule can use."""

from tcpforensics.analysis.flow.causes import LIMITS

CAUSES = (
    "none", *LIMITS, "slow_answer", "no_answer", "slow_client", "application_window", "no_connection_reuse",
    "slow_connect", "accept_queue", "slow_dns", "closed_early", "tls_failure", "middlebox_reset",
    "idle_connection_dropped", "rejected_by_icmp", "stale_connection", "ignored_by_host", "broken_middlebox",
    "ack_path_congested", "bufferbloat", "ecn_marks", "reordering",
)  # fmt: skip
# Metrics of the worst flow, for a cause that limits a transfer.
FLOW_METRICS = (
    "stream", "src", "dst", "bytes", "goodput_bps", "min_rtt_ms", "loss_rate", "bottleneck_bps", "policer_bps",
    "rwnd_bytes", "nagle_stalls", "ecn_reductions",
)  # fmt: skip
CONCLUSION_VARIABLES = frozendict({
    "kind": "What refines the cause, as in the JSON; `transfer` for a flow's limit.",
    "failed": "The work never finished.",
    "side": "Where to look: `client`, `server`, `path` or `resolver`.",
    "endpoint": "The service's address and port; unknown where the conclusion covers several.",
    "service": "The service for a reader: its name, if the capture shows one, and its endpoint.",
    "server_address": "The service's address.",
    "server_port": "The service's port.",
    "server_system": "`linux`, `windows` or `bsd`, by the server's SYN-ACK.",
    "client_address": "The client of the longest wait.",
    "client_count": "The number of distinct clients among the 256 longest waits.",
    "affected_count": "The number of requests, lookups or connections that the cause affected.",
    "total_count": "The number of the service's requests, lookups or connections, in the unit of `affected_count`.",
    "connection_count": "The number of connections to the service.",
    "request_count": "The number of requests or lookups to the service.",
    "answered_count": "The number of requests or lookups that the service answered.",
    "capture_connection_count": "The number of connections in the whole capture.",
    "captured_at_server": "The capture point is the server, or next to it.",
    "p50_response_s": "The service's median response time, from a request's first byte to its response's last.",
    "p95_response_s": "The 95th percentile of the service's response time.",
    "max_response_s": "The service's longest response time.",
    "base_rtt_s": "The shortest RTT of any connection to the service.",
    "retransmitted_share": "The share of segments to and from the service that were retransmitted.",
    "lost_s": "The time that the cause cost, with overlapping waits counted once.",
    "max_wait_s": "The longest single wait.",
    "min_wait_s": "The shortest wait in the conclusion's sample, which holds its 256 longest waits.",
    "max_connection_lost_s": "The most time that one connection lost to the cause.",
    "lost_share": "`max_connection_lost_s` as a share of that connection's busy time.",
    "longest_stall_s": "The longest silence within the longest wait.",
    "idle_before_s": "How long the connection was idle before the longest wait.",
    "times": "The UTC clock times at which the three longest waits began.",
    "detail": "A TLS alert, an HTTP status, a DNS response code, or a sentence on an ICMP error or a reset.",
    "lookup_name": "The name that the longest DNS lookup asked for.",
    "retry_count": "How often the longest DNS lookup repeated its query.",
    "repeat_count": "The most failed lookups of one name.",
    "other_endpoint": "The proxy, the fallback address, or the service of the transfer that fills the queue.",
    "other_stream": "The stream that fills the queue.",
    "queue_delay_s": "The delay that the queue adds to a round trip.",
    "verdict_fix": "The advice of the verdict's own rule, for the worst flow.",
    **{name: f"The metric `{name}` of the flow that lost the most time to the cause." for name in FLOW_METRICS},
})  # fmt: skip
