"""`keep_last`: a redacted number's last digits stay, as in `[redacted]1111`."""

from collections.abc import Sequence

from decoding.guard.findings import Finding


def with_last_digits(source: str, findings: Sequence[Finding], is_whole: bool) -> list[Finding]:
    """`is_whole` says that nothing could follow the source.

    A number that was cut short keeps no digits, or cutting it at each place in turn would show them all.
    """
    if not any(each.rule.keep_last for each in findings):
        return list(findings)
    hiding = [each for each in findings if each.rule.action != "report" and each.span.source != "context"]

    def kept(finding: Finding) -> str:
        span, rule = finding
        digits = [each for each in source[span.start : span.end] if each.isdecimal()]
        is_a_number = span.source == "pattern" and span.entry not in ("email", "secret") and "\\u" not in source
        is_complete = finding.is_certain or (is_whole and span.is_match)
        has_them = is_a_number and is_complete and source[span.end - 1].isdecimal() and len(digits) > rule.keep_last
        return "".join(digits[len(digits) - rule.keep_last :]) if has_them else ""

    def changed(finding: Finding) -> Finding:
        span, rule = finding
        if not (rule.keep_last and finding in hiding and (digits := kept(finding))):
            return finding
        others = (each for each in hiding if each.span.is_match and each.span.overlaps(span))
        is_agreed = all(_holds(finding, each) or (each.span.end, kept(each)) == (span.end, digits) for each in others)
        inside = rule.replacement.removesuffix('"') if rule.replacement.startswith('"') else rule.replacement
        shown = inside + digits + rule.replacement[len(inside) :]  # In JSON, a bare number's replacement is quoted.
        return Finding(span, rule._replace(replacement=shown)) if is_agreed else finding

    return list(map(changed, findings))


def _holds(outer: Finding, inner: Finding) -> bool:
    """One rule may find a card number inside an IBAN. The whole number is the one that keeps its digits."""
    is_inside = outer.span.start <= inner.span.start and inner.span.end < outer.span.end
    return is_inside and inner.rule.name == outer.rule.name and inner.span.source == "pattern"
