import pytest

from alh.alerts.options import Address, GrafanaAccess
from alh.cli.shared_options import read_outlet_options
from alh.errors import UsageError
from tests.alerts.harness import SECRET


@pytest.mark.parametrize(
    ("text", "host"),
    [("9464", "127.0.0.1"), (":9464", "127.0.0.1"), (" 0.0.0.0:9464", "0.0.0.0"), ("[::1]:9464", "::1")],
)
def test_the_exporter_is_on_loopback_unless_told_otherwise(text, host):
    assert Address.parse(text) == Address(host, 9464)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"listen": "65536"}, "--listen takes a port"),
        ({"listen": "http://localhost:9464"}, "--listen takes a port"),
        ({"slack": f"hooks.example/{SECRET}"}, "--slack needs a URL"),
        ({"webhook": f"https://hooks.example:{SECRET}/"}, "--webhook needs a URL"),
        ({"webhook": f"https://hooks.example/{SECRET}\nHost: x"}, "--webhook needs a URL"),
        ({"alertmanager": [f"file:///{SECRET}"]}, "--alertmanager needs a URL"),
        ({"grafana": f"http://[{SECRET}"}, "--grafana needs a URL"),
        ({"alert_labels": ["team"]}, "takes NAME=VALUE"),
        ({"alert_labels": ["my-team=x"]}, "takes NAME=VALUE"),
        ({"alert_labels": ["run=x"]}, "cannot set run"),
    ],
)
def test_a_wrong_option_is_named_and_a_url_is_not(options, message):
    with pytest.raises(UsageError, match=message) as raised:
        read_outlet_options(**options)
    assert SECRET not in str(raised.value)


def test_options_do_not_show_their_secrets():
    url = f"https://me:{SECRET}@hooks.example"
    assert SECRET not in repr(read_outlet_options(alertmanager=[url], webhook=url, slack=url, grafana=url))


@pytest.mark.parametrize(
    ("url", "access"),
    [
        ("http://g:3000/\n", GrafanaAccess("http://g:3000", None, None)),
        ("https://g/sub/d/abc/title?from=now&orgId=2", GrafanaAccess("https://g/sub", None, 2)),
        ("http://me:p%40ss@[::1]:3000/api", GrafanaAccess("http://[::1]:3000", ("me", "p@ss"), None)),
    ],
)
def test_grafanas_address_is_taken_as_people_paste_it(url, access):
    assert GrafanaAccess.parse("--url", url, {}) == access


@pytest.mark.parametrize(
    ("url", "token", "message"), [("http://me:pw@g", "t", "not both"), ("http://g", "a\nb", "HTTP header")]
)
def test_unusable_grafana_credentials(url, token, message):
    with pytest.raises(UsageError, match=message):
        GrafanaAccess.parse("--url", url, {"ALH_GRAFANA_TOKEN": token})
