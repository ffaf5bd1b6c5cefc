"""Fixtures for the tests of the commands."""

import json

import pytest
from click.testing import CliRunner

import kvport
import kvport.loading
from kvport_cli import main


class Commands:
    """Runs `kvport` in this process."""

    def result(self, *arguments, stdin=""):
        return CliRunner().invoke(main, [str(argument) for argument in arguments], stdin, catch_exceptions=False)

    def text(self, *arguments, stdin=""):
        result = self.result(*arguments, stdin=stdin)
        assert result.exit_code == 0, result.stderr
        return result.stdout

    def record(self, *arguments, stdin=""):
        return json.loads(self.text(*arguments, "--json", stdin=stdin))

    def error(self, *arguments, stdin=""):
        result = self.result(*arguments, stdin=stdin)
        assert result.exit_code in (1, 2)
        return result.stderr


@pytest.fixture
def cli(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Commands()


@pytest.fixture
def toy(toy, monkeypatch):
    """Makes a model of a scoring function over bytes, which commands then load whatever the path."""

    def make(*scorer, **facts):
        model = toy(*scorer, **facts)
        monkeypatch.setattr(kvport.loading, "load", lambda path, **placement: model)
        return model

    return make
