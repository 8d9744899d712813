"""Fill the page's template and write it as one file that needs no network and runs no script."""

import json
import math
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from reward_lens.browse.rollouts import group_of
from reward_lens.browse.search import Search
from reward_lens.errors import InputError
from reward_lens.measure.analysis import Analysis
from reward_lens.measure.diagnose.examination import Examination
from reward_lens.measure.frame.run import Features
from reward_lens.record import RecordLike
from reward_lens.recorder.language.messages import turns
from reward_lens.report import charts
from reward_lens.result import Foremost, printable
from reward_lens.stats.estimates import Estimate
from reward_lens.wording import comparison
from reward_lens.wording.books import FORCES, MEANINGS, TERMS, alarms
from reward_lens.wording.findings import REMEDY

SIGNATURE = '<meta name="generator" content="reward-lens">'


def write_report(
    record: RecordLike,
    path: str | PathLike[str],
    features: Features = None,
    *,
    encoder: str | None = None,
) -> Examination:
    """Diagnose the record and write the result to `path` as HTML. Returns that result."""
    analysis = Analysis(record, features, encoder=encoder)
    require_replaceable(path)
    _save(path, report_page(analysis))
    return analysis.diagnose()


def report_page(analysis: Analysis) -> str:
    result, record = analysis.diagnose(), analysis.record
    return render(
        "report.html",
        result=result,
        books=result.reconciliation,
        record=record,
        group_of=partial(group_of, record),
    )


def write_rule_report(audit: Any, path: str | PathLike[str]) -> None:
    """Write the result of `rules.audit` to `path` as HTML."""
    require_replaceable(path)
    cells = sorted(audit.policy.votes.items(), key=lambda c: -max(v.rule.support for v in c[1]))
    _save(path, render("rules.html", audit=audit, cells=cells))


def require_replaceable(path: str | PathLike[str]) -> None:
    if Path(path).is_file() and SIGNATURE.encode() not in Path(path).read_bytes()[:1000]:
        raise InputError(f"{path} exists and is not an earlier report. Choose another name.")


def _save(path: str | PathLike[str], page: str) -> None:
    path = Path(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(page, encoding="utf-8")
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another place.") from None


def render(template: str, **values: Any) -> str:
    return environment().get_template(template).render(**values)


def environment(*packages: str) -> jinja2.Environment:
    """With the report's templates, and those of these packages."""
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader([*map(jinja2.PackageLoader, (*packages, "reward_lens.report"))]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    labels = {name: label for name, (label, _) in TERMS.items()}
    environment.filters |= {
        "curve_chart": charts.curve_chart,
        "waterfall_chart": partial(charts.waterfall_chart, labels=labels),
        "health_panels": charts.health_panels,
        "health_chart": charts.health_chart,
        "lande_chart": charts.lande_chart,
        "overlap_chart": charts.overlap_chart,
        "heat": _heat,
        "lines": _lines,
        "turns": turns,
        "number": lambda value, form=".3g": "–" if value is None else format(value, form),
        "json": partial(json.dumps, ensure_ascii=False),
        "count": "{:,}".format,
    }
    environment.tests |= {"finite": math.isfinite, "foremost": lambda n: isinstance(n, Foremost)}
    environment.globals |= {
        "terms": TERMS,
        "forces": FORCES,
        "meanings": MEANINGS,
        "alarms": alarms,
        "remedy": REMEDY,
        "told_settings": comparison.settings,
        "colours": charts.SOURCES,
        "Search": Search,
    }
    return environment


def _lines(text: object) -> str:
    """Line breaks and tabs stay, and any other control character is spelled out."""
    return "\n".join("\t".join(map(printable, line.split("\t"))) for line in str(text).split("\n"))


def _heat(estimate: Estimate, spread: float) -> dict[str, Any]:
    """A heat-map cell: selection in standard deviations, coloured only if it is clear of 0."""
    value = estimate.value / spread
    strength = 0.12 + 0.6 * np.clip(abs(value), 0, 1) if estimate.excludes_zero() else 0
    colour = charts.UP if value > 0 else charts.DOWN
    return {"value": value, "colour": f"{colour}{round(255 * strength):02x}", "clear": strength > 0}
