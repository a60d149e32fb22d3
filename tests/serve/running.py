"""A real server process on loopback."""

import re
import subprocess
import sys
import time
import warnings
from contextlib import contextmanager

import httpx
import openai
import pytest

COMMAND = [sys.executable, "-m", "pipeline.serve", "--device", "CPU"]
CHAT = [{"role": "user", "content": "What is the weather in Paris?"}]
# The test model's context is so long that this outlasts any test.
ENDLESS = {"messages": CHAT, "ignore_eos": True, "temperature": 1, "seed": 0}
PATIENCE = 120  # seconds before a hang becomes a failure


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return value


class Server:
    def __init__(self, process, log_path, key):
        self.process = process
        self._log_path = log_path
        self.url = wait_for(self._announced)[1]
        self.port = int(self.url.rpartition(":")[2])
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(
            base_url=self.url, headers=headers, timeout=PATIENCE, trust_env=False
        )
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=key or "unused",
            max_retries=0,
            timeout=PATIENCE,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    @property
    def log(self):
        return self._log_path.read_text(encoding="utf-8", errors="replace")

    def chat(self, messages=CHAT, **options):
        return self.client.chat.completions.create(model="any", messages=messages, **options)

    def complete(self, prompt, **options):
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            return self.client.completions.create(model="any", prompt=prompt, **options)

    def post(self, **fields):
        body = {"messages": CHAT, "max_tokens": 4} | fields
        return self.http.post("/v1/chat/completions", json=body)

    def streaming(self, body):
        return self.http.stream("POST", "/v1/chat/completions", json=body | {"stream": True})

    @contextmanager
    def busy(self):
        """Holds the model with a reply that has begun, and yields the rest of its lines."""
        with self.streaming(ENDLESS) as response:
            lines = response.iter_lines()
            next(line for line in lines if line.startswith("data:"))
            yield lines

    def wait_for_requests(self, count):
        wait_for(lambda: self.http.get("/health").json()["requests"] == count)

    def _announced(self):
        assert self.process.poll() is None, self.log
        return re.search(r"at (http://127\.0\.0\.1:\d+)/v1\n", self.log)


@contextmanager
def running(model, folder, *arguments, key=None, command=COMMAND, **variables):
    log_path = folder / "server.log"
    with pytest.MonkeyPatch.context() as patch, log_path.open("wb") as log:
        patch.setenv("PIPELINE_API_KEY", key or "")
        # So that it lists, and can load, none of this machine's own models.
        places = ("HF_HUB_CACHE", "OLLAMA_MODELS")
        for name, value in (dict.fromkeys(places, folder / "absent") | variables).items():
            patch.setenv(name, str(value))
        process = subprocess.Popen(
            [*command, "--model", model, "--port", "0", *arguments], stdout=log, stderr=log
        )
    try:
        server = Server(process, log_path, key)
        with server.http, server.client:
            yield server
        assert "Traceback" not in server.log and "A request failed" not in server.log, server.log
    finally:
        process.kill()
        process.wait()
