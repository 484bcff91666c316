"""An emulated path: sender, delay, capture point, policer, bottleneck queue, delay, receiver."""

import heapq
import itertools
import random
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.pcap import ACK, SYN
from benchmarks.testbed.segment import EmulatedSegment, mark_congestion

SegmentHandler = Callable[[float, EmulatedSegment], None]
CODEL_TARGET_S, CODEL_INTERVAL_S = 0.005, 0.1  # RFC 8289


@dataclass
class PathConfig:
    """Rates in bit/s, times in seconds, sizes in bytes."""

    rate: float = 10e6
    rtt: float = 0.04
    buffer: int = 102_400
    burst: int = 0  # token-bucket depth, as in `tc tbf`; 0 is a plain serial link
    to_middle: float = 0.25  # delay of data from the sender to the middle capture point, in RTTs
    from_middle: float = 0.25  # delay of ACKs from the middle capture point to the sender, in RTTs
    loss: float = 0.0
    loss_run: float = 1.0  # mean loss burst length, in packets
    loss_before_middle: bool = False
    ack_loss: float = 0.0
    jitter: float = 0.0  # does not reorder
    reorder: float = 0.0
    reorder_delay: float = 0.003
    cross_load: float = 0.0  # Poisson cross traffic, as a fraction of `rate`
    codel: bool = False
    police_rate: float = 0.0
    police_burst: int = 0
    black_hole_above: int = 0
    syn_drops: int = 0
    outages: tuple[tuple[float, float], ...] = ()  # (start, duration): all packets are dropped
    freezes: tuple[tuple[float, float], ...] = ()  # (start, duration): data is delayed until the end


class PathEmulator:
    def __init__(
        self,
        path: PathConfig,
        rng: random.Random,
        middle: SegmentHandler,
        to_sender: SegmentHandler,
        to_receiver: SegmentHandler,
    ) -> None:
        self.path, self.rng = path, rng
        self.middle, self.to_sender, self.to_receiver = middle, to_sender, to_receiver
        self.event_heap: list[tuple[float, int, SegmentHandler, EmulatedSegment]] = []
        self.event_counter = itertools.count()
        self.start: float | None = None
        self.queue: deque[tuple[float, EmulatedSegment]] = deque()
        self.backlog = 0
        self.link_idle_time = self.last_arrival = self.policer_time = self.policer_tokens = 0.0
        self.codel_drop_next, self.codel_drops = 0.0, 0
        self.in_loss_burst = False
        self.syn_drops = path.syn_drops

    def schedule_event(self, time: float, handler: SegmentHandler, segment: EmulatedSegment) -> None:
        heapq.heappush(self.event_heap, (time, next(self.event_counter), handler, segment))

    def run_next_event(self) -> None:
        time, _, handler, segment = heapq.heappop(self.event_heap)
        handler(time, segment)

    def on_sender_output(self, time: float, segment: EmulatedSegment) -> None:
        if self.start is None:
            self.start = time
            if self.path.cross_load:
                self.inject_cross_traffic(time, EmulatedSegment(bytes(1514), (0, 0), 0, 0, 0, ()))
        if not (self.path.loss_before_middle and self.apply_random_loss(segment)):
            self.schedule_event(time + self.path.rtt * self.path.to_middle, self.on_data_at_middle, segment)

    def on_receiver_output(self, time: float, segment: EmulatedSegment) -> None:
        if self.find_interval_end(self.path.outages, time) or (
            segment.flags == ACK and self.rng.random() < self.path.ack_loss
        ):
            return
        self.schedule_event(time + self.path.rtt * (0.5 - self.path.from_middle), self.on_ack_at_middle, segment)

    def on_ack_at_middle(self, time: float, segment: EmulatedSegment) -> None:
        self.middle(time, segment)
        self.schedule_event(time + self.path.rtt * self.path.from_middle, self.to_sender, segment)

    def on_data_at_middle(self, time: float, segment: EmulatedSegment) -> None:
        self.middle(time, segment)
        path = self.path
        if segment.flags & SYN and self.syn_drops:
            self.syn_drops -= 1
            segment.drop_reason = "handshake"
        elif self.find_interval_end(path.outages, time):
            segment.drop_reason = "outage"
        elif path.black_hole_above and len(segment.frame) - 14 > path.black_hole_above:
            segment.drop_reason = "black_hole"
        elif path.police_rate and not self.consume_tokens(time, len(segment.frame)):
            segment.drop_reason = "policer"
        elif path.loss_before_middle or not self.apply_random_loss(segment):
            self.enqueue_segment(time, segment)

    def apply_random_loss(self, segment: EmulatedSegment) -> bool:
        if not segment.length:
            return False
        burst_length = self.path.loss_run
        self.in_loss_burst = self.rng.random() < (
            1 - 1 / burst_length if self.in_loss_burst and burst_length > 1 else self.path.loss / burst_length
        )
        if self.in_loss_burst:
            segment.drop_reason = "random"
        return self.in_loss_burst

    def find_interval_end(self, intervals: tuple[tuple[float, float], ...], time: float) -> float:
        """Return the end time of the interval that contains `time`, or 0."""
        origin = self.start or time
        return next((origin + a + n for a, n in intervals if a <= time - origin < a + n), 0.0)

    def consume_tokens(self, time: float, size: int) -> bool:
        new_tokens = (time - self.policer_time) * self.path.police_rate / 8
        self.policer_tokens, self.policer_time = min(self.path.police_burst, self.policer_tokens + new_tokens), time
        if self.policer_tokens < size:
            return False
        self.policer_tokens -= size
        return True

    def inject_cross_traffic(self, time: float, filler: EmulatedSegment) -> None:
        self.enqueue_segment(time, filler)
        per_second = self.path.cross_load * self.path.rate / 8 / len(filler.frame)
        self.schedule_event(time + self.rng.expovariate(per_second), self.inject_cross_traffic, filler)

    def enqueue_segment(self, time: float, segment: EmulatedSegment) -> None:
        if self.backlog + len(segment.frame) > self.path.buffer:
            segment.drop_reason = "queue"
            return
        self.queue.append((time, segment))
        self.backlog += len(segment.frame)
        if len(self.queue) == 1:
            self.start_transmission(time)

    def start_transmission(self, time: float) -> None:
        segment = self.queue[0][1]
        byte_time = 8 / self.path.rate
        self.link_idle_time = (
            max(self.link_idle_time, time - self.path.burst * byte_time) + len(segment.frame) * byte_time
        )
        self.schedule_event(max(time, self.link_idle_time), self.dequeue_segment, segment)

    def dequeue_segment(self, time: float, segment: EmulatedSegment) -> None:
        enqueue_time, _ = self.queue.popleft()
        self.backlog -= len(segment.frame)
        if self.path.codel and self.should_codel_drop(time, time - enqueue_time) and not mark_congestion(segment):
            segment.drop_reason = "aqm"
            self.link_idle_time -= len(segment.frame) * 8 / self.path.rate
        elif segment.identity:
            self.propagate_segment(time, segment)
        if self.queue:
            self.start_transmission(time)

    def should_codel_drop(self, time: float, sojourn: float) -> bool:
        if sojourn < CODEL_TARGET_S or not self.queue:
            self.codel_drop_next, self.codel_drops = 0.0, 0
        elif not self.codel_drop_next:
            self.codel_drop_next = time + CODEL_INTERVAL_S
        elif time >= self.codel_drop_next:
            self.codel_drops += 1
            self.codel_drop_next = time + CODEL_INTERVAL_S / self.codel_drops**0.5
            return True
        return False

    def propagate_segment(self, time: float, segment: EmulatedSegment) -> None:
        path = self.path
        arrival = max(time, self.find_interval_end(path.freezes, time)) + path.rtt * (0.5 - path.to_middle)
        self.last_arrival = max(self.last_arrival, arrival + self.rng.random() * path.jitter)
        extra_delay = path.reorder_delay if self.rng.random() < path.reorder else 0.0
        self.schedule_event(self.last_arrival + extra_delay, self.to_receiver, segment)
