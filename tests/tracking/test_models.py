"""Compares the scoreboard with a per-byte model, and the ring buffer with a list, over generated operations."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from tcpforensics.common.containers import RingBuffer
from tcpforensics.tracking.recorder import EventRecorder
from tcpforensics.tracking.records import Retransmission, SegmentRecord
from tcpforensics.tracking.sender.ack_queue import AckRecord
from tcpforensics.tracking.sender.scoreboard import Scoreboard
from tcpforensics.tracking.sender.spurious import SpuriousRetransmissionDetector
from tcpforensics.tracking.timing import CaptureTimeBase, HalfRtt

SETTINGS = settings(derandomize=True, database=None, deadline=None, max_examples=40, stateful_step_count=40)
OFFSETS = st.integers(-3, 40)  # from SND.UNA; may lie outside the outstanding range
LENGTHS = st.integers(1, 12)


class RingBufferModel(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.buffer, self.expected, self.next_id = RingBuffer(SegmentRecord), [], 0

    def label_record(self, record, index):
        record.frame = self.next_id = self.next_id + 1
        self.expected.insert(index, self.next_id)

    @rule(count=LENGTHS)
    def push_records(self, count):
        for _ in range(count):
            self.label_record(self.buffer.push(), len(self.expected))

    @rule(data=st.data())
    def insert_record(self, data):
        index = data.draw(st.integers(0, len(self.expected)))
        self.label_record(self.buffer.insert(index), index)

    @rule(count=LENGTHS)
    def pop_records(self, count):
        for _ in self.expected[:count]:
            self.buffer.pop()
        del self.expected[:count]

    @invariant()
    def check_contents(self):
        assert [self.buffer.get(index).frame for index in range(self.buffer.size)] == self.expected


class ScoreboardModel(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.scoreboard = Scoreboard(1, SpuriousRetransmissionDetector(EventRecorder(0), HalfRtt(CaptureTimeBase())))
        self.snd_una = self.snd_max = 1
        self.sacked, self.retransmitted = set(), set()

    def clip_range(self, start, end):
        return set(range(max(start, self.snd_una), min(end, self.snd_max)))

    @rule(lengths=st.lists(LENGTHS, min_size=1, max_size=5), captured=st.booleans())
    def send_segments(self, lengths, captured):
        for length in lengths:
            self.snd_max += length
            self.scoreboard.extend(self.snd_max, SegmentRecord(), captured)

    @precondition(lambda self: self.snd_una < self.snd_max)
    @rule(offset=OFFSETS, length=LENGTHS)
    def retransmit_range(self, offset, length):
        packet = SegmentRecord()
        packet.start, packet.end = self.snd_una + offset, self.snd_una + offset + length
        self.scoreboard.mark_retransmitted(packet, Retransmission())
        self.retransmitted |= self.clip_range(packet.start, packet.end)

    @rule(advance=st.integers(-3, 12), blocks=st.lists(st.tuples(OFFSETS, LENGTHS), max_size=3))
    def receive_ack(self, advance, blocks):
        ack = AckRecord()
        ack.ack = self.snd_una + advance
        self.scoreboard.apply_ack(ack)
        acked, newly_sacked = self.clip_range(self.snd_una, ack.ack), set()
        self.snd_una += len(acked)
        for offset, length in blocks:
            left = self.snd_una + offset
            self.scoreboard.apply_sack(left, left + length, ack)
            newly_sacked |= self.clip_range(left, left + length) - self.sacked
        assert (self.scoreboard.newly_acked, self.scoreboard.newly_sacked) == (len(acked), len(newly_sacked))
        assert self.scoreboard.newly_delivered == len(acked - self.sacked) + len(newly_sacked)
        self.sacked = (self.sacked - acked) | newly_sacked
        self.retransmitted -= acked

    @invariant()
    def check_totals(self):
        scoreboard = self.scoreboard
        assert (scoreboard.snd_una, scoreboard.snd_max) == (self.snd_una, self.snd_max)
        assert scoreboard.highest_sacked == max(self.sacked, default=self.snd_una - 1) + 1
        assert scoreboard.retrans_out == len(self.retransmitted - self.sacked)
        assert scoreboard.delivered_bytes == self.snd_una - 1 + len(self.sacked)
        assert scoreboard.compute_pipe(False) == self.snd_max - self.snd_una - len(self.sacked)

    @invariant()
    def check_ranges(self):
        records = [self.scoreboard.get_range(index) for index in range(self.scoreboard.count_ranges())]
        actual = [(seq, r.sacked, r.retransmission is not None) for r in records for seq in range(r.start, r.end)]
        outstanding = range(self.snd_una, self.snd_max)
        assert actual == [(seq, seq in self.sacked, seq in self.retransmitted) for seq in outstanding]
        for index, record in enumerate(records):
            assert self.scoreboard.find_index(record.start) == self.scoreboard.find_index(record.end - 1) == index


TestRingBuffer, TestScoreboard = RingBufferModel.TestCase, ScoreboardModel.TestCase
TestRingBuffer.settings = TestScoreboard.settings = SETTINGS
