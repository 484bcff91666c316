"""Userspace delay, rate limit and impairments between TAP devices."""

import heapq
import itertools
import os
import random
import select
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from benchmarks.incidents.frame import decrement_ttl, mark_congestion

MAX_DURATION_S = 150
MIN_IMPAIRED_BYTES = 200  # smaller frames (SYN, ACK, FIN) are exempt from loss, marking and reordering


@dataclass
class Channel:
    """One direction of a link."""

    rate_bps: float = 50e6
    buffer_bytes: int = 1_000_000
    loss_rate: float = 0.0
    mark_rate: float = 0.0
    reorder_rate: float = 0.0
    reorder_delay_s: float = 0.0
    rewrite_frame: Callable[[bytearray], None] | None = None
    delay_s: float = 0.0
    hop_count: int = 0
    busy_until: float = 0.0

    def schedule_frame(self, frame: bytearray, now: float, rng: random.Random) -> float | None:
        """Return the delivery time, or None if `frame` is dropped."""
        is_impaired = len(frame) >= MIN_IMPAIRED_BYTES
        backlog_bytes = max(0.0, self.busy_until - now) * self.rate_bps / 8
        if backlog_bytes + len(frame) > self.buffer_bytes or (is_impaired and rng.random() < self.loss_rate):
            return None
        self.busy_until = max(now, self.busy_until) + len(frame) * 8 / self.rate_bps
        decrement_ttl(frame, self.hop_count)
        if is_impaired and rng.random() < self.mark_rate:
            mark_congestion(frame)
        if self.rewrite_frame:
            self.rewrite_frame(frame)
        is_reordered = is_impaired and rng.random() < self.reorder_rate
        return self.busy_until + self.delay_s + (self.reorder_delay_s if is_reordered else 0.0)


def forward_frames(routes: dict[int, tuple[Channel, int]], rng: random.Random) -> None:
    """`routes` maps an input descriptor to its channel and output descriptor. Returns after MAX_DURATION_S."""
    with suppress(PermissionError):
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    pending: list[tuple[float, int, int, bytearray]] = []
    counter = itertools.count()
    deadline = time.monotonic() + MAX_DURATION_S
    while (now := time.monotonic()) < deadline:
        while pending and pending[0][0] <= now:
            _, _, output, frame = heapq.heappop(pending)
            os.write(output, frame)
        timeout_s = max(0.0, pending[0][0] - time.monotonic()) if pending else 1.0
        for descriptor in select.select(list(routes), [], [], timeout_s)[0]:
            channel, output = routes[descriptor]
            frame = bytearray(os.read(descriptor, 2048))
            if delivery_time := channel.schedule_frame(frame, time.monotonic(), rng):
                heapq.heappush(pending, (delivery_time, next(counter), output, frame))
