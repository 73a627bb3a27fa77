"""The pytest hook and fixture that every suite on the real binary shares."""

import pytest
from harness import BINARY, Stack


def pytest_sessionstart():
    if not BINARY.is_file():
        pytest.exit(f"{BINARY} is missing: run `cargo build`, or set SESSIONGATE_BINARY", returncode=1)


@pytest.fixture
def stack(tmp_path):
    with Stack(tmp_path) as stack:
        yield stack
    # pytest shows this only for a test that failed.
    for process in stack.processes:
        print(f"--- {process.log_file}\n{process.log[-3000:]}")
