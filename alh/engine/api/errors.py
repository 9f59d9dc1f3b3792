"""Failures in the shape that vLLM gives them."""

from http import HTTPStatus


class ApiError(Exception):
    def __init__(self, message: str, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.param = param
        self.status = status

    @property
    def body(self) -> dict[str, object]:
        kind = HTTPStatus(self.status).phrase.title().replace(" ", "").removesuffix("Error") + "Error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.status}}


def engine_dead() -> ApiError:
    return ApiError("The engine has stopped; its log says why.", status=500)
