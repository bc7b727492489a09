"""The results of a measures.Scorecard as rows and tables, beside the paper's own figures."""

from typing import Any

from nanocfg import cfg, measures
from nanocfg.analysis import driver, extrapolation, tables
from nanocfg.analysis.tables import Row, Table, pick


def paper_rows(g: cfg.Grammar, variant: str) -> list[Row]:
    found = measures.in_the_paper(g, variant)
    return [Row("accuracy", found[0], who="paper", x=0), Row("kl", found[1], who="paper")] if found else []


def rows_of(r: dict[str, Any]) -> list[Row]:
    """From Scorecard.results."""
    rows = []
    for cut, (low, high) in r["accuracy_interval"].items():
        rows.append(Row("accuracy", r["accuracy"][cut], x=cut, low=low, high=high))
    rows.append(Row("kl", r["kl"], r["kl_error"], n=r["kl_strings"]))
    for level, kl in r["kl_by_level"].items():
        rows.append(Row("kl_by_level", kl["mean"], kl["error"], level=int(level) if level.isdigit() else level))

    rows.append(Row("bits_of_valid", *r["entropy"]["valid_under_grammar"].values()))
    for who, side in (("model", "model"), ("grammar", "truth")):
        rows += [Row(name, r[name][side]["mean"], r[name][side]["error"], who) for name in ("entropy", "length")]
        for x in r["birthday"]:
            place = {"case": x["symbol"], "x": x["to_level"], "level": x["level"], "n": x["samples"]}
            rows.append(Row("distinct", x[side]["distinct"], x[side]["error"], who, **place))
    for level, x in r["marginals"]["by_level"].items():
        rows.append(Row("marginal_gap", x["gap"], level=level))
        rows.append(Row("marginal_gap", x["chance"], who="chance", level=level))
    return rows


def result_of(card: measures.Scorecard, errors: list[str]) -> driver.Result:
    """A scorecard's results, with a line of JSON for each invalid sample."""
    r = card.results()
    result = driver.Result(rows_of(r), r, {"g": card.g})
    result.files["sample_errors.jsonl"] = "".join(line + "\n" for line in errors)
    if errors:
        result.notes.append("invalid samples: " + ", ".join(f"{n} {cause}" for cause, n in r["error_causes"].items()))
    if r["edits"]:
        result.notes.append("substitutions (samples): " + ", ".join(f"{cost} ({n})" for cost, n in r["edits"].items()))
    return result


def main_tables(rows: list[Row]) -> list[Table]:
    """Figure 3: are the samples valid, are the predictions right, and are the samples as varied as the grammar's?"""
    return [
        Table("valid samples", pick(rows, measure="accuracy"), "%", 2, across="x", x="cut"),
        Table("KL", pick(rows, measure="kl"), "nats a token", 5, across="case"),
        Table("entropy", pick(rows, measure="entropy"), "bits", 1, across="case"),
        Table("valid from just past the training grammar", pick(rows, measure="accuracy_past_known"), "%", 2, "case"),
    ]


def headline(rows: list[Row]) -> list[Table]:
    during = Table("KL during training", pick(rows, measure="training_kl"), "nats a token", 5, "tokens", "log", True)
    by_level = [row for row in pick(rows, measure="kl_by_level") if isinstance(row.level, int)]
    found = [*main_tables(rows), Table("KL just after a boundary", by_level, "nats a token", 5), during]
    return found + extrapolation.tables_by("length", rows) + extrapolation.tables_by("depth", rows)


def novelty_tables(rows: list[Row]) -> list[Table]:
    return [
        Table("finished samples that are training strings", pick(rows, measure="copies"), "%", 1, "case"),
        Table("subtrees that no training string has", pick(rows, measure="new_subtrees"), "%", 1),
    ]


def all_tables(rows: list[Row]) -> list[Table]:
    return [
        *main_tables(rows),
        Table("KL, by the boundary just passed", pick(rows, measure="kl_by_level"), "nats a token", 5),
        Table("bits of valid samples under the grammar", pick(rows, measure="bits_of_valid"), "", 1, "who"),
        Table("length", pick(rows, measure="length"), "tokens", 1, "who"),
        Table("relative gap in p(a, i)", pick(rows, measure="marginal_gap")),
        Table("the root's distinct expansions", pick(rows, measure="distinct", level=1), "", 0, "who", "to level"),
        *novelty_tables(rows),
        *extrapolation.tables_by("length", rows),
        *extrapolation.tables_by("depth", rows),
    ]


def summary(rows: list[Row]) -> str:
    """The main tables as one, with a column for the model and for each thing that it is held against."""
    main = [table._replace(across="who") for table in main_tables(rows)]
    columns = tables.distinct([row for table in main for row in table.rows], "who")
    lines = [["measure", *columns]]
    for table in main:
        for line in table.lines().values():
            row = next(iter(line.values()))
            name = ", ".join(filter(None, (table.heading, table.name("x", row.x), row.case)))
            lines.append([name, *(table.cell(line.get(who)) for who in columns)])
    more = [*novelty_tables(rows), *extrapolation.tables_by("length", rows), *extrapolation.tables_by("depth", rows)]
    return "\n".join(filter(None, (tables.aligned(lines), tables.text(more))))
