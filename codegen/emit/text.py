"""Expressions and statements, written as a person would write them."""

import itertools
import re

Term = int | str | tuple[str, int] | None


def linear(*terms: Term) -> str:
    """A sum: `linear(("h", 2), ("tap", 1), -1)` is "h * 2 + tap - 1"."""
    signed: list[tuple[bool, str]] = []
    for term in terms:
        if isinstance(term, int):
            signed += [(term < 0, str(abs(term)))] if term else []
        elif term is not None:
            text, factor = (term, 1) if isinstance(term, str) else term
            signed += [(factor < 0, text if abs(factor) == 1 else f"{text} * {abs(factor)}")] if factor else []
    joined = "".join(f" {'-' if negative else '+'} {text}" for negative, text in signed)
    return joined[3:] if joined.startswith(" +") else f"-{joined[3:]}" if joined else "0"


def divided(expression: str, divisor: int) -> str:
    return expression if divisor == 1 else f"{expression} // {divisor}"


def bracketed(expression: str) -> str:
    """In brackets, unless it is one name or number."""
    return f"({expression})" if " " in expression else expression


def accumulate(target: str, operator: str, terms: list[str], width: int = 92) -> str:
    """`target = a + b + c`, continued by `target += d` where one line cannot hold the terms of a high rank."""
    rows = [[terms[0]]]
    for term in terms[1:]:
        if len(target) + sum(len(earlier) + 3 for earlier in rows[-1]) + len(term) < width:
            rows[-1].append(term)
        else:
            rows.append([term])
    statements = [
        f"{target} {operator if index else ''}= {_bare(row[0]) if len(row) == 1 else f' {operator} '.join(row)}"
        for index, row in enumerate(rows)
    ]
    return lines(*statements).replace("+ -", "- ")


def lines(*statements: str) -> str:
    """One below the other. Empty ones are left out, so a hook with nothing to do returns ""."""
    return "\n".join(filter(None, statements))


def block(header: str, *body: str) -> str:
    return lines(header, indented(lines(*body), "    "))


def indented(text: str, margin: str) -> str:
    return re.sub(r"^(?=.)", margin, text, flags=re.MULTILINE)


def _bare(term: str) -> str:
    """Without brackets around the whole of it."""
    depths = list(itertools.accumulate((letter == "(") - (letter == ")") for letter in term))
    return term[1:-1] if term.startswith("(") and all(depths[:-1]) else term
