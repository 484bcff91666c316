"""The Wireshark filter and the command that lead from a conclusion to its packets."""

import os
lazy import shlex

from tcpforensics.common.display_filters import format_connection_filter
from tcpforensics.conclusions.conclusion import Conclusion

LOSS_CAUSES = frozenset(("packet_loss", "timeouts", "policer"))
QUEUE_CAUSES = frozenset(("bufferbloat", "ack_path_congested"))
REQUEST_CAUSES = frozenset(("slow_answer", "no_answer", "slow_client", "closed_early", "none"))


def format_conclusion_filter(conclusion: Conclusion) -> str:
    """Return the filter for the connection or lookup with the longest wait, or "" if there is none."""
    if not conclusion.waits:
        return ""
    wait = conclusion.waits[0]
    if conclusion.cause == "slow_dns":
        return f"dns && {format_connection_filter(wait.client)}"  # a retry may go to another resolver
    return format_connection_filter(wait.client, conclusion.endpoint)


def format_conclusion_command(conclusion: Conclusion) -> str:
    """Return the command that shows the longest wait, or "" if its capture cannot be read again."""
    if not conclusion.waits or conclusion.waits[0].file in ("", "-"):
        return ""
    wait = conclusion.waits[0]
    if wait.stream is None:
        return format_command("plot", wait.file, "-k waterfall -o graph.png")
    stream = f"--stream {wait.stream}"
    if conclusion.cause in QUEUE_CAUSES:
        return format_command("plot", wait.file, f"{stream} -k rtt -o graph.png")
    if "src" in wait.facts and not conclusion.is_failure:  # a limit of one transfer
        if conclusion.cause in LOSS_CAUSES:
            return format_command("explain", wait.file, stream)
        return format_command("plot", wait.file, f"{stream} -o graph.png")
    has_requests = conclusion.cause in REQUEST_CAUSES or conclusion.kind == "lock_step"
    if has_requests and conclusion.kind not in ("greeting", "tls_hello", "tls_handshake"):
        return format_command("transactions", wait.file, stream)
    return format_command("plot", wait.file, f"{stream} -k ladder -o graph.png")


def format_command(command: str, file: str, options: str) -> str:
    path = f"./{file}" if file.startswith("-") else file
    quoted = f'"{path}"' if os.name == "nt" else shlex.quote(path)
    return f"tcpforensics {command} {quoted} {options}"
