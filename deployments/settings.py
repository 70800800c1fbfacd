"""The server's settings: the flags of `bridle serve`, and the `args` of `serve_config.yaml`."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    ByteSize,
    ConfigDict,
    Field,
    PositiveInt,
    model_validator,
)

from decoding.rules.blocklist import Match
from decoding.rules.files.options import ReadOptions
from decoding.rules.request import ONE_OR_MORE
from decoding.rules.rule import Action
from model.checkpoint import Checkpoint
from model.errors import ModelError
from model.networks.architecture import Architecture

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_CHAT_TOKENS = 2048

Device = Literal["auto", "cpu", "cuda"]
Precision = Literal["auto", "float32", "float16", "bfloat16", "int8", "int4"]
SamplerPlace = Literal["deployment", "inline"]
Paths = Annotated[tuple[Path, ...], ONE_OR_MORE]


def _origin(given: str) -> str:
    """As a browser sends it, since origins are compared letter for letter."""
    origin = given.lower().removesuffix("/")
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*?#\s]+", origin):
        raise ValueError("an origin is a scheme and a host with no path, such as http://localhost:3000, or * for all")
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin)


Origins = Annotated[tuple[Annotated[str, AfterValidator(_origin)], ...], ONE_OR_MORE]


def _engine_address(given: str) -> str:
    """Takes an OpenAI client's base URL too, which ends in /v1."""
    parts = urlsplit(given.strip())
    if "@" in given or parts.query or parts.fragment:
        raise ValueError("an engine's URL may hold no password and no query; put its key in BRIDLE_UPSTREAM_API_KEY")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("an engine's URL begins with http:// or https://, as in http://127.0.0.1:8080")
    return parts.geturl().rstrip("/").removesuffix("/v1")


Addresses = Annotated[
    tuple[Annotated[str, AfterValidator(_engine_address)], ...],
    ONE_OR_MORE,
    AfterValidator(lambda addresses: tuple(dict.fromkeys(addresses))),
]
OWN_ENGINES_SETTINGS = ("device", "precision", "drafts", "draft_model", "threads", "kv_cache_memory")


class PolicySettings(BaseModel):
    """What the server and the proxy share."""

    # Ray logs these and restarts every replica when they change, so secrets and list entries do not belong here.
    model_config = ConfigDict(
        extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False, hide_input_in_errors=True
    )

    blocklist: Paths = Field((), description="a list file that is watched for changes; may be repeated")
    match: Match = Field("forms", description="how the list files and user_config match; words takes no variants")
    on_block: Action = Field("auto", description="what happens at a match of the list files or user_config")
    policy: Path | None = Field(None, description="a policy file of rules and tenants, watched for changes")
    removal_delay: float = Field(15, ge=0, description="the seconds a file must be unchanged before it lifts a block")
    audit_log: Path | None = Field(None, description="a file that gets a JSON line for each hit")
    audit_context: bool = Field(False, description="add the text around each hit to the audit log, with matches hidden")
    column: str | None = Field(None, description="the column or key of the phrases: its name, or its number from 1")
    encoding: str | None = Field(None, description="the lists' encoding, if not UTF-8, UTF-16 or Windows-1252")
    match_accents: bool = Field(False, description="tell letters apart by their accents, in every list")
    request_timeout: float = Field(600, gt=0, description="the seconds that a request may take, queueing included")
    cors_origin: Origins = Field((), description="an origin whose web pages may call the API; may be repeated")

    @model_validator(mode="after")
    def _have_a_log_for_the_context(self) -> Self:
        if self.audit_context and not self.audit_log:
            raise ValueError("audit_context adds to the lines of an audit log; give audit_log too")
        return self

    @property
    def read_options(self) -> ReadOptions:
        return ReadOptions(self.column, self.encoding, self.match_accents)


class Settings(PolicySettings):
    model: str = Field(DEFAULT_MODEL, min_length=1, description="a Hugging Face name or a folder")
    revision: str | None = Field(None, description="a branch, tag or commit of the model on the hub")
    served_model_name: str | None = Field(None, min_length=1, description="the model's name in the API")
    chat_template: Path | None = Field(None, description="a Jinja file to use in place of the model's chat template")
    tool_format: str | None = Field(None, description="how the model writes tool calls, if that is not recognised")
    upstream: Addresses = Field((), description="a llama-server or vLLM that runs the model; may be repeated")
    upstream_model: str | None = Field(None, min_length=1, description="the engine's name for it, if it has several")
    device: Device = Field("auto", description="where the model runs")
    precision: Precision = Field("auto", description="of the weights; int8 and int4 are the fastest on a CPU")
    sampler: SamplerPlace = Field("deployment", description="its own deployment, or inside the model replica")
    run_ahead: PositiveInt = Field(32, description="the most tokens of a request in one sampler call; 1 is no guessing")
    drafts: Literal["auto", "off"] = Field("auto", description="draft tokens for the model to verify, while that pays")
    draft_model: str | None = Field(None, min_length=1, description="a small model with the same vocabulary")
    threads: PositiveInt | None = Field(None, description="of each model replica; by default one for each core")
    max_tokens: PositiveInt = Field(8192, description="the most new tokens that a request may ask for")
    max_model_len: PositiveInt | None = Field(None, description="the context length, if not the model's own")
    max_batch_size: PositiveInt = Field(32, description="the most rows in a step")
    kv_cache_memory: ByteSize | None = Field(None, gt=0, description="of each model replica, such as 2GiB")

    @model_validator(mode="after")
    def _fit_the_engine(self) -> Self:
        if self.upstream_model and not self.upstream:
            raise ValueError("upstream_model names a model of an upstream engine; give that engine's URL too")
        for name in OWN_ENGINES_SETTINGS if self.upstream else ():
            if getattr(self, name) != type(self).model_fields[name].default:
                raise ValueError(
                    f"{name} is a setting of Bridle's own engine; an upstream engine has its own flags, so leave it out"
                )
        return self

    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self.model, self.revision, runs_elsewhere=bool(self.upstream))

    @property
    def name(self) -> str:
        return self.served_model_name or self.model

    @property
    def chat_tokens(self) -> int:
        """For a chat that gives no length. An operator who sets `max_tokens` sets this too."""
        return self.max_tokens if "max_tokens" in self.model_fields_set else DEFAULT_CHAT_TOKENS

    def context_length(self, architecture: Architecture) -> int:
        if self.max_model_len is not None and self.max_model_len > architecture.longest_context:
            raise ModelError(
                f"max_model_len is {self.max_model_len}, and this model's context is {architecture.longest_context}"
            )
        return self.max_model_len or architecture.context_length
