"""Hosts, origins and keys. Every request goes to this suite's own server on loopback."""

import openai
import pytest

from tests.serve.conftest import KEY

PAGE = "http://localhost:3000"


def status(server, **headers):
    return server.http.get("/v1/models", headers=headers).status_code


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:8000", "127.0.0.1:1", "[::1]:8000"])
def test_loopback_names_are_ours(server, host):
    assert status(server, host=host) == 200


@pytest.mark.parametrize(
    "host", ["models.test", "localhost.models.test", "127.0.0.1.test", "localhost@a.test", ""]
)
def test_other_hosts_are_refused(server, host):
    assert status(server, host=host) == 403


@pytest.mark.parametrize("origin", [PAGE, "https://page.test", "null", ""])
def test_foreign_origins_are_refused_without_cors_headers(server, origin):
    headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
    for method in ("POST", "OPTIONS"):
        response = server.http.request(method, "/v1/completions", headers=headers)
        assert response.status_code == 403
        assert response.json()["error"]["code"] == "origin_not_allowed"
        assert not any(name.startswith("access-control") for name in response.headers)


def test_our_own_origin_passes_without_cors_headers(server):
    response = server.http.get("/health", headers={"Origin": server.url})
    assert response.is_success and "access-control-allow-origin" not in response.headers


def test_only_the_allowed_host_and_origin_are_added(configured):
    assert status(configured, host="models.test:8000") == 200
    assert status(configured, host="other.test") == 403
    assert status(configured, origin="http://localhost:3001") == 403
    preflight = {"Access-Control-Request-Method": "POST", "Authorization": ""}
    for response in (
        configured.http.options("/v1/completions", headers=preflight | {"Origin": PAGE}),
        configured.http.get("/v1/models", headers={"Origin": PAGE}),
    ):
        assert response.is_success and response.headers["access-control-allow-origin"] == PAGE


def test_the_key_guards_all_but_health(configured):
    assert configured.chat(max_tokens=1).choices
    with pytest.raises(openai.AuthenticationError) as caught:
        configured.client.with_options(api_key=KEY[:-1]).models.list()
    assert caught.value.code == "invalid_api_key"
    for wrong in ("", "Bearer", KEY, f"Basic {KEY}", f"Bearer {KEY}x", "Bearer é".encode()):
        assert status(configured, authorization=wrong) == 401
    assert configured.http.get("/health", headers={"Authorization": ""}).is_success
    assert KEY not in configured.log
