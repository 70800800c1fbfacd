"""The fault that ends a request with an error reply."""

from typing import Any

ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,
        headers: dict[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.message, self.param, self.code = status, message, param, code
        self.headers = headers

    @property
    def body(self) -> dict[str, Any]:
        kind = ERROR_TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}


def bad_field(place: str, problem: str) -> ApiError:
    """`place` is a field, or a place in one, such as `blocked_phrases[2]`."""
    return ApiError(400, f"{place}: {problem}", place.partition("[")[0].partition(".")[0], "invalid_value")
