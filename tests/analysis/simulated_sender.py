"""Writes the timeline of an ACK-clocked AIMD sender that meets congestion whenever cwnd reaches a given size."""

from collections import deque
from dataclasses import dataclass

from tests.timeline import MSS, TimelineReplay

RTT_S = 0.04
SEGMENT_GAP_S = 0.00005


@dataclass
class SimulatedSender:
    beta: float = 0.5
    offset: float = 0.0  # segments added to a reduced cwnd
    growth: float = 1.0  # segments per round
    slow_start_growth: float = 1.0  # segments per ACKed segment
    peak: int = 30  # the cwnd at which a segment is lost or marked
    signal: str = "loss"  # or ecn, or silent: a drop inside the host
    has_prr: bool = False
    ssthresh: float = 1e9
    round_count: int = 42

    def build_timeline(self):
        self.cwnd, self.lines, self.in_flight = 10.0, [], deque()
        self.next_index, self.time, self.recovery_point, self.hole, self.is_signalled = 0, 0.0, None, None, False
        self.send_allowed()
        while self.in_flight:
            send_time, index, is_marked = self.in_flight.popleft()
            self.time = max(self.time, send_time + RTT_S)
            self.process_ack(index, is_marked)
            self.send_allowed()
        return "\n".join(self.lines)

    def replay_timeline(self):
        return TimelineReplay(self.build_timeline(), ecn=self.signal == "ecn", scale=7)

    def send_segment(self, index, is_congested=False):
        self.time += SEGMENT_GAP_S
        is_lost = is_congested and self.signal == "loss"
        self.lines.append(f"{self.time:.6f} > {1 + index * MSS}:{1 + (index + 1) * MSS}" + " lost" * is_lost)
        if is_lost:
            self.hole, self.sacked_count = index, 0
        else:
            self.in_flight.append((self.time, index, is_congested))

    def send_allowed(self):
        while len(self.in_flight) + self.count_undetected() < int(self.cwnd) and self.time < self.round_count * RTT_S:
            is_congested = self.cwnd >= self.peak and not self.is_signalled
            self.is_signalled |= is_congested
            self.send_segment(self.next_index, is_congested)
            self.next_index += 1

    def count_undetected(self):
        return self.hole is not None and self.recovery_point is None

    def reduce_cwnd(self):
        self.ssthresh, self.recovery_point = int(self.beta * int(self.cwnd) + self.offset), self.next_index
        self.decrement = (self.cwnd - self.ssthresh) / (self.cwnd - 4) if self.has_prr else 0.0
        self.cwnd = self.cwnd if self.has_prr else self.ssthresh

    def process_ack(self, index, is_marked):
        if self.recovery_point is not None:
            self.cwnd = max(self.ssthresh, self.cwnd - self.decrement)
        if self.hole is not None and index > self.hole:
            self.highest_sacked, self.sacked_count = index, self.sacked_count + 1
            block = f"{1 + (self.hole + 1) * MSS}:{1 + (index + 1) * MSS}"
            self.lines.append(f"{self.time:.6f} < ack {1 + self.hole * MSS} sack {block}")
            if self.sacked_count == 3:
                self.reduce_cwnd()
                self.send_segment(self.hole)
            return
        if index == self.hole:
            index, self.hole = self.highest_sacked, None
        flags = " ece" * (is_marked and self.signal == "ecn")
        self.lines.append(f"{self.time:.6f} < ack {1 + (index + 1) * MSS}{flags}")
        if is_marked:
            self.reduce_cwnd()
        elif self.recovery_point is None:
            is_slow_start = self.cwnd < self.ssthresh
            self.cwnd += self.slow_start_growth if is_slow_start else self.growth / int(self.cwnd)
        elif index + 1 >= self.recovery_point:
            self.cwnd, self.recovery_point, self.is_signalled = self.ssthresh, None, False
