"""Reads the policy file and the list files that it names. Like a list's, its errors never quote an entry."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from threading import Lock

from cachetools import LRUCache, cached

from decoding.matching.kinds.allowed import could_allow
from decoding.matching.patterns import check_pattern
from decoding.matching.search import ListSearch
from decoding.rules.blocklist import Blocklist, BlocklistError, Match
from decoding.rules.files.doubts import ONE_PHRASE, SEPARATOR
from decoding.rules.files.encoding import EncodingError, decode_text
from decoding.rules.files.entries import MOST_PHRASES, Entries, EntryError
from decoding.rules.files.joining import default_replacement, joined
from decoding.rules.files.nodes import Node
from decoding.rules.files.options import ReadOptions
from decoding.rules.files.policy_fields import PolicyFields, RuleFields, line_of, validate
from decoding.rules.files.reader import ListFile, read_blocklist, read_bytes
from decoding.rules.files.yaml_nodes import parse_yaml
from decoding.rules.policy import Policy
from decoding.rules.rule import OPERATOR, REQUEST, Action, Rule

MOST_POLICY_PHRASES = 5 * MOST_PHRASES

ReadList = Callable[[Path, ReadOptions], ListFile]


def read_tenants(path: Path) -> Mapping[str, str] | None:
    """Maps each key's SHA-256 to its tenant, without reading the lists. None if the file has no `tenants`."""
    with _faults_in(path):
        fields, _ = _parse(read_bytes(path))
    return None if fields.tenants is None else {it.key_sha256.lower(): name for name, it in fields.tenants.items()}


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
            reader = _RuleReader(path, document, index, given, match_accents)
            rules += reader.rules(read_list)
            warnings += reader.warnings
            if sum(len(rule.blocklist.phrases) for rule in rules) > MOST_POLICY_PHRASES:
                raise reader.fault(f"the rules together pass the limit of {MOST_POLICY_PHRASES:,} phrases here")
    return Policy(tuple(rules), frozenset(fields.tenants or ()), tuple(warnings))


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
    keys, names = set(), {OPERATOR, REQUEST}
    for name, tenant in (fields.tenants or {}).items():
        if tenant.key_sha256.lower() in keys:
            raise EntryError(line_of(document, ("tenants", name)), "another tenant has this key; give each its own")
        keys.add(tenant.key_sha256.lower())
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


class _RuleReader:
    def __init__(self, path: Path, document: Node, index: int, given: RuleFields, match_accents: bool) -> None:
        self.warnings: list[str] = []
        self._path, self._document, self._index, self._given = path, document, index, given
        self._options = ReadOptions(match_accents=match_accents)

    def fault(self, problem: str, *place: int | str) -> EntryError:
        return EntryError(self._line(*place), problem)

    def rules(self, read_list: ReadList) -> list[Rule]:
        given = self._given
        if not given.model_fields_set & {"phrases", "files", "kinds", "patterns", "protect"}:
            raise self.fault("the rule has nothing to match; give it phrases, files, kinds, patterns or protect")
        if given.protect and given.allow:
            raise self.fault("`allow` does not apply to protected text; give `protect` a rule of its own", "allow")
        self._check_allowed_values()
        files = [self._file(at, read_list) for at in range(len(given.files))]
        own = Blocklist.of(self._phrases("phrases"), patterns=self._patterns(), kinds=given.kinds)
        allowed, action = self._phrases("allow"), self._action()
        if any(each.token_ids for each in files) and action not in ("auto", "rewind", "mask"):
            raise self.fault(f"a file holds token ids, which are always masked and cannot take `{action}`", "files")
        lists = joined([own, *files], given.match, allowed)
        shown = self._shown(action, [own, *files], allowed)
        return [
            Rule(given.name, each, action, shown, tuple(given.tenants), given.protect is not None and each is lists[0])
            for each in lists
        ]

    def _line(self, *place: int | str) -> int:
        return line_of(self._document, ("rules", self._index, *place))

    def _phrases(self, key: str) -> tuple[str, ...]:
        entries = Entries(self._options.match_accents, lambda _: False)
        for at, phrase in enumerate(getattr(self._given, key)):
            entries.add_phrase(phrase, self._line(key, at))
            if SEPARATOR.search(phrase):
                entries.warn(self._line(key, at), ONE_PHRASE)
        self.warnings += entries.warnings(str(self._path), "line")
        return entries.blocklist(str(self._path)).phrases if getattr(self._given, key) else ()

    def _check_allowed_values(self) -> None:
        given = self._given
        if not given.kinds or given.phrases or given.files or given.patterns:
            return
        for at, entry in enumerate(given.allow):
            if not any(could_allow(kind, entry) for kind in given.kinds):
                advice = "give a whole value, or a domain as '*@example.org'"
                raise self.fault(f"the entry allows nothing of the rule's kinds; {advice}", "allow", at)

    def _file(self, at: int, read_list: ReadList) -> Blocklist:
        named = self._given.files[at]
        options = replace(self._options, column=named.column, encoding=named.encoding)
        try:
            listed = read_list(self._path.parent / named.path, options)
        except BlocklistError as error:
            raise type(error)(f"{self._path}, line {self._line('files', at)}: {error}") from None
        self.warnings += listed.warnings
        return listed.blocklist

    def _patterns(self) -> list[str]:
        for at, pattern in enumerate(self._given.patterns):
            try:
                check_pattern(pattern)
            except BlocklistError as error:
                raise self.fault(str(error), "patterns", at) from None
        return self._given.patterns

    def _action(self) -> Action:
        given = self._given
        has_patterns = bool(given.kinds or given.patterns)
        if given.action in ("auto", "mask") and has_patterns:
            problem = f"`{given.action}` could let all but the end of a kind or a pattern out; use `redact`"
            raise self.fault(problem, "action")
        sources: dict[Action, object] = {
            "auto": given.phrases or given.files,
            "redact": has_patterns,
            "stop": given.protect,
        }
        defaults = [action for action, source in sources.items() if source]
        if given.action is None and len(defaults) > 1:
            raise self.fault("the rule mixes entries whose default actions differ; give it an `action`")
        return given.action or next(iter(defaults), "auto")

    def _shown(self, action: Action, lists: list[Blocklist], allowed: tuple[str, ...]) -> str:
        """What the reader gets for a match. A rule on trial with `report` may already have it."""
        match, accents = self._given.match, self._options.match_accents
        for key, needed in (("replacement", ("redact", "auto")), ("message", ("stop",))):
            if (text := getattr(self._given, key)) is None or action == "report":
                continue
            if action not in needed:
                actions = " or ".join(f"`action: {each}`" for each in needed)
                raise self.fault(f"`{key}` is only for {actions}, and this rule's action is {action}", key)
            near = joined([each for each in lists if _matches(each, match, text, accents)], match, allowed)
            if any(ListSearch.narrowed(each, text, accents).matches(text) for each in near):
                raise self.fault(f"the rule matches its own `{key}`; choose another", key)
            return str(text).rstrip("\n")
        return default_replacement(action)


@cached(LRUCache(1024), key=lambda blocklist, *rest: (blocklist.digest, *rest), lock=Lock())
def _matches(blocklist: Blocklist, match: Match, text: str, match_accents: bool) -> bool:
    """Remembered, since every edit of a policy asks again about its unchanged lists."""
    return bool(ListSearch.narrowed(replace(blocklist, match=match), text, match_accents).matches(text))
