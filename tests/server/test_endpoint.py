import pytest

from alh.errors import UsageError
from alh.server.endpoint import Endpoint


@pytest.mark.parametrize("ending", ["", "/", "/v1", "/v1/", "/v1/chat/completions"])
@pytest.mark.parametrize("scheme", ["", "http://"])
def test_a_url_works_with_or_without_v1(scheme, ending):
    endpoint = Endpoint.parse(f"{scheme}localhost:8000{ending}")
    assert (endpoint.url, endpoint.metrics_url) == ("http://localhost:8000", "http://localhost:8000/metrics")


@pytest.mark.parametrize(
    "url",
    [
        "ftp://localhost",
        "http://",
        "",
        "localhost:port",
        "http://me:hunter2@localhost",
        "localhost?key=hunter2",
    ],
)
def test_a_bad_url_is_refused_without_echoing_a_secret(url):
    with pytest.raises(UsageError) as refusal:
        Endpoint.parse(url)
    assert "hunter2" not in str(refusal.value)


def test_the_key_goes_only_to_the_server_that_it_is_for(monkeypatch):
    monkeypatch.setenv("ALH_API_KEY", "hunter2")
    endpoint = Endpoint.parse("localhost:1", metrics_url="localhost:2/metrics")
    assert endpoint.headers_for(endpoint.url) == {"Authorization": "Bearer hunter2"}
    assert endpoint.headers_for(endpoint.metrics_url) == {}
    assert "hunter2" not in repr(endpoint)


@pytest.mark.parametrize(
    ("base_url", "key"),
    [
        ("https://LocalHost:443/other/v1", "openai"),
        ("", None),
        ("http://localhost/v1", None),
        ("http://localhost:443/v1", None),
        ("https://localhost:8000/v1", None),
        ("https://localhost.test/v1", None),
        ("https://localhost:port", None),
    ],
)
def test_openais_key_goes_only_to_the_origin_that_its_base_url_names(base_url, key, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "openai")
    monkeypatch.setenv("OPENAI_BASE_URL", base_url)
    assert Endpoint.parse("https://localhost").api_key == key
    monkeypatch.setenv("ALH_API_KEY", "ours\n")
    assert Endpoint.parse("https://localhost").api_key == "ours"


def test_a_key_that_cannot_go_in_a_header_is_refused(monkeypatch):
    monkeypatch.setenv("ALH_API_KEY", "a\nb")
    with pytest.raises(UsageError, match="ALH_API_KEY"):
        Endpoint.parse("localhost:1")
