import pytest

from alh.model.error_kind import error_kind, is_clients_mistake

PROMPT = "acquire Initech for 404 million, or raise InitechError"


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (f"HTTP 500: could not render {PROMPT}", "HTTP 500"),
        (f"503 {PROMPT}", "HTTP 503"),
        ("upstream returned HTTP 422", "HTTP 422"),
        ("Client error '404 Not Found' for url", "HTTP 404"),
        ("This model's maximum context length is 4096 tokens", "ContextWindowExceededError"),
        ("429.0", "HTTP 429"),
        (f"Error code: 400 - {PROMPT}", "HTTP 400"),
        (f"litellm.RateLimitError: {PROMPT}", "RateLimitError"),
        (
            f'{{"error": {{"message": "{PROMPT * 30}", "type": "BadRequestError", "code": 400}}}}',
            "HTTP 400 (BadRequestError)",
        ),
        (f"upstream request timeout: {PROMPT}", "timed out"),
        ("prompt refused (HTTP 400)", "prompt refused (HTTP 400)"),
        (PROMPT, "failed"),
    ],
)
def test_only_the_status_and_the_type_are_kept(error, kind):
    assert error_kind(error) == kind
    assert error_kind(kind) == kind


def test_a_shed_request_or_a_time_out_is_not_the_clients_mistake():
    errors = ["HTTP 400: too long", "status=404", "BadRequestError", "HTTP 429", "408", "HTTP 500", "boom"]
    assert list(map(is_clients_mistake, errors)) == [True] * 3 + [False] * 4
