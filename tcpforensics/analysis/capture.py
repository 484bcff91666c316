"""The capture-wide results of one pass."""

from dataclasses import dataclass, field, fields

from tcpforensics.analysis.flow_ids import get_stream, is_second_direction
from tcpforensics.capture.capture_statistics import CaptureStatistics
from tcpforensics.common.containers import FloatArray


@dataclass(frozen=True)
class CaptureMetadata:
    """The picklable part of a `Capture`."""

    facts: CaptureStatistics
    connections: int
    duplicates: int
    warnings: list[str]
    interrupted: bool
    clock_resolution: float  # 0 unless it is coarse
    clock_steps: list[tuple[int, float]]  # (frame, seconds added from that frame on to undo a backward step)


@dataclass(frozen=True)
class Capture(CaptureMetadata):
    events: FloatArray = field(default_factory=FloatArray)  # EVENT_COLUMNS, unordered
    endpoints: dict[int, tuple[str, str]] = field(default_factory=dict)  # by stream, if events or packets are retained

    def get_endpoints(self, flow_id: int) -> tuple[str, str]:
        """Return the source and the destination of `flow_id`."""
        first, second = self.endpoints[get_stream(flow_id)]
        return (second, first) if is_second_direction(flow_id) else (first, second)

    def get_metadata(self) -> CaptureMetadata:
        return CaptureMetadata(*(getattr(self, item.name) for item in fields(CaptureMetadata)))
