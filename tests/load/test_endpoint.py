import pytest

from alh.errors import UsageError
from alh.load.endpoint import Endpoint, api_key_from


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


def test_the_key_goes_only_to_the_server_that_it_is_for():
    endpoint = Endpoint.parse("localhost:1", "hunter2", "localhost:2/metrics")
    assert endpoint.headers_for(endpoint.url) == {"Authorization": "Bearer hunter2"}
    assert endpoint.headers_for(endpoint.metrics_url) == {}
    assert "hunter2" not in repr(endpoint)


def test_the_key_comes_from_either_variable():
    assert api_key_from({"ALH_API_KEY": "a\n", "OPENAI_API_KEY": "b"}) == "a"
    assert api_key_from({"ALH_API_KEY": "", "OPENAI_API_KEY": "b"}) == "b"
    assert api_key_from({}) is None
    with pytest.raises(UsageError, match="ALH_API_KEY"):
        api_key_from({"ALH_API_KEY": "a\nb"})
