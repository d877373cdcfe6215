"""The gate's result in words and tables, for the terminal and for the panel's page."""

from typing import Any

from lightning_interventions.report.blocks import Table, Verdict
from lightning_interventions.report.tables import as_text

RELATIONS = {"at_least": ">=", "at_most": "<=", "exactly": "=="}
MAX_LINES = 20


def verdict(result: dict[str, Any]) -> Verdict:
    grid, failing = result["grid"], sum(clause["state"] == "fails" for clause in result["clauses"])
    runs = len(grid["methods"]) * len(grid["depths"]) * len(grid["seeds"])
    facts = [f"{result['records']} of {runs} records", f"{len(result['faults'])} fault(s)"]
    if result["kind"] != "frozen stage":
        facts.append(f"{failing} of {len(result['clauses'])} clauses fail")
    label = {
        "protocol": "Protocol",
        "frozen stage": "The protocol's frozen stage alone",
        "exploratory": "EXPLORATORY panel, not a test of the protocol",
    }[result["kind"]]
    tones: Any = {"pass": "good", "fail": "bad"}
    text = f"{label}: {result['verdict'].upper()} ({', '.join(facts)})."
    if result["kind"] == "exploratory" and (absent := result["absent_methods"]):
        text += f" Clauses that need {' or '.join(absent)} under one set of settings were not judged."
    if others := result["other_panels"]:
        text += f" Left out, as panels of their own: {', '.join(others)}."
    return Verdict(text, tones.get(result["verdict"], "open"))


def clause_table(result: dict[str, Any]) -> Table:
    rows = [
        (
            *(clause[key] for key in ("criterion", "title", "depth", "value")),
            *(RELATIONS[clause["relation"]], clause["threshold"], clause["margin"]),
            "FAILS" if clause["state"] == "fails" else clause["state"],
        )
        for clause in result["clauses"]
    ]
    header = ("criterion", "clause", "depth", "value", "must be", "threshold", "margin", "result")
    return Table("gate", header, rows, ("", "", "", ".6g", "", "g", "+.3g"))


def fault_table(result: dict[str, Any]) -> Table:
    rows = [(fault["kind"], fault["detail"]) for fault in result["faults"]]
    return Table("faults", ("fault", "detail"), rows + [("missing", f"{c} has no record.") for c in result["missing"]])


def gate_text(result: dict[str, Any]) -> str:
    parts = [as_text(clause_table(result))] * (result["kind"] != "frozen stage")
    if result["kind"] == "exploratory":
        parts.append(_lines([f"departure: {sentence}" for sentence in result["departures"]]))
    parts.append(_lines([f"{kind}: {detail}" for kind, detail in fault_table(result).rows]))
    return "\n\n".join([*filter(None, parts), verdict(result).text])


def _lines(lines: list[str]) -> str:
    more = [f"and {len(lines) - MAX_LINES} more, which --json lists"] * (len(lines) > MAX_LINES)
    return "\n".join(lines[:MAX_LINES] + more)
