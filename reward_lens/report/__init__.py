"""The HTML report. It draws results and computes none."""

from reward_lens.report.page import write_report, write_rule_report

__all__ = ["write_report", "write_rule_report"]
