"""Headers and TLS."""

import asyncio
import shutil
import ssl
import subprocess
from dataclasses import replace

import pytest
from aiohttp import web

from alh.errors import UsageError
from alh.launch.server import attach
from alh.launch.target import Target
from alh.model.records import Role
from alh.server.access import Access
from alh.server.endpoint import Endpoint
from alh.soak.scrapes import scrape
from alh.watch.options import WatchOptions
from alh.watch.run import watch
from tests.command import alh
from tests.fake_server import serving
from tests.load.wiring import PROMPT, SMALL, fitted, is_traffic

SECRET = Access(headers=("X-Key: Token hunter2",))


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    """A self-signed certificate's file, and a server's context that presents it."""
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    pem, key = (tmp_path_factory.mktemp("tls") / name for name in ("ca.pem", "key.pem"))
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -addext"
    names = "subjectAltName=IP:127.0.0.1"
    subprocess.run(
        ["openssl", *request.split(), names, "-out", pem, "-keyout", key], check=True, capture_output=True
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem, key)
    return pem, context


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"headers": ("hunter2",)}, "takes a name and a value"),
        ({"headers": ("Bearer hunter2: x",)}, "takes a name and a value"),
        ({"headers": ("X-Key:",)}, "takes a name and a value"),
        ({"headers": ("X-Key: hunter2\r\nX-Other: 1",)}, "value of X-Key has a character"),
        ({"headers": ("X-Key: hunter2é",)}, "value of X-Key has a character"),
        ({"headers": ("X-Key: " + "hunter2" * 9999,)}, "limit of 65,536"),
        ({"headers": ("X-Key: hunter2", "x-key: hunter2")}, "x-key is given twice"),
        ({"headers": ("Content-Length: 0",)}, "alh sets the header Content-Length"),
        ({"header_variables": ("X-Key=sk-hunter2",)}, "a variable's name"),
        ({"header_variables": ("X-Key=hunter2",)}, "for X-Key is not set"),
        ({"header_variables": ("X-Key=TWO_LINES",)}, "value of X-Key has a character"),
    ],
)
def test_a_bad_header_is_refused_without_echoing_it(options, message, monkeypatch):
    monkeypatch.setenv("TWO_LINES", "hunter2\nX-Other: 1")
    with pytest.raises(UsageError, match=message) as refusal:
        Access(**options)
    assert "hunter2" not in str(refusal.value)


def test_an_authorization_header_takes_the_keys_place():
    endpoint = Access(headers=("authorization: Basic abcd",)).applied_to(
        replace(Endpoint.parse("127.0.0.1:1"), api_key="key")
    )
    assert endpoint.headers_for(endpoint.url) == {"authorization": "Basic abcd"}


def test_a_value_is_hidden_whole_or_in_part_unless_it_is_too_short_to_be_a_secret():
    access = Access(headers=("X-Key: Token hunter2", "Cookie: a=first; b=second", "X-Debug: 1"))
    endpoint = access.applied_to(Endpoint.parse("127.0.0.1:1"))
    assert endpoint.printable("hunter2, second, 0.22.1") == "[secret], [secret], 0.22.1"
    assert "hunter2" not in repr(endpoint) + repr(access)


@pytest.mark.parametrize("by_redirect", [False, True])
async def test_headers_never_reach_a_metrics_host_of_another_origin(by_redirect):
    records = []
    async with (
        serving(metrics=lambda: "vllm:num_requests_running 7") as elsewhere,
        serving(
            metrics=lambda: web.Response(status=307, headers={"Location": f"{elsewhere.url}/metrics"})
        ) as server,
        fitted(server, access=SECRET, metrics_urls=() if by_redirect else (elsewhere.url,)) as (_, client),
    ):
        await scrape(client, records.append)
    assert records[0].running == 7
    assert not any("X-Key" in headers for headers in elsewhere.headers)


async def test_an_untrusted_certificate_names_the_option(certificate):
    async with serving(certificate[1]) as server:
        with pytest.raises(UsageError, match=r"not trusted \(self.signed.*--ca-bundle"):
            await fitted(server).__aenter__()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
async def test_a_bundle_is_trusted_however_it_was_saved(certificate, encoding, tmp_path):
    bundle = tmp_path / "ca.pem"
    bundle.write_text(f"# Autorité\n\n{certificate[0].read_text()}", encoding=encoding, newline="\r\n")
    async with (
        serving(certificate[1]) as server,
        fitted(server, access=Access(ca_bundle=bundle)) as (_, client),
    ):
        assert (await client.send(PROMPT, Role.TRAFFIC)).error is None


@pytest.mark.parametrize(
    ("content", "message"), [(None, "cannot be read"), ("", "not a file of PEM"), ("x", "not a file of PEM")]
)
def test_a_bad_bundle_is_named(content, message, tmp_path):
    if content is not None:
        (tmp_path / "ca.pem").write_text(content)
    with pytest.raises(UsageError, match=rf"ca\.pem.*{message}"):
        Access(ca_bundle=tmp_path / "ca.pem").tls()


async def test_a_soak_over_tls_sends_its_headers_and_keeps_no_value(certificate, tmp_path, monkeypatch):
    async def echo(request, _):
        if is_traffic(request):
            return web.Response(status=503, text=f"{request.headers['X-Key']} {request.headers['X-Gate']}")
        return None

    monkeypatch.setenv("GATEWAY", "swordfish")
    async with serving(certificate[1], answer=echo) as server:
        access = "--header", "X-Key: hunter2", "--header-env", "X-Gate=GATEWAY", "--ca-bundle", certificate[0]
        load = "--workload", SMALL, "--duration", "1s", "--rate", 50, "--out", tmp_path
        ended = await asyncio.to_thread(alh, "soak", "--url", server.url, *access, *load)
    assert {(headers["X-Key"], headers["X-Gate"]) for headers in server.headers} == {("hunter2", "swordfish")}
    kept = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    kept += (ended.stdout + ended.stderr).encode()
    assert b"[secret] [secret]" in kept
    assert b"hunter2" not in kept
    assert b"swordfish" not in kept


async def test_a_watch_takes_them_too(certificate, tmp_path, monkeypatch):
    monkeypatch.setattr("alh.watch.run.write_reports", lambda *_: None)
    access = Access(headers=SECRET.headers, ca_bundle=certificate[0])
    async with serving(certificate[1], metrics=lambda: "vllm:num_requests_running 7") as server:
        options = WatchOptions(urls=(server.url,), access=access, interval_s=0.05, out=tmp_path, duration_s=1)
        await asyncio.to_thread(watch, options)
    assert {headers["X-Key"] for headers in server.headers} == {"Token hunter2"}


async def test_https_to_a_plain_server_is_wrong_usage():
    async with serving() as server:
        with pytest.raises(UsageError, match=r"TLS handshake failed.*write http://"):
            await attach(Target(urls=(server.url.replace("http:", "https:"),))).__aenter__()
