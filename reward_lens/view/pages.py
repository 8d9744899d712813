"""Each page of the viewer. All of a page's state is in its address."""

from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import Any

import flask
import jinja2
from flask import g, request, url_for

from reward_lens.browse.rollouts import group_of
from reward_lens.errors import InputError
from reward_lens.view import episodes, worker
from reward_lens.view.asked import Asked, whole_number
from reward_lens.view.results import Results
from reward_lens.view.source import Latest, Source

PATIENCE = 0.2  # seconds that a page waits for work in the background
_STATE = ("before", "id", "text", "pattern", "finding", "where", "sort", "page", "follow")
PAGES = flask.Blueprint("pages", __name__)


@dataclass
class Viewer:
    sources: list[Source]
    executor: Executor
    templates: jinja2.Environment
    comparisons: dict[tuple[int, int], Latest] = field(default_factory=dict)


def link(page: str | None = None, /, **values: Any) -> str:
    """To another page of this run or, with none named, to this page with some values changed."""
    kept: dict[str, Any] = {} if page else {name: request.args.getlist(name) for name in _STATE}
    endpoint = f"pages.{page}" if page else request.endpoint or "pages.findings"
    kept |= {"run": g.get("run", 0), **values}
    return url_for(endpoint, **kept)


def show(template: str, is_busy: bool = False, **values: Any) -> str:
    """A page that `is_busy` loads again by itself."""
    viewer = _viewer()
    return viewer.templates.get_template(template).render(
        sources=viewer.sources,
        run=g.get("run", 0),
        source=viewer.sources[g.get("run", 0)],
        request=request,
        link=link,
        searched={name: request.args.get(name) or None for name in ("text", "pattern", "finding")}
        | {"where": request.args.getlist("where")},
        is_busy=is_busy,
        **values,
    )


@PAGES.get("/")
def findings() -> str:
    found, is_busy = _source().findings()
    return show("findings.html", is_busy and not found, found=found, is_stale=is_busy)


@PAGES.get("/rollouts")
def rollouts() -> str:
    asked = Asked.of(request.args, source := _source())
    results = Results(source, asked)
    return show("rollouts.html", results.is_busy, asked=asked, results=results)


@PAGES.get("/measure")
def measure() -> str:
    asked = Asked.of(request.args, source := _source())
    if asked.search.is_empty and not asked.is_waiting:
        raise InputError("Give a phrase, a pattern or a finding to measure.")
    results = Results(source, asked)
    return show("measure.html", results.is_busy, asked=asked, results=results)


@PAGES.get("/group")
def group() -> str:
    asked, rollout = Asked.of(request.args, source := _source()), whole_number(request.args, "id")
    members = group_of(source.record, rollout)
    _, first, count = source.record.numbering("rollouts")[:, -1]
    shown = {"members": members, "rollout": rollout, "last": first + count - 1}
    return show("group.html", asked.is_waiting, asked=asked, **shown)


@PAGES.get("/episodes")
def episode_list() -> str:
    page = whole_number(request.args, "page", 1)
    listing = episodes.listing(_source().record, request.args.get("sort", ""), page)
    return show("episodes.html", listing=listing)


@PAGES.get("/episode")
def episode() -> str:
    number = whole_number(request.args, "id")
    listing = episodes.steps(_source().record, number, whole_number(request.args, "page", 1))
    return show("episode.html", number=number, listing=listing)


@PAGES.get("/report")
def report() -> str:
    source = _source()
    page, is_busy = source.report.get(source.record.head, PATIENCE)
    return page or show("waiting.html", is_busy, task="Drawing the report")


@PAGES.get("/compare")
def compare() -> str:
    viewer, after = _viewer(), _source()
    other = _place("before", g.run)
    before = viewer.sources[other]
    before.refresh()
    job = Latest(
        viewer.executor, worker.comparison, before.place, None if before is after else after.place
    )
    version = before.record.head, after.record.head
    result, is_busy = viewer.comparisons.setdefault((other, g.run), job).get(version, PATIENCE)
    if result is None or (is_busy and before.record.has_ended and after.record.has_ended):
        return show("waiting.html", is_busy, task="Comparing")
    return show("compare.html", result=result, before=other, is_stale=is_busy)


def _viewer() -> Viewer:
    return flask.current_app.extensions["viewer"]


def _source() -> Source:
    g.run = _place("run", 0)
    source = _viewer().sources[g.run]
    source.refresh()
    return source


def _place(name: str, default: int) -> int:
    if (place := whole_number(request.args, name, default)) >= len(_viewer().sources):
        raise InputError(f"There is no run {place}. They are numbered from 0.")
    return place
