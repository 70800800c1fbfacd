"""The proxy's settings: the flags of `bridle proxy`, and the `args` of `deploy/proxy.yaml`."""

from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field

from deployments.settings import PolicySettings


def _base_url(given: str) -> str:
    parts = urlsplit(given.strip())
    if "@" in given or parts.query or parts.fragment:
        raise ValueError("the API's URL may hold no password and no query; put its key in BRIDLE_UPSTREAM_API_KEY")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("the API's URL begins with http:// or https://, as in http://127.0.0.1:11434/v1")
    return parts.geturl().rstrip("/")


class ProxySettings(PolicySettings):
    url: Annotated[str, AfterValidator(_base_url)] = Field(description="the API's base URL, which mostly ends in /v1")
