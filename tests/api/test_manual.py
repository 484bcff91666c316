"""The documentation's examples run, and the names that it lists exist."""

import doctest
import re

from tcpforensics.export.conclusions import CONCLUSIONS
from tcpforensics.export.events import EVENTS
from tcpforensics.export.flows import get_flow_table
from tcpforensics.export.series import SERIES
from tcpforensics.export.services import SERVICES
from tcpforensics.export.transactions import TRANSACTIONS
from tcpforensics.tracking.event_kinds import EVENT_NAMES
from tests.commands import ROOT


def test_python_examples(monkeypatch):
    monkeypatch.chdir(ROOT)
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    result = doctest.testfile("docs/python.md", module_relative=False, optionflags=flags, encoding="utf-8")
    assert result.attempted and not result.failed


def test_formats_page_lists_all_columns_and_events_and_no_unknown_names():
    text = (ROOT / "docs" / "formats.md").read_text(encoding="utf-8")
    tables = (EVENTS, SERIES, CONCLUSIONS, SERVICES, TRANSACTIONS)
    assert {*EVENT_NAMES, *(name for table in tables for name in table.names)} <= set(re.findall(r"`(\w+)`", text))
    documented = [
        line.split("|")[1] for line in text.partition("## Other tools' names")[2].splitlines() if "| `" in line
    ]
    known_names = {*get_flow_table(False).names, *SERIES.names, *EVENT_NAMES}
    assert set(re.findall(r"`([\w.]+)`", " ".join(documented))) <= known_names
