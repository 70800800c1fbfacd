"""Reads the policy file and the list files that it names. Like a list's, its errors never quote an entry."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from decoding.rules.blocklist import BlocklistError
from decoding.rules.files.encoding import EncodingError, decode_text
from decoding.rules.files.entries import MOST_PHRASES, EntryError
from decoding.rules.files.nodes import Node
from decoding.rules.files.options import ReadOptions
from decoding.rules.files.policy_fields import PolicyFields, line_of, validate
from decoding.rules.files.policy_rule import ReadList, RuleReader
from decoding.rules.files.reader import ListFile, read_blocklist, read_bytes
from decoding.rules.files.yaml_nodes import parse_yaml
from decoding.rules.policy import Policy
from decoding.rules.rule import OPERATOR, REQUEST

MOST_POLICY_PHRASES = 5 * MOST_PHRASES


def read_tenants(path: Path) -> Mapping[str, str] | None:
    """Maps each key's SHA-256 to its tenant, without reading the lists. None if the file has no `tenants`."""
    with _faults_in(path):
        fields, _ = _parse(read_bytes(path))
    if fields.tenants is None:
        return None
    return {key.lower(): name for name, tenant in fields.tenants.items() for key in tenant.key_sha256}


def read_named_list(path: Path, options: ReadOptions, has_token: Callable[[int], bool] = lambda _: True) -> ListFile:
    """A file that a policy names takes its column and its encoding from the policy, so its messages name no flags."""

    def as_keys(message: str) -> str:
        return message.replace("--column", "`column`").replace("--encoding", "`encoding`")

    try:
        listed = read_blocklist(path, options, has_token)
    except BlocklistError as error:
        raise type(error)(as_keys(str(error))) from None
    return replace(listed, warnings=tuple(map(as_keys, listed.warnings)))


def read_policy(path: Path, match_accents: bool = False) -> Policy:
    return parse_policy(path, read_bytes(path), match_accents, read_named_list)


def parse_policy(path: Path, data: bytes, match_accents: bool, read_list: ReadList) -> Policy:
    """A rule with large lists comes out as several rules of one name, one for each list."""
    warnings: list[str] = []
    with _faults_in(path):
        fields, document = _parse(data)
        rules = []
        for index, given in enumerate(fields.rules):
            reader = RuleReader(path, document, index, given, match_accents)
            rules += reader.rules(read_list)
            warnings += reader.warnings
            if sum(len(rule.blocklist.phrases) for rule in rules) > MOST_POLICY_PHRASES:
                raise reader.fault(f"the rules together pass the limit of {MOST_POLICY_PHRASES:,} phrases here")
    keys = {name: sorted(key.lower() for key in each.key_sha256) for name, each in (fields.tenants or {}).items()}
    return Policy(tuple(rules), frozenset(keys), tuple(warnings), keys)


@contextmanager
def _faults_in(path: Path) -> Iterator[None]:
    try:
        yield
    except EncodingError:
        raise BlocklistError(f"{path}: the file cannot be read as text; save it as UTF-8") from None
    except EntryError as error:
        raise BlocklistError(f"{path}, line {error.place}: {error}") from None


def _parse(data: bytes) -> tuple[PolicyFields, Node]:
    documents = [each for each in parse_yaml(decode_text(data).text) if each.value != ""]
    if not documents:
        raise EntryError(1, "the file is empty; for no rules, write `format: 1` and `rules: []`")
    if len(documents) > 1:
        raise EntryError(documents[1].line, "a second YAML document begins here; a policy is one document")
    fields, document = validate(documents[0]), documents[0]
    keys, names = set[str](), {OPERATOR, REQUEST}
    for name, tenant in (fields.tenants or {}).items():
        if keys & (own := {key.lower() for key in tenant.key_sha256}):
            raise EntryError(line_of(document, ("tenants", name)), "another tenant has this key; give each its own")
        keys |= own
    for index, rule in enumerate(fields.rules):
        if rule.name in names:
            problem = f"another rule has this name (`{OPERATOR}` and `{REQUEST}` are taken); give each its own"
            raise EntryError(line_of(document, ("rules", index, "name")), problem)
        names.add(rule.name)
        for at, name in enumerate(rule.tenants):
            if name not in (fields.tenants or ()):
                problem = "the rule names a tenant that is not under the file's `tenants`"
                raise EntryError(line_of(document, ("rules", index, "tenants", at)), problem)
    return fields, document
