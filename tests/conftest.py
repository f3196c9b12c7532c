import json
import os
import shlex
from dataclasses import dataclass

import pytest
from hypothesis import HealthCheck, settings

os.environ["JAX_PLATFORMS"] = "cpu"

from embtool.cli.main import run
from tests.support import not_json
from tests.support.buckets import bucket, bucket_service, gs, impatient, s3  # noqa: F401

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def in_scratch_directory(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "jax"))


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=not_json)


class Cli:
    """Runs a command line, given without the word `embtool`, in this process."""

    def __init__(self, capsys):
        self._capsys = capsys

    def __call__(self, line, code=0):
        self._capsys.readouterr()
        outcome = Outcome(run(shlex.split(line)), *self._capsys.readouterr())
        assert outcome.code == code, outcome.err + outcome.out
        return outcome

    def code(self, line):
        """The exit code, whatever it is."""
        return run(shlex.split(line))

    def json(self, line, code=0):
        return self(f"{line} --json", code).json

    def fails(self, line, *words, code=2):
        """The command must end with one error message, which holds all of `words`."""
        outcome = self(f"{line} --json", code)
        message = outcome.json["error"]["message"]
        assert outcome.json["error"]["code"] == code
        assert message in outcome.err
        for word in words:
            assert word in message
        return message


@pytest.fixture
def cli(capsys):
    return Cli(capsys)
