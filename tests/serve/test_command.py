"""Starting, refusing to start, and stopping."""

import json
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from pipeline import InvalidInput
from pipeline.serve.settings import parse_arguments, settings_from
from tests.serve.running import COMMAND, ENDLESS, PATIENCE, running


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.delenv("PIPELINE_API_KEY", raising=False)


def settings(*arguments):
    """Binds nothing and contacts nothing."""
    return settings_from(parse_arguments(list(arguments)))


def refusal(*command):
    run = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=PATIENCE)
    assert (run.returncode, run.stderr.count("\n")) == (1, 1), run.stderr
    return run.stderr


def test_the_defaults_are_private():
    defaults = settings()
    assert (defaults.host, defaults.port) == ("127.0.0.1", 8000)
    assert not defaults.allowed_hosts and not defaults.allowed_origins


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "localhost.test"])
def test_another_address_needs_a_key(host, monkeypatch):
    with pytest.raises(InvalidInput, match="needs an API key"):
        settings("--host", host)
    with pytest.raises(InvalidInput, match="one or more"):
        settings("--host", host, "--api-key=")
    monkeypatch.setenv("PIPELINE_API_KEY", "from-the-environment")
    assert settings("--host", host).api_key == "from-the-environment"
    assert settings("--host", host, "--api-key=given").api_key == "given"


@pytest.mark.parametrize(
    "argument", ["--port=65536", "--max-queue=-1", "--allow-host=a:80", "--allow-origin=page.test"]
)
def test_arguments_that_could_not_work_are_refused(argument, capsys):
    with pytest.raises(SystemExit):
        settings(argument)
    assert "expected" in capsys.readouterr().err


def test_a_busy_port_is_reported_before_the_model_loads(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"Port {port} is in use" in refusal(*COMMAND, f"--port={port}", "--model", tmp_path)


@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_shutdown_tells_every_client_and_exits_with_zero(model, tmp_path, number):
    with running(model, tmp_path, "--max-context=32768") as server, ThreadPoolExecutor() as pool:
        with server.busy() as lines:
            waiting = pool.submit(server.post, **ENDLESS, max_tokens=None)
            server.wait_for_requests(2)
            server.process.send_signal(number)
            last = list(filter(None, lines))[-1]
        assert json.loads(last.removeprefix("data: "))["error"]["code"] == "shutting_down"
        assert waiting.result().status_code == 503
        assert server.process.wait(PATIENCE) == 0
