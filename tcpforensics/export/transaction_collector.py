"""Collects and sorts the rows of the transactions table."""

from collections.abc import Iterator

from msgspec import msgpack

from tcpforensics.analysis.connection.evidence import ConnectionResult
from tcpforensics.analysis.query import Query
from tcpforensics.export.transactions import TRANSACTIONS, TransactionRow, iter_transaction_rows
from tcpforensics.export.writers import encode_rows
from tcpforensics.pipeline.batch_workers import BatchWorkers
from tcpforensics.pipeline.row_store import RowBatch, RowStore

RESPONSE_WAITS = ("wait_ms", "server_ms")


class TransactionCollector:
    """Keeps the `top` rows with the largest value in `column`, or all rows. `column` None sorts by time."""

    def __init__(
        self, query: Query, column: str | None = None, top: int | None = None, output_format: str = "parquet"
    ) -> None:
        self._query, self._column, self._top, self._output_format = query, column, top, output_format
        self._workers = BatchWorkers(self._encode_connections, self._add_batch, not query.stop_on_interrupt)
        self._rows = RowStore()

    def add_connection(self, result: ConnectionResult) -> None:
        self._workers.add(result, result.connection)

    def close(self) -> None:
        self._workers.close()

    def sort_rows(self) -> RowStore:
        """Return the rows as `writers.encode_rows` encodes them. Call it after the scan."""
        self._workers.flush()
        self._rows.entries.sort()
        return self._rows

    def iter_rows(self) -> Iterator[TransactionRow]:
        """Decode the rows of the `output_format` "table"."""
        return map(TransactionRow._make, map(msgpack.decode, self.sort_rows()))

    def _encode_connections(self, results: list[ConnectionResult]) -> RowBatch:
        rows = [row for result in results for row in iter_transaction_rows(result, self._query)]
        rows = sorted(rows, key=self._get_key)[: self._top]
        return RowBatch.from_rows(list(map(self._get_key, rows)), encode_rows(self._output_format, TRANSACTIONS, rows))

    def _add_batch(self, batch: RowBatch) -> None:
        entries = self._rows.entries
        if self._top and len(entries) == self._top and (not batch.entries or batch.entries[0] > entries[-1]):
            return
        entries += self._rows.write_batch(batch)
        if self._top and len(entries) >= self._top:
            entries.sort()
            del entries[self._top :]

    def _get_key(self, row: TransactionRow) -> tuple[float, int]:
        return -self._get_score(row), row.request_frame

    def _get_score(self, row: TransactionRow) -> float:
        if self._column is None:
            return -row.time_s
        if row.response_frame is None and self._column in RESPONSE_WAITS:  # a request that hangs must not rank last
            return row.total_ms - row.request_ms
        value: float | None = getattr(row, self._column)
        return -1.0 if value is None else value
