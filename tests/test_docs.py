"""Checks that the manual's links resolve, and that its commands use only options that exist."""

import re
import shlex

import click
import pytest

from tcpforensics.cli import main
from tests.commands import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def list_anchors(page):
    """Return the anchors that GitHub derives from the headings of `page`."""
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@each_page
def test_relative_links_resolve(page):
    for file_name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file_name if file_name else page
        assert target.exists()
        assert not anchor or anchor in list_anchors(target)


@each_page
def test_commands_use_existing_options_and_samples(page):
    pattern = r"(?:^\s*|\$ |\| |`|bin/)tcpforensics ([a-z]+)([^`\n\\]*)"
    for name, arguments in re.findall(pattern, page.read_text(encoding="utf-8"), re.MULTILINE):
        command = main.get_command(click.Context(main), name)
        options = {option for parameter in command.params for option in (*parameter.opts, *parameter.secondary_opts)}
        for word in shlex.split(arguments, comments=True):
            assert not re.match(r"--?[a-z]", word) or word in options, f"{name} has no option {word}"
            assert not word.startswith("sample_pcaps/") or (ROOT / word).exists()
