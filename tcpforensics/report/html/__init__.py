"""A self-contained HTML report that works offline."""

from tcpforensics.report.html.page import HtmlPage as HtmlPage
