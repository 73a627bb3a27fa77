import time
from pathlib import Path


def wait_for_latch(latch_path):
    """Blocks the request, after its session is read, until the test creates `latch_path`."""
    if latch_path:
        Path(f"{latch_path}.reached").touch()
        while not Path(latch_path).exists():
            time.sleep(0.005)
