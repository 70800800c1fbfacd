"""Picks a file's format. The content counts for more than the extension, which is often wrong."""

import re
from http import HTTPStatus

from decoding.rules.files.delimited import is_plainly_a_table, read_delimited
from decoding.rules.files.document import DocumentReader
from decoding.rules.files.entries import Entries, EntryError
from decoding.rules.files.json_nodes import NotJsonError, parse_json
from decoding.rules.files.lines import content_lines, read_lines
from decoding.rules.files.names import names_a_detail, names_phrases
from decoding.rules.files.nodes import Node
from decoding.rules.files.yaml_nodes import parse_yaml

_JSON_SUFFIXES = (".json", ".jsonc", ".jsonl", ".ndjson")
_YAML_SUFFIXES = (".yaml", ".yml")
_TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".psv")
_MARKUP_SUFFIXES = (".htm", ".html", ".mht", ".rtf", ".xml", ".plist")
_CODE_SUFFIXES = (".env", ".ini", ".js", ".php", ".properties", ".py", ".sql", ".toml")
_HTTP_FAILURES = "|".join(re.escape(status.phrase) for status in HTTPStatus if status >= 400)
# A failed download leaves one of these in place of the list.
_SERVER_ERROR = re.compile(
    r"(?:error:? )?(?:[45]\d\d:? )?(?:(?:page |file |entry )?not found|forbidden|unauthorized|access denied"
    r"|too many requests|bad gateway|internal server error|service unavailable|gateway time-?out)\.?\s*"
    rf"|(?:http(?:/[\d.]+)? |error:? )*[45]\d\d\W+(?:{_HTTP_FAILURES}|invalid request)\.?\s*"
    r"|(?:error(?: code)?:|curl: \(\d+\)|upstream connect error) .*\s*"
    r"|(?:bad request|(?:api )?rate limit exceeded|no healthy upstream|null|undefined|\[object object\])\.?\s*"
    r'|\{\s*"?(?:error|status|code|success|ok)"?\s*:\s*\w+\s*\}\s*',
    flags=re.IGNORECASE,
)
# These begin an error that may go on for a few lines.
_ERROR_HEADING = re.compile(
    rf"HTTP/[\d.]+ [345]\d\d\b.*|[45]\d\d\W+(?:{_HTTP_FAILURES}|service temporarily unavailable)\b.*"
    r"|upstream request timeout|default backend - 404|invalid api key\b.*|\w[\w ]*\. redirecting to \S+",
    flags=re.IGNORECASE,
)
_LONGEST_ERROR_LINES = 3
_MARKUP = re.compile(
    r"\{\\rtf|<(?:!doctype\s|\?xml|!--|(?:html|head|body|meta|table|ul|ol|div|p)[\s>])", flags=re.IGNORECASE
)
_ELEMENT = re.compile(r"(?m)^[ \t]*<(\w+)[^<>\n]*>.+</\1>$")
_JSON_START = re.compile(r"""[\[{]\s*(?:$|["'\[{]|//|/\*)""")
# Matches a key that a YAML list follows. "Words:" above plain lines is only a heading.
_YAML_KEY = re.compile(r"(?m)^[\"']?([\w-]+)[\"']?:[ \t]*(?:\[|(?:#.*)?\n(?>(?:[ \t]*(?:#.*)?\n)*)[ \t]*(?:- |\[))")
_MARKDOWN_FENCE = re.compile(r"(?m)^```\w*[ \t]*$")
_HTML_COMMENT = re.compile(r"(?<!\S)(?<![-*+] )<!--.*?(?:(-->)|\Z)", flags=re.DOTALL)
_OTHER_LINE_ENDS = re.compile("[\v\f\x85\u2028\u2029]")


def read_entries(text: str, suffix: str, column: str | None, entries: Entries) -> None:
    if "```" in text:
        text = _MARKDOWN_FENCE.sub("", text)
    if "<!--" in text:
        text = _without_markdown_comments(text, suffix)
    number, first_line = _first_line(text)
    if not first_line:
        return
    _refuse_other_formats(text, suffix, number, first_line)
    documents = _parse_if_json(text, suffix, first_line)
    if documents is not None:
        entries.note("JSON")
        DocumentReader(column, entries).read(documents)
        return
    text = _OTHER_LINE_ENDS.sub("\n", text)
    if suffix in _YAML_SUFFIXES or _is_plainly_yaml(text, first_line):
        entries.note("YAML")
        DocumentReader(column, entries).read(parse_yaml(text))
    elif suffix in _TABLE_SUFFIXES or is_plainly_a_table(text, column):
        read_delimited(text, column, entries)
    else:
        entries.note("text, one entry a line")
        read_lines(text, entries)


def _first_line(text: str) -> tuple[int, str]:
    return next(content_lines(text), (1, ""))


def _without_markdown_comments(text: str, suffix: str) -> str:
    """Leaves a web page as it is, and also a plain list, in which `<!--` may be an entry."""
    _, first_line = _first_line(text)
    is_markdown = suffix in (".md", ".markdown") or (
        first_line.startswith("<!--") and (first_line != "<!--" or re.search(r"(?m)^[-*+] ", text))
    )
    bare = _HTML_COMMENT.sub(lambda comment: "\n" * comment[0].count("\n") if comment[1] else comment[0], text)
    return bare if is_markdown and not _first_line(bare)[1].startswith("<") else text


def _refuse_other_formats(text: str, suffix: str, number: int, first_line: str) -> None:
    is_xml = first_line.startswith("<") and _ELEMENT.search(text)
    if suffix in _MARKUP_SUFFIXES or _MARKUP.match(first_line) or is_xml:
        raise EntryError(
            number,
            "this is HTML, XML or rich text; save it as plain text or CSV, or download the raw file. "
            "If the line is an entry, put double quotes around it",
        )
    if suffix in _CODE_SUFFIXES:
        raise EntryError(number, f"a {suffix} file is not read as a list; save the entries as text, CSV, JSON or YAML")
    is_short = text.strip().count("\n") < _LONGEST_ERROR_LINES or first_line.startswith("HTTP/")
    if _SERVER_ERROR.fullmatch(text) or (is_short and _ERROR_HEADING.fullmatch(first_line.strip())):
        raise EntryError(
            number, "this is a web server's error; download the list again, or put double quotes around an entry"
        )
    if first_line.startswith("version https://git-lfs"):
        raise EntryError(number, "this is a Git LFS pointer and not the list; run `git lfs pull`")


def _parse_if_json(text: str, suffix: str, first_line: str) -> list[Node] | None:
    is_named_json = suffix in _JSON_SUFFIXES
    if not is_named_json and not first_line.startswith(("[", "{")):
        return None
    try:
        return parse_json(text)
    except NotJsonError:
        if _is_plainly_yaml(text, first_line) or suffix in _YAML_SUFFIXES:
            return None
        if is_named_json or _JSON_START.match(first_line):
            raise
        return None  # The first line is an entry in brackets, such as [deleted].


def _is_plainly_yaml(text: str, first_line: str) -> bool:
    if first_line.startswith(("phrases:", "token_ids:")):
        return True
    if first_object := re.match(r"- +\{?([\w-]+): ", first_line):
        return names_phrases(first_object[1]) or names_a_detail(first_object[1])
    keys = (match[1] for match in _YAML_KEY.finditer(text))
    return ":" in first_line and any(key == "token_ids" or names_phrases(key) for key in keys)
