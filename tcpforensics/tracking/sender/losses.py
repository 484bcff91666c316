# cython: language_level=3
"""Logs the sender's state at each gap that the receiver reports, for policer detection."""

from tcpforensics.common.native import Native
from tcpforensics.tracking.sender.scoreboard import Scoreboard

MAX_LOSSES = 4000  # a policer is detectable from far fewer


class LossRecord(Native):
    send_time: float  # of the latest delivered segment
    delivered_bytes: float
    rtt: float
    gap_start: int  # 0 if the gap's segments were lost before the capture point
    gap_end: int
    missing_bytes: float
    bytes_in_flight: float


class LossLog(Native):
    count: int
    _records: list[LossRecord]

    def __init__(self) -> None:
        self._records = []

    def add_loss(self, scoreboard: Scoreboard, rtt: float, missing_bytes: int) -> None:
        if self.count < MAX_LOSSES:
            loss: LossRecord = LossRecord()
            loss.send_time, loss.delivered_bytes, loss.rtt = scoreboard.rack_xmit_time, scoreboard.delivered_bytes, rtt
            loss.missing_bytes, loss.bytes_in_flight = missing_bytes, scoreboard.snd_max - scoreboard.snd_una
            end = scoreboard.highest_sacked - scoreboard.newly_sacked
            start = max(scoreboard.snd_una, end - missing_bytes)
            if scoreboard.count_ranges() and scoreboard.get_range(scoreboard.find_index(start)).captured:
                loss.gap_start, loss.gap_end = start, start + missing_bytes
            self._records.append(loss)
            self.count += 1

    def get_loss(self, index: int) -> LossRecord:
        loss: LossRecord = self._records[index]
        return loss
