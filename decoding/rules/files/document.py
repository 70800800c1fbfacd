"""Finds the phrases and token ids in a JSON or YAML document."""

import re

from decoding.rules.files.doubts import ONE_PHRASE, SEPARATOR, STILL_BLOCKED, is_a_verdict, is_marked_as_allowed
from decoding.rules.files.entries import Entries, EntryError
from decoding.rules.files.names import (
    column_number,
    is_a_known_name,
    is_number,
    is_often_a_label,
    name_test,
    names_a_detail,
    names_allowed_words,
    names_phrases,
    phrase_columns,
    squeezed,
)
from decoding.rules.files.nodes import Node
from decoding.rules.files.table import Record, read_table

_REPLY_KEY = "success|ok|errors?|errno|(?:error|err|http)?(?:status)?(?:code)?|retry(?:after)?"
_names_token_ids = name_test("(?:blocked)?tokenids")
_names_entries = name_test("phrases|(?:blocked)?tokenids")
_names_a_wrapper = name_test("data|items|list|records|results|rows|values")
_names_an_outcome = name_test(f"(?=[a-z])(?:{_REPLY_KEY})")
_is_a_reply_key = name_test(f"{_REPLY_KEY}|message|msg|details?|documentationurl")
_MOST_REPLY_KEYS = 8
_FAILED_DOWNLOAD = "this is a web server's reply and not the list; download it again, or list entries under `phrases`"
_LIST_REMEDY = "write a list, as in `phrases: [one, two]` or with `- ` before each entry"
_WORD_PAIRS = (
    "this maps text to text, so it is unclear which side is to be blocked; list the entries under `phrases`, "
    "or put the map under one key and name that key with --column to block the map's keys"
)
_UNCLEAR_KEY = (
    "it is unclear which key of this object holds the phrase; call it `phrase` or choose it with --column. "
    "If the line is one entry that holds ': ', put quotes around it"
)


class DocumentReader:
    def __init__(self, column: str | None, entries: Entries) -> None:
        self._column = column
        self._name = column if column_number(column) is None else None
        self._entries = entries
        self._phrase_keys: dict[tuple[str, ...], str] = {}
        self._name_chose_a_section = False

    def read(self, documents: list[Node]) -> None:
        documents = [document for document in documents if document.value != ""]
        if len(documents) > 1 and not any(map(_holds_lists, documents)):  # These are JSON Lines.
            documents = [Node(documents, documents[0].line)]
        for value, line, _ in documents:
            if isinstance(value, str):
                raise EntryError(line, f"this is text and not a list; {_LIST_REMEDY}, or name the file .txt")
            if isinstance(value, dict):
                if len(documents) == 1 and _is_word_pairs(value) and not any(map(_names_entries, value)):
                    _refuse_reported_failure(value)
                    raise EntryError(line, _WORD_PAIRS)
                self._read_sections(value)
            elif value and all(item.is_bare and re.fullmatch(r"0|[1-9]\d*", str(item.value)) for item in value):
                raise EntryError(line, "the numbers could be either; put them under `token_ids` or `phrases`")
            else:
                self._read_items(value)

    def _read_sections(self, sections: dict[str, Node]) -> None:
        if _is_scores(sections):
            self._read_phrases(Node(sections, 1))
            return
        _refuse_reported_failure(sections)
        chosen = [key for key in sections if self._is_named(key)]
        self._name_chose_a_section |= bool(chosen)
        leading = [] if chosen else self._keys_leading_to_name(sections)
        for key, node in sections.items():
            is_text = isinstance(node.value, str)
            if _names_token_ids(key):
                self._read_token_ids(node)
            elif key in chosen and isinstance(node.value, dict) and _is_word_pairs(node.value):
                self._read_keys(node.value)
            elif key in chosen or _is_a_known_section(key, node):
                if isinstance(node.value, dict) and self._has_sections(key, node.value):
                    self._read_sections(node.value)
                else:
                    self._entries.is_empty_on_purpose |= key == "phrases" and node.value == []
                    self._read_phrases(node)
            elif key in leading:
                if len(leading) > 1:
                    self._entries.warn(node.line, "--column is found under several keys, and all of them are blocked")
                if isinstance(node.value, dict):
                    self._read_sections(node.value)
                else:
                    self._read_phrases(node)
            elif chosen or ((key == "name" or names_a_detail(key)) and not isinstance(node.value, list)):
                self._entries.note(f"the key {key!r} is left out")
            elif (
                ((is_text or leading) and "token" not in key.casefold())
                or names_allowed_words(key)
                or names_a_detail(key)
            ):
                self._entries.warn(node.line, "the key here is not blocked, nor its value; entries go under `phrases`")
            elif self._name is not None:
                raise EntryError(
                    node.line, "no key in this value has the name given with --column; check it, or remove the value"
                )
            else:
                raise EntryError(
                    node.line,
                    "the key for this value is unknown; put entries under `phrases` or `token_ids`, "
                    "or choose one key with --column",
                )

    def _is_named(self, key: str) -> bool:
        return self._name is not None and squeezed(key) == squeezed(self._name)

    def _holds_name(self, node: Node) -> bool:
        if self._name is None or isinstance(node.value, str):
            return False
        if isinstance(node.value, list):
            return any(map(self._holds_name, node.value))
        return any(self._is_named(key) or self._holds_name(child) for key, child in node.value.items())

    def _keys_leading_to_name(self, fields: dict[str, Node]) -> list[str]:
        """Returns the unknown keys under which the key that `--column` names is found, at any depth."""
        keys = [key for key, node in fields.items() if not names_allowed_words(key) and self._holds_name(node)]
        keys = [key for key in keys if not names_a_detail(key)] or keys
        return [key for key in keys if not _is_a_known_section(key, fields[key])]

    def _has_sections(self, key: str, fields: dict[str, Node]) -> bool:
        """Tells whether a value is a nested document, and not groups of phrases or a map of scores."""
        if any(map(_names_entries, fields)):
            return True
        is_groups = all(isinstance(node.value, list) for node in fields.values())
        if is_groups:
            return not names_phrases(key) and any(map(self._is_named, fields))
        return self._holds_name(Node(fields, 1))

    def _read_token_ids(self, node: Node) -> None:
        if node.value != "" and not isinstance(node.value, list):
            raise EntryError(node.line, "`token_ids` is not a list; write it as in `token_ids: [12, 345]`")
        for value, line, _ in node.value if isinstance(node.value, list) else ():
            if not isinstance(value, str) or not re.fullmatch(r"(?:0|[1-9][0-9]{0,8})(?:\.0)?", value.strip()):
                raise EntryError(line, "a token id is a whole number from 0, such as 345; text goes under `phrases`")
            self._entries.add_token_id(int(float(value)), line)

    def _read_phrases(self, node: Node) -> None:
        if isinstance(node.value, str):
            raise EntryError(node.line, f"the phrases are not a list; {_LIST_REMEDY}, or `phrases: []` for none")
        if isinstance(node.value, list):
            self._read_items(node.value)
        elif _is_scores(node.value):
            _refuse_doubtful_scores(node.value)
            self._read_keys(node.value)
        elif node.value.keys() <= {"error", "errors"}:
            raise EntryError(node.line, _FAILED_DOWNLOAD)
        elif _is_word_pairs(node.value):
            raise EntryError(node.line, _WORD_PAIRS)
        else:
            for name, group in node.value.items():
                if names_allowed_words(name) or not isinstance(group.value, list):
                    raise EntryError(group.line, f"it is unclear what is to be blocked here; {_LIST_REMEDY}")
                self._read_items(group.value)

    def _read_keys(self, fields: dict[str, Node]) -> None:
        self._entries.note("the keys are the phrases")
        for phrase, value in fields.items():
            self._entries.add_phrase(phrase, value.line)

    def _read_items(self, items: list[Node]) -> None:
        rows, ends_bare = [], False
        for item in items:
            if isinstance(item.value, str):
                self._read_phrase(item)
            elif isinstance(item.value, dict):
                self._read_object(item.value, item.line)
            else:
                rows.append(Record(item.line, [_cell(cell) for cell in item.value]))
                ends_bare = bool(item.value) and item.value[-1].is_bare
        if len(rows) == 1 and self._column is None and ends_bare and _is_a_scored_pair(rows[0]):
            rows[0].cells.pop()
        read_table(rows, self._column, self._entries)

    def _read_phrase(self, node: Node) -> None:
        if not isinstance(node.value, str):
            self._read_phrases(node)
        elif node.value.strip():
            self._entries.add_phrase(node.value, node.line)
            if node.is_bare and SEPARATOR.search(node.value):
                self._entries.warn(node.line, f"{ONE_PHRASE}, or put quotes around this one")
        else:
            self._entries.warn(node.line, "the entry is blank and blocks nothing; fill it in or remove it")

    def _read_object(self, fields: dict[str, Node], line: int) -> None:
        keys = tuple(fields)
        if keys not in self._phrase_keys:
            holders = [] if any(map(self._is_named, keys)) else [key for key in keys if self._holds_name(fields[key])]
            if len(holders) == 1 and not names_allowed_words(holders[0]):
                inner = fields[holders[0]]
                self._read_items(inner.value if isinstance(inner.value, list) else [inner])
                return
            self._phrase_keys[keys] = self._choose_key(fields, line)
        chosen = self._phrase_keys[keys]
        if self._name is None and is_often_a_label(chosen) and _is_a_truth_value(fields[chosen]):
            raise EntryError(line, _UNCLEAR_KEY)
        phrase = str(fields[chosen].value)
        for key, (value, _, _) in fields.items():
            if key != chosen and isinstance(value, str) and is_marked_as_allowed(phrase, squeezed(key), value):
                self._entries.warn(line, STILL_BLOCKED)
        self._read_phrase(fields[chosen])

    def _choose_key(self, fields: dict[str, Node], line: int) -> str:
        keys = tuple(fields)
        if self._column is not None and self._name is None:
            raise EntryError(line, "objects have no column numbers; give --column the name of a key")
        # When `--column` has named the list itself, its objects are read by their usual keys.
        name = None if self._name_chose_a_section and not phrase_columns(keys, self._name) else self._name
        found = phrase_columns(keys, name)
        if len(found) != 1:
            raise EntryError(line, _UNCLEAR_KEY)
        key = keys[found[0]]
        self._entries.note(f"objects, with the phrase under {key!r}")
        if name is None and (
            unknown := [fields[other] for other in keys if other != key and not names_a_detail(other)]
        ):
            if is_often_a_label(key) and not all(map(_is_a_truth_value, unknown)):
                raise EntryError(line, _UNCLEAR_KEY)
            self._entries.warn(line, "only one key of the object is blocked; confirm which with --column")
        return key


def _is_a_known_section(key: str, node: Node) -> bool:
    return names_phrases(key) or (_names_a_wrapper(key) and not isinstance(node.value, str))


def _is_a_truth_value(node: Node) -> bool:
    return isinstance(node.value, str) and node.value.casefold() in ("true", "false", "yes", "no", "0", "1")


def _refuse_reported_failure(fields: dict[str, Node]) -> None:
    """A reply such as `{"status": 500, "phrases": []}` must not replace a good list."""
    if "phrases" in fields and fields["phrases"].value:
        return
    for key, (value, line, _) in fields.items():
        name, text = squeezed(key), value.casefold() if isinstance(value, str) else ""
        has_failed = name in ("success", "ok") and text == "false"
        has_bad_status = name in ("status", "statuscode", "code") and re.fullmatch(r"[45]\d\d|error|fail\w*", text)
        has_error = name in ("error", "errors") and bool(value) and text not in ("false", "0", "null", "none")
        if has_failed or has_bad_status or has_error:
            raise EntryError(line, _FAILED_DOWNLOAD)


def _refuse_doubtful_scores(scores: dict[str, Node]) -> None:
    """The keys are phrases only if the values are all true or all numbers."""
    if scores and all(key.isascii() and _names_an_outcome(key) for key in scores):
        raise EntryError(next(iter(scores.values())).line, _FAILED_DOWNLOAD)
    statuses = [node for key, node in scores.items() if squeezed(key) in ("status", "statuscode")]
    if len(scores) <= _MOST_REPLY_KEYS and any(re.fullmatch(r"[45]\d\d", str(node.value)) for node in statuses):
        raise EntryError(statuses[0].line, _FAILED_DOWNLOAD)
    truths = [score for score in scores.values() if str(score.value).casefold() in ("true", "false")]
    for value, line, _ in truths:
        if str(value).casefold() == "false" or len(truths) < len(scores):
            raise EntryError(
                line,
                "the values are neither all true nor all numbers, so this may be a failed download or settings; "
                "list only what is to be blocked, under `phrases`",
            )


def _holds_lists(document: Node) -> bool:
    """Tells whether a document is a whole list, and not a single entry such as a line of JSON Lines."""
    if isinstance(document.value, dict):
        return any(map(_names_entries, document.value))
    if isinstance(document.value, list):
        return not _is_a_scored_pair(Record(document.line, [str(item.value) for item in document.value]))
    return False


def _is_scores(fields: dict[str, Node]) -> bool:
    """Tells whether this maps phrases to scores, like {"spam": 0.9}. A file cut off after `version: 2` does not."""
    return (
        all(isinstance(value, str) and is_bare and is_number(value) for value, _, is_bare in fields.values())
        and not any(map(_names_entries, fields))
        and not all(map(names_a_detail, fields))
    )


def _is_word_pairs(fields: dict[str, Node]) -> bool:
    """Tells whether this is a map such as {"utilize": "use"}, and not a record, a server's reply or switches."""
    values = [node.value for node in fields.values()]
    return (
        all(isinstance(value, str) for value in values)
        and not all(is_number(str(value)) or is_a_verdict(str(value)) for value in values)
        and not all(map(is_a_known_name, fields))
        and 2 * sum(map(_is_a_reply_key, fields)) < len(fields)
    )


def _is_a_scored_pair(row: Record) -> bool:
    return len(row.cells) == 2 and is_number(row.cells[1])


def _cell(node: Node) -> str:
    if not isinstance(node.value, str):
        raise EntryError(node.line, f"the lists are nested too deeply to tell entries from details; {_LIST_REMEDY}")
    return node.value.strip()
