"""Rules and rubrics of format 1 must keep loading. The archive holds those of commit 9881344; never regenerate it."""

import tarfile
from pathlib import Path

import pytest

from tcpforensics.grading.rubric import Rubric
from tcpforensics.rule_engine.rules import RuleSet
from tcpforensics.rule_engine.toml_reader import read_toml


@pytest.fixture(scope="module")
def stored_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("stored")
    with tarfile.open(Path(__file__).parents[1] / "data" / "rules_9881344.tar.xz") as archive:
        archive.extractall(directory)
    return directory / "rules"


@pytest.mark.parametrize(("name", "file_count"), [("verdicts", 24), ("findings", 29)])
def test_stored_rules_load_as_user_rules_and_pass_their_examples(stored_directory, name, file_count):
    paths = set((stored_directory / name).iterdir())
    assert len(paths) == file_count
    assert paths <= {rule.path for rule in RuleSet([stored_directory / name])}


def test_stored_rubrics_load(stored_directory):
    rubrics = [Rubric(read_toml(path), str(path)) for path in (stored_directory / "rubrics").iterdir()]
    assert len(rubrics) == 8 and all(rubric.criteria for rubric in rubrics)
