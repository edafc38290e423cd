"""Builds the last commit from source in new environments. It downloads torch, and a model from the hub."""

import pytest

from environments import Environment
from guides import GUIDES, follow
from places import ROOT

OLDER_TORCH = "2.10.0"


@pytest.fixture(scope="module")
def from_git(tmp_path_factory):
    return Environment(tmp_path_factory.mktemp("empty"), f"git+{ROOT.as_uri()}")


@pytest.fixture(scope="module")
def older(tmp_path_factory):
    return Environment(tmp_path_factory.mktemp("older"), f"torch=={OLDER_TORCH}", "build")


def test_from_git_into_an_empty_environment(from_git):
    from_git.assert_runs_the_demo()


@pytest.mark.parametrize("name", list(reversed(GUIDES)))  # Those that need no other package come first.
def test_each_guide_works_there(from_git, name, tmp_path):
    follow(GUIDES[name], tmp_path, from_git.variables, installs=True)


def test_from_the_source_distribution_beside_an_older_torch(older, tmp_path):
    older.run("python", "-m", "build", "--sdist", "--outdir", tmp_path, ROOT)
    older.pip("install", *tmp_path.glob("*.tar.gz"))
    assert f"torch {OLDER_TORCH}" in older.run("isoshard", "--version")
    older.assert_runs_the_demo()
