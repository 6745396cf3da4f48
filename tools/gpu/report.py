"""The report, in Markdown."""

from collections import Counter
from dataclasses import dataclass, field

MOST_PROBLEMS = 20
DETAIL_LINES = 30


@dataclass
class Report:
    is_rehearsal: bool
    machine: str = ""
    tests: dict = field(default_factory=dict)  # the latest outcome of each
    rows: list = field(default_factory=list)
    problems: dict = field(default_factory=dict)  # what went wrong, and the output that shows it

    def add(self, records):
        """Returns whether any of them is a failure."""
        for record in records:
            if "machine" in record:
                self.machine = record["machine"]
            elif "test" in record:
                self.tests[record["test"]] = record["outcome"]
            elif "ratio" in record or "missing" in record:
                self.rows.append(record)
            if record.get("outcome") == "failed":
                self.problems[record.get("test") or record["work"]] = record["detail"]
        return any(record.get("outcome") == "failed" for record in records)

    @property
    def is_clean(self):
        """A missed aim is a figure to report, not a failure."""
        return not self.problems

    def text(self, seconds):
        lines = ["# Tiga on a GPU", ""]
        if self.is_rehearsal:
            lines += ["A rehearsal on the CPU at a tiny size: no figure here is a GPU's.", ""]
        lines += [f"{self.machine} The check took {seconds:.0f} s.".strip(), ""]
        if self.tests:
            counts = sorted(Counter(self.tests.values()).items())
            lines += ["## Tests", "", ", ".join(f"{n} {outcome}" for outcome, n in counts), ""]
        if self.rows:
            lines += ["## Benchmarks", "", "Medians of warm runs, after checking the results.", ""]
            lines += ["| Work | Peer | Tiga, ms | Peer, ms | Ratio | Aim | Met |", "|---" * 7 + "|"]
            lines += [*map(self._row, self.rows), ""]
        if self.problems:
            lines += [f"## Problems: {len(self.problems)}", ""]
        for title, detail in list(self.problems.items())[:MOST_PROBLEMS]:
            lines += [f"### {title}", "", "```", *detail.splitlines()[-DETAIL_LINES:], "```", ""]
        return "\n".join(lines)

    def _row(self, row):
        if "missing" in row:
            return f"| {row['work']} | skipped: {row['missing']} is not installed |"
        met = "-" if self.is_rehearsal else "yes" if row["ratio"] >= row["aim"] else "no"
        figures = [f"{1e3 * row['ours']:.3f}", f"{1e3 * row['theirs']:.3f}", f"{row['ratio']:.2f}"]
        return "| " + " | ".join([row["work"], row["peer"], *figures, str(row["aim"]), met]) + " |"
