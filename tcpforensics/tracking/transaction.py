# cython: language_level=3
"""One request with its response, and the bounded statistics of a connection's transactions."""

from math import log
from operator import attrgetter

from tcpforensics.common.native import Native
from tcpforensics.tracking.transaction_kinds import HISTOGRAM_BASE, MIN_DURATION_S, MIN_WAIT_S, REQUEST

MAX_DELAYED_TRANSACTIONS = 256  # kept for each connection; the others remain in the totals
MIN_SERVER_ERROR_STATUS = 500


class Pauses(Native):
    """The times at which the sender of one message had nothing in flight, an open window, and sent nothing."""

    count: int
    total_s: float
    longest_s: float
    longest_end: float
    longest_frame: int  # the segment that ended the pause
    bytes_before: int  # of the message, before the longest pause

    def add_pause(self, duration: float, end: float, frame: int, bytes_before: int) -> None:
        self.count += 1
        self.total_s += duration
        if duration > self.longest_s:
            self.longest_s, self.longest_end, self.longest_frame, self.bytes_before = duration, end, frame, bytes_before


class Transaction(Native):
    """Times are as captured. A frame is 0 until its packet is seen."""

    kind: int
    request_frame: int
    request_end_frame: int
    response_frame: int
    request_seq: int
    request_bytes: int
    response_bytes: int
    request_start: float
    request_end: float
    ack_time: float  # when the server's TCP acknowledged the whole request; 0 if it has not
    retransmit_time: float  # of the request's latest retransmission before that ACK
    response_start: float
    response_end: float
    server_s: float  # the wait for the response, less the path's share
    recovery_s: float  # of that wait, until a lost request or response was retransmitted
    follows_previous: bool  # the client sent it as soon as the previous response arrived
    is_confirmed: bool  # an ACK before the response proves that the request had arrived
    status: int  # of HTTP; 0 if unknown
    request_head: bytes | None  # of HTTP
    response_head: bytes | None
    client_pauses: Pauses | None
    server_pauses: Pauses | None
    delay_s: float  # `server_s` and all pauses

    def retract_response(self) -> None:
        """What looked like the response was none, but it did acknowledge the request."""
        self.ack_time = self.ack_time or self.response_start
        self.response_frame = self.response_bytes = 0
        self.response_start = self.response_end = self.server_s = self.recovery_s = 0.0

    def get_delivery_time(self) -> float:
        return max(self.request_end, self.retransmit_time)

    def get_duration(self) -> float:
        return max(self.response_end, self.request_end) - self.request_start


class TransactionStatistics(Native):
    request_count: int
    answered_count: int
    sequential_count: int
    server_error_count: int
    server_error: Transaction | None  # the first
    max_duration_s: float
    histogram: dict[int, int]  # answered requests by `get_bucket` of their duration
    busy_s: float
    server_s: float
    client_s: float
    transfer_s: float
    recovery_s: float
    recovered: Transaction | None  # the one with the longest `recovery_s`
    delayed: list[Transaction]  # those with the longest delays
    omitted_count: int  # requests with a server's wait that `delayed` no longer holds
    omitted_server_s: float

    def __init__(self) -> None:
        self.histogram, self.delayed = {}, []

    def add_transaction(self, transaction: Transaction) -> None:
        client_s = 0.0 if transaction.client_pauses is None else transaction.client_pauses.total_s
        pause_s = 0.0 if transaction.server_pauses is None else transaction.server_pauses.total_s
        transaction.delay_s = transaction.server_s + client_s + pause_s
        if transaction.delay_s >= MIN_WAIT_S:
            self.delayed.append(transaction)
            if len(self.delayed) >= 2 * MAX_DELAYED_TRANSACTIONS:
                self._trim_delayed()
        duration = transaction.get_duration()
        self.busy_s += duration
        self.server_s += transaction.server_s + pause_s
        self.client_s += client_s
        self.recovery_s += transaction.recovery_s
        if transaction.recovery_s > (0.0 if self.recovered is None else self.recovered.recovery_s):
            self.recovered = transaction
        sending_s = transaction.request_end - transaction.request_start
        self.transfer_s += max(
            0.0, sending_s + transaction.response_end - transaction.response_start - client_s - pause_s
        )
        if transaction.kind != REQUEST:
            return
        self.request_count += 1
        self.sequential_count += transaction.follows_previous
        if transaction.response_frame:
            self.answered_count += 1
            self.max_duration_s = max(self.max_duration_s, duration)
            bucket = get_bucket(duration)
            self.histogram[bucket] = self.histogram.get(bucket, 0) + 1
        if transaction.status >= MIN_SERVER_ERROR_STATUS:
            self.server_error_count += 1
            if self.server_error is None:
                self.server_error = transaction

    def _trim_delayed(self) -> None:
        self.delayed.sort(key=attrgetter("delay_s"), reverse=True)
        for item in self.delayed[MAX_DELAYED_TRANSACTIONS:]:
            transaction: Transaction = item
            if transaction.server_s >= MIN_WAIT_S:
                self.omitted_count += 1
                self.omitted_server_s += transaction.server_s
        self.delayed = self.delayed[:MAX_DELAYED_TRANSACTIONS]


def get_bucket(duration: float) -> int:
    bucket: int = round(log(max(duration, MIN_DURATION_S) / MIN_DURATION_S, HISTOGRAM_BASE))
    return bucket
