import subprocess
import sys

import pytest

from tests.support.recipes import PROJECT


@pytest.mark.parametrize(
    ("target", "seeds"), [("schemas", 100), ("conversations", 600), ("tool_calls", 150)]
)
@pytest.mark.slow
def test_some_seeds(target, seeds):
    command = [sys.executable, "-m", "tests.decoding.fuzz", target, "0", str(seeds)]
    done = subprocess.run(command, cwd=PROJECT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-30:] + done.stderr
    assert int(done.stdout.split()[-1]) > seeds // 6
