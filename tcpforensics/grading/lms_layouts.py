"""Recognises the file names that learning management systems (LMS) export, and names the feedback that they import.

Each layout is parsed for a whole directory at once, since one name alone is often ambiguous.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from itertools import takewhile
from math import log
from statistics import median
from typing import NamedTuple

from tcpforensics.grading.gradescope_roster import read_roster
from tcpforensics.grading.submission_scanner import ROSTER_NAME, FileTree, Parts

FEEDBACK_NAME = "feedback.html"
MOODLE_NAME = re.compile(r"(?P<prefix>(?P<name>.+?)(_(?P<id>\d+))?)_assignsubmission_")  # "Default group" has no id
BLACKBOARD_NAME = re.compile(r"(?P<head>.+?_.+?)_attempt_(?P<time>\d{4}(-\d\d){5})")
BLACKBOARD_USER = re.compile(r"\(([^()]+)\)\s*$")  # ends the receipt's first line: "Name: Ann Lee (alee)"
BRIGHTSPACE_NAME = re.compile(
    r"(?P<prefix>(?P<id>\d+)-(?P<assignment>\d+) - (?P<name>.+?)( - .+?)?? - "
    r"(?P<time>(\S+ ){0,4}?\d{4}\b.*?))( - (?P<file>.+)|(?P<archive>\.zip))?"
)
BRIGHTSPACE_TIME_FORMATS = [
    f"{date} {clock}"
    for date in ("%b %d %Y", "%B %d %Y", "%d %b %Y", "%d %B %Y", "%Y-%m-%d")
    for clock in ("%I:%M %p", "%H:%M")
]
CANVAS_TAIL = r"_(?:(?P<attachment>\d{3,})_|text\.|link\.)"
CANVAS_ANONYMOUS_NAME = re.compile(rf"(LATE_)?(?P<id>anon_[A-Za-z0-9]{{5}}){CANVAS_TAIL}")
CANVAS_IDS = re.compile(rf"(?=(?P<late>_LATE|_late)?_(?P<id>\d+)(?P<tail>{CANVAS_TAIL}))")
MAX_GROUP_NUMBER = 999  # as in "group_12"
GRADESCOPE_NAME = re.compile(r"submission_(?P<id>\d{3,})")
DATED_NAME = re.compile(r"[^_]*_20\d\d(0\d|1[0-2])[0-3]\d_\d{4}(\d\d)?_")  # run_20250131_0930_reno.pcap
MAX_RECEIPT_LINE_BYTES = 1000

type Directory = Mapping[str, str | None]  # the readable path of each entry, by name


class Owner(NamedTuple):
    """A student or group, as one entry of an export names it."""

    site: str
    name: str
    id: str
    feedback_name: str = ""  # the path in a zip of feedback that the site can import
    attempt: str = ""  # sorts by time


def find_owners(tree: FileTree) -> dict[Parts, Owner]:
    """Return the owner of each entry of `tree` that an LMS named, by the entry's path."""
    directories: dict[Parts, dict[str, str | None]] = defaultdict(dict)
    for file in tree:
        for depth, name in enumerate(filter(None, file.parts)):
            directories[file.parts[:depth]][name] = file.path
    owners: dict[Parts, Owner] = {}
    for parse_directory in (_parse_moodle, _parse_blackboard, _parse_brightspace, _parse_canvas, _parse_gradescope):
        found = {
            (*parent, name): owner
            for parent, directory in directories.items()
            for name, owner in parse_directory(directory).items()
        }
        if parse_directory not in (_parse_canvas, _parse_gradescope) or _is_export(found, tree):
            owners = found | owners
    return owners


def _is_export(owners: dict[Parts, Owner], tree: FileTree) -> bool:
    """Students may choose such names too. An export has them on most files, and many students in a directory."""
    files = [file.parts for file in tree if file.parts[-1] not in ("", ROSTER_NAME)]
    owned_count = sum(any(parts[: depth + 1] in owners for depth in range(len(parts))) for parts in files)
    outermost = [path for path in owners if not any(path[:depth] in owners for depth in range(len(path)))]
    parents, entries = {path[:-1] for path in outermost}, {(path[:-1], owners[path].id) for path in outermost}
    return 2 * owned_count > len(files) and (len(parents) == 1 or len(entries) > len(parents))


def format_moodle_feedback_name(name: str, participant_id: str) -> str:
    """Moodle's `importziplib.php` reads the participant number after the first underscore."""
    return f"{re.sub(r'[_/\\]', ' ', name)}_{participant_id}_assignsubmission_file_/{FEEDBACK_NAME}"


def _parse_moodle(directory: Directory) -> dict[str, Owner]:
    owners = {}
    for entry in directory:
        if match := MOODLE_NAME.match(entry):
            name, participant_id = match["name"].strip(), match["id"] or ""
            owners[entry] = Owner("moodle", name, participant_id, format_moodle_feedback_name(name, participant_id))
    return owners


def _parse_blackboard(directory: Directory) -> dict[str, Owner]:
    """Split TITLE_USER, both of which may hold underscores: by a receipt, or else by the prefix common to all."""
    matches = {entry: match for entry in directory if (match := BLACKBOARD_NAME.match(entry))}
    heads = sorted({match["head"] for match in matches.values()})
    if not heads:
        return {}
    columns = zip(*(head.split("_")[:-1] for head in heads), strict=False)
    title = "_".join(words[0] for words in takewhile(lambda words: len(set(words)) == 1, columns))
    if len(heads) == 1:
        title = re.findall(r"^[^_]*(?:_\d+(?=_))*", heads[0])[0]
    for entry, match in matches.items():
        if entry == f"{match[0]}.txt" and (path := directory[entry]):
            with open(path, "rb") as receipt:
                user = BLACKBOARD_USER.search(receipt.readline(MAX_RECEIPT_LINE_BYTES).decode(errors="replace"))
            if user and match["head"].endswith(f"_{user[1]}"):
                title = match["head"].removesuffix(f"_{user[1]}")
                break
    users = {entry: match["head"].removeprefix(f"{title}_") for entry, match in matches.items()}
    return {entry: Owner("blackboard", user, user, "", matches[entry]["time"]) for entry, user in users.items()}


def _parse_brightspace(directory: Directory) -> dict[str, Owner]:
    """Parse USER-ASSIGNMENT - NAME - TIME. A group's name is followed by that of the member who submitted."""
    matches = {entry: match for entry in directory if (match := BRIGHTSPACE_NAME.fullmatch(entry))}
    first_ids, second_ids = ({match[group] for match in matches.values()} for group in ("id", "assignment"))
    id_group = "assignment" if len(first_ids) == 1 < len(second_ids) else "id"  # the number that varies
    return {
        entry: Owner(
            "brightspace",
            match["name"],
            match[id_group],
            f"{match['prefix']}{' - ' if match['file'] else '/'}{FEEDBACK_NAME}",
            _parse_brightspace_time(match["time"]),
        )
        for entry, match in matches.items()
    }


def _parse_brightspace_time(text: str) -> str:
    """Return `text`, such as "Jan 31, 2025 930 AM", in ISO 8601; or "" if it is in another language."""
    normalized = re.sub(r" (\d{1,2})[_:.]?(\d\d)( ?[AP]M)?$", r" \1:\2\3", text.replace(",", ""), flags=re.I)
    for time_format in BRIGHTSPACE_TIME_FORMATS:
        with suppress(ValueError):
            return datetime.strptime(normalized, time_format).isoformat()
    return ""


def _parse_canvas(directory: Directory) -> dict[str, Owner]:
    """Parse NAME[_LATE]_USER_ATTACHMENT_FILE, where NAME may end in a number and FILE may start with one."""
    owners, readings = {}, {}
    for entry in directory:
        if match := CANVAS_ANONYMOUS_NAME.match(entry):
            owners[entry] = Owner("canvas", match["id"], match["id"], _format_canvas_feedback_name(match[0]))
        elif not DATED_NAME.match(entry) and (matches := [m for m in CANVAS_IDS.finditer(entry) if m.start()]):
            readings[entry] = _drop_later_readings(matches)
    attachments = [int(matches[0]["attachment"] or 0) for matches in readings.values() if len(matches) == 1]
    typical_attachment = median(known) if (known := list(filter(None, attachments))) else None
    chosen = {entry: _choose_canvas_reading(matches, typical_attachment) for entry, matches in readings.items()}
    users_by_attachment = defaultdict(set)
    for entry, match in chosen.items():
        users_by_attachment[match["attachment"] or entry].add(match["id"])
        name, prefix = entry[: match.start()], entry[: match.end("tail")]
        owners[entry] = Owner("canvas", name, match["id"], _format_canvas_feedback_name(prefix))
    is_repetitive = 2 * len(users_by_attachment) <= len(chosen) and any(
        len(u) > 1 for u in users_by_attachment.values()
    )
    return {} if is_repetitive else owners  # as in reno_40_100_a.pcap and reno_80_100_a.pcap


def _drop_later_readings(matches: list[re.Match[str]]) -> list[re.Match[str]]:
    """Keep the first reading, and the one that starts a number later. "LATE" marks the end of the name for certain."""
    first = matches[0]
    return [first] if first["late"] else [first, *(m for m in matches[1:] if m.start() == first.end("id"))]


def _choose_canvas_reading(matches: list[re.Match[str]], typical_attachment: float | None) -> re.Match[str]:
    """Attachment ids are serial, so those of one assignment are of one magnitude."""
    first, last = matches[0], matches[-1]
    if not last["attachment"] or not first["attachment"]:
        return last if int(first["id"]) <= MAX_GROUP_NUMBER else first
    if typical_attachment:
        return min(matches, key=lambda match: abs(log((int(match["attachment"]) + 1) / typical_attachment)))
    return last if int(first["id"]) <= MAX_GROUP_NUMBER and int(last["attachment"]) > int(last["id"]) else first


def _format_canvas_feedback_name(prefix: str) -> str:
    """Canvas finds the submission by the user and attachment ids, so an entry without an attachment gets no name."""
    return f"{prefix}{FEEDBACK_NAME}" if prefix.endswith("_") else ""


def _parse_gradescope(directory: Directory) -> dict[str, Owner]:
    matches = {entry: match for entry in directory if (match := GRADESCOPE_NAME.fullmatch(entry))}
    roster = read_roster(path) if matches and (path := directory.get(ROSTER_NAME)) else {}
    return {entry: Owner("gradescope", *roster.get(entry, (entry, match["id"]))) for entry, match in matches.items()}
