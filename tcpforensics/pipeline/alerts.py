"""Turns successive conclusions into alerts: one when a fault starts, and one when it has ended."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from tcpforensics.conclusions.conclusion import Conclusion

END_DELAY_S = 10.0  # without an alarm, before a fault has ended; it keeps an intermittent fault in one alert
# The first timeout is often the symptom of a cause that only the next retransmission shows.
CONFIRMATION_DELAYS_S = frozendict(timeouts=1.2)

type FaultKey = tuple[str, str | None]  # (cause, endpoint)


class Alert(NamedTuple):
    event: Literal["started", "ended"]
    epoch: float  # by the capture's clock
    conclusion: Conclusion
    replaced_by: str | None = None  # the cause that later packets showed for the same wait


class AlertTracker:
    def __init__(self) -> None:
        self.active: dict[FaultKey, Alert] = {}  # each with its latest time and conclusion
        self._reported: set[FaultKey] = set()
        self._unconfirmed: dict[FaultKey, float] = {}  # with the time at which each appeared

    def update_alerts(
        self, recent: Iterable[Conclusion], total: Iterable[Conclusion], epoch: float, is_final: bool = False
    ) -> list[Alert]:
        """Take the conclusions of the recent evidence and of all evidence. The latter add faults never reported."""
        alarms = {_get_key(conclusion): conclusion for conclusion in recent if conclusion.is_alarm}
        for conclusion in total:
            if conclusion.is_alarm and _get_key(conclusion) not in self._reported:
                alarms.setdefault(_get_key(conclusion), conclusion)
        self._unconfirmed = {key: self._unconfirmed.get(key, epoch) for key in alarms if key not in self.active}
        alerts = []
        for key, conclusion in alarms.items():
            alert = Alert("started", epoch, conclusion)
            if key not in self.active:
                since = min(self._unconfirmed[key], conclusion.end_epoch or epoch)
                if epoch - since < CONFIRMATION_DELAYS_S.get(conclusion.cause, 0.0) and not is_final:
                    continue
                alerts.append(alert)
            self.active[key] = alert
            self._reported |= {key, (conclusion.cause, None)}  # a later conclusion may merge several endpoints
        for key, latest in list(self.active.items()):
            if key not in alarms:
                cause = latest.replaced_by or _find_replacement(latest.conclusion, alarms.values())
                self.active[key] = latest._replace(replaced_by=cause)
                if epoch - latest.epoch >= END_DELAY_S:
                    alerts.append(self.active.pop(key)._replace(event="ended", epoch=epoch))
        return alerts


def _find_replacement(conclusion: Conclusion, alarms: Iterable[Conclusion]) -> str | None:
    """Return the cause of an alarm with a wait that overlaps the longest of `conclusion`, in the same connection."""
    overlapping = (
        alarm.cause
        for old in conclusion.waits[:1]
        for alarm in alarms
        for wait in alarm.waits
        if wait.stream == old.stream and wait.start < old.end and old.start < wait.end
    )
    return next(overlapping, None)


def _get_key(conclusion: Conclusion) -> FaultKey:
    return conclusion.cause, conclusion.endpoint
