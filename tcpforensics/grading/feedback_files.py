"""Names the feedback pages, and zips them in the layout that the course site imports."""

import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from tcpforensics.common.outputs import open_atomic
from tcpforensics.grading.submissions import Submission

MAX_PAGE_NAME_CHARS = 60  # at four bytes per character, within NAME_MAX


def make_page_paths(directory: Path, submissions: Sequence[Submission]) -> list[Path]:
    """Return one path per submission, unique even on a case-insensitive file system."""
    used_stems, paths = set(), []
    for number, submission in enumerate(submissions, 1):
        stem = re.sub(r"\W+", "-", submission.student.name).strip("-")[:MAX_PAGE_NAME_CHARS] or "student"
        if stem.casefold() in used_stems:
            stem = f"{stem}.{number}"
        used_stems.add(stem.casefold())
        paths.append(directory / f"{stem}.html")
    return paths


def write_feedback_zip(
    path: Path, submissions: Sequence[Submission], pages: Sequence[Path], member_names: Mapping[int, list[str]]
) -> list[str]:
    """Return each page's first name in the zip. `member_names` replaces the site's name, by submission index."""
    first_names = []
    with open_atomic(path) as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for index, (submission, page) in enumerate(zip(submissions, pages, strict=True)):
            site_name = submission.owner and submission.owner.feedback_name
            names = member_names.get(index) or [site_name or page.name]
            for name in names:
                archive.write(page, name)
            first_names.append(names[0])
    return first_names
