"""Links delayed work to the transfer that keeps a queue on its path full."""

from collections.abc import Iterator, Sequence

from tcpforensics.conclusions.capture_evidence import (
    CaptureEvidence,
    EvidenceGroup,
    Facts,
    QueueSample,
    Wait,
    build_group,
    get_host,
    get_port,
    group_by,
    remove_waits,
)

MIN_QUEUE_DELAY_S = 0.1
MIN_OVERLAP_SHARE = 0.3  # of the delayed connection's duration
MAX_VICTIM_SIZE_SHARE = 0.2  # a larger connection is a competing transfer, which builds the queue too
MAX_DELAY_RATIO = 3.0  # one queue delays both alike, though they sample it at different times
MIN_RATE_RATIO = 1.3  # of the slowed transfer to the one that fills the ACK path, at its peak
CONTROL_PORT = 5201  # iperf3's control connection shares the queue, and nobody waits for it
# What a delay in a queue looks like from inside the delayed connection.
SYMPTOMS = (
    "slow_answer",
    "round_trips",
    "slow_connect",
    "timeouts",
    "slow_client",
    "slow_start",
    "receive_window",
    "send_buffer",
    "bottleneck_bandwidth",
    "application_window",
)


def link_queues(groups: Sequence[EvidenceGroup], evidence: CaptureEvidence) -> Iterator[EvidenceGroup]:
    queues = [sample for sample in evidence.transfers if sample.mean_rtt_s - sample.min_rtt_s >= MIN_QUEUE_DELAY_S]
    by_host: dict[str | None, list[QueueSample]] = {}
    for queue in queues:
        by_host.setdefault(get_host(queue.client), []).append(queue)
    found = [
        (*link, victim.endpoint)
        for victim in evidence.delayed_connections
        if (link := _find_queue(victim, by_host.get(get_host(victim.client), ())))
    ]
    for links in group_by(found, lambda link: (link[0], link[2])):
        yield build_group(links[0][0], "shared_queue", links[0][2], [wait for _, wait, _ in links])
    delays = {(wait.file, wait.stream): wait.facts["queue_delay_s"] for _, wait, _ in found}

    def is_symptom(wait: Wait) -> bool:
        delay_s = delays.get((wait.file, wait.stream))
        return isinstance(delay_s, float) and (wait.side != "server" or wait.lost_s <= MAX_DELAY_RATIO * delay_s)

    for group in groups:
        if remainder := remove_waits(group, is_symptom) if delays and group.cause in SYMPTOMS else group:
            yield remainder


def _find_queue(victim: QueueSample, queues: Sequence[QueueSample]) -> tuple[str, Wait] | None:
    for queue in queues:
        start, end = max(victim.start, queue.start), min(victim.end, queue.end)
        if (queue.stream, queue.file) == (victim.stream, victim.file) or end - start < MIN_OVERLAP_SHARE * (
            victim.end - victim.start
        ):
            continue
        same_path = get_host(victim.endpoint) == get_host(queue.endpoint)
        delay_s = victim.mean_rtt_s - (min(victim.min_rtt_s, queue.min_rtt_s) if same_path else victim.min_rtt_s)
        if not MIN_QUEUE_DELAY_S <= delay_s <= MAX_DELAY_RATIO * (queue.mean_rtt_s - queue.min_rtt_s) or end <= start:
            continue
        if _is_ack_path(victim, queue):
            cause, count, lost_s = "ack_path_congested", 1, (end - start) * delay_s / victim.mean_rtt_s
        elif (
            victim.byte_count <= MAX_VICTIM_SIZE_SHARE * queue.byte_count and get_port(victim.endpoint) != CONTROL_PORT
        ):
            cause, count = "bufferbloat", victim.exchange_count
            lost_s = min(end - start, delay_s * count)
        else:
            continue
        facts: Facts = frozendict(queue_delay_s=delay_s, other_stream=queue.stream, other_endpoint=queue.endpoint)
        alternatives = ("a queue in the transfer's own direction",) if cause == "ack_path_congested" else ()
        share = lost_s / (victim.end - victim.start)
        return cause, Wait(
            lost_s,
            start,
            end,
            victim.stream,
            (victim.frame,),
            victim.client,
            "path",
            alternatives,
            count,
            lost_s,
            share,
            facts,
            victim.file,
        )
    return None


def _is_ack_path(victim: QueueSample, queue: QueueSample) -> bool:
    """The two run in opposite directions, and `queue` is the slower, so its link is the narrow one."""
    is_transfer = (
        victim.byte_count > MAX_VICTIM_SIZE_SHARE * queue.byte_count and victim.exchange_count < MAX_DELAY_RATIO**2
    )
    queue_rate = queue.steady_rate or queue.byte_count / (queue.end - queue.start)
    return victim.is_upload != queue.is_upload and is_transfer and victim.peak_rate >= MIN_RATE_RATIO * queue_rate
