"""A request gets the model that it names, if that is on disk and fits the memory."""

import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from pipeline import StaticLLMPipeline
from tests.serve.running import CHAT, running, wait_for
from tests.support.on_disk import downloaded

OTHER = "owner/Other"


@pytest.fixture(scope="module")
def serve(tiny, model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    files = list(tiny("qwen3").ir.iterdir())
    downloaded(folder / "hub", OTHER, *(f for f in files if f.name != "generation_config.json"))
    downloaded(folder / "hub", "owner/begun", *(f for f in files if f.suffix != ".bin"))
    huge = downloaded(folder / "hub", "owner/huge", *files) / "blobs" / "openvino_model.bin.0"
    with huge.open("r+b") as file:
        file.truncate(10**10)
    with socket.create_server(("127.0.0.1", 0)) as hub:
        places = {"HF_HUB_CACHE": folder / "hub", "PIPELINE_CACHE": folder / "cache"}
        places["HF_ENDPOINT"] = f"http://127.0.0.1:{hub.getsockname()[1]}"
        yield lambda mb: running(
            model, folder, "--max-context=32768", f"--memory-mb={mb}", **places
        )
        hub.setblocking(False)
        with pytest.raises(BlockingIOError):
            hub.accept()  # nothing has asked the Hub


def loaded(server):
    return {each["name"] for each in server.http.get("/api/ps").json()["models"]}


@pytest.mark.slow
def test_each_name_gets_its_model(serve, tiny, llm):
    expected = StaticLLMPipeline(tiny("qwen3").ir, "CPU").generate(CHAT, max_new_tokens=4).text
    with serve(4000) as server:
        assert [each.id for each in server.client.models.list()] == [llm.name, "owner/huge", OTHER]
        for name in (OTHER, "owner/other:latest"):
            reply = server.post(model=name).json()
            assert (reply["model"], reply["choices"][0]["message"]["content"]) == (OTHER, expected)
        for name in ("gpt-4o", "owner/begun", "qwen3-8b", str(tiny("qwen3").ir), "../*"):
            assert server.post(model=name).json()["model"] == llm.name
        assert server.post(model="owner/huge").json()["error"]["code"] == "model_too_large"
        assert loaded(server) == {llm.name, OTHER}
        server.http.post("/api/generate", json={"model": OTHER, "keep_alive": 0})
        assert loaded(server) == {llm.name}


def test_with_room_for_one_a_model_waits_until_the_other_has_finished(serve, llm):
    with serve(600) as server, ThreadPoolExecutor() as pool:
        with server.busy() as lines:
            with pytest.raises(httpx.ReadTimeout):  # one that has gone displaces nothing
                server.http.post("/api/generate", json={"model": OTHER}, timeout=0.3)
            assert server.post().json()["model"] == llm.name
            waiting = pool.submit(server.post, model=OTHER)
            server.wait_for_requests(2)
            assert all("error" not in next(lines) for _ in range(200))
            assert loaded(server) == {llm.name}
        assert waiting.result().json()["model"] == OTHER
        assert loaded(server) == {OTHER}
        assert server.post().json()["model"] == llm.name
        wait_for(lambda: loaded(server) == {llm.name})
