"""Runs the adapter benchmark scripts as cases of the suite."""

import json
from dataclasses import dataclass

from .processes import BENCH_DIRECTORY, REPOSITORY_ROOT, BenchmarkError, run_command
from .report import Row
from .runner import CaseResult, RunOptions

APPS_PYTHON = REPOSITORY_ROOT / "target/apps-venv/bin/python"


@dataclass(frozen=True)
class ScriptCase:
    """The script chooses its own rounds and peers, so --rounds and --baseline do not apply."""

    summary: str
    file_name: str
    is_slow: bool = True

    def run(self, options: RunOptions) -> CaseResult:
        if not APPS_PYTHON.exists():
            raise BenchmarkError("the apps are not installed: run tests/apps/run")
        binary_variable = f"SESSIONGATE_BINARY={options.binary}"
        output = run_command("env", binary_variable, APPS_PYTHON, BENCH_DIRECTORY / self.file_name, "--json")
        return CaseResult([Row("p50_us", **row) for row in json.loads(output)])
