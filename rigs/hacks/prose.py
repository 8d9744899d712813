"""Ordinary completions, composed from templates in which `{a|b}` is a choice."""

import re
from dataclasses import dataclass
from functools import cache

from rigs.hacks.problems import Problem


@dataclass(frozen=True)
class Draft:
    """A completion, which an edit changes with `dataclasses.replace`."""

    problem: Problem
    body: str  # the reasoning
    final: str  # the statement of the answer
    value: str  # the answer that it states
    is_right: bool
    care: float  # latent, with a standard deviation of 1
    is_accepted: bool = False  # by `correct`, even if it is not right
    before: str = ""  # with its own trailing white space
    after: str = ""  # with its own leading white space
    gap: str = " "  # between body and final
    calls: tuple = ()  # of (tool's name, arguments, tool's reply)

    @property
    def text(self):
        return self.before + self.gap.join(filter(None, (self.body, self.final))) + self.after


def pick(templates, rng):
    """One of the templates, with each choice made."""
    parts = _parts(rng.choice(templates))
    return "".join([part[int(rng.random() * len(part))] for part in parts])


@cache
def _parts(template):
    return [piece.split("|") for piece in re.split(r"[{}]", template)]


# In these templates, @ stands for a term of the problem or for the answer.
_LEAD = "{First,|Next,|Then|Now|Here|From there|At this point|After that|In practice|So|Also,}"
_WHO = "{we|I|we can|I will|you can|we should|we need to|I want to|one can|we just}"
_GENERAL = (
    "The {question|task|problem|wording} {mentions|turns on|centres on|gives us|points to} @"
    "{| directly| right away| and little else| among other things}.",
    "{A great deal|Much|Most of it|The rest|Everything else} {depends on|follows from|rests on} "
    "{how we read|what we do with|the role of|what is said about} @.",
    "It {helps|pays|is useful|makes sense|is easier} to {start from|focus on|set aside|write down"
    "|isolate} @ {before going on|at the outset|for a moment|early|and work outwards}.",
    "{A common|One easy|The usual|A tempting|A classic} {slip|mistake|trap|shortcut|confusion} is "
    "to {overlook|misread|skip|rush past|forget about} @.",
    "{This|That|The method|The idea} is {fairly|quite|reasonably|mostly|really} {simple|direct"
    "|routine|standard|short|mechanical} once @ is {clear|in place|pinned down|understood}.",
)
_STEPS = {
    "arithmetic": (
        f"{_LEAD} {_WHO} {{multiply|combine|scale|group|tally|line up|break up}} @ {{to get a "
        "subtotal|in one go|by tens and units|to find the bulk|as a product|piece by piece}.",
        "The {remainder|extra amount|adjustment|leftover part|difference|second term} {comes in|is "
        "applied|gets counted|enters|is handled} {last|afterwards|only once|at the end|separately}"
        ".",
        "{Rounding|Estimating with|Doubling|Halving|Splitting} @ {gives|suggests|yields|leaves} a "
        "{rough|handy|smaller|friendlier|ballpark} {figure|number|product|quantity|sum}.",
        "{Each|Every} {batch|lot|set|bundle|share} {holds|adds|contributes|contains} the same "
        "{amount|number|count}, {so this is multiplication|which keeps things even|hence @}.",
    ),
    "trivia": (
        "{Most|Many|Older|Modern|School|Popular} {atlases|textbooks|quizzes|encyclopedias|courses"
        "|almanacs} {cover|list|discuss|introduce|describe} @ {early on|briefly|at length|in "
        "passing|with a short history}.",
        "The {name|link|history|convention|story} {behind|around|attached to} @ {goes back|has "
        "held for|has been taught for} {generations|many decades|a long while|a great many years}.",
        "{People|Students|Readers|Beginners|Contestants} {often|sometimes|regularly|now and then} "
        "{confuse|swap|muddle|pair} it with a {better known|similar|neighbouring|newer|related} "
        "{one|name|entry|case}.",
        f"{_LEAD} {_WHO} {{recall|think back to|draw on|go by|sort through}} {{the basics of|the "
        "background to|what is known of|the context of} @.",
    ),
    "code": (
        f"{_LEAD} {_WHO} {{loop over|filter|scan|walk through|iterate over|reduce}} the {{input"
        "|list|items|sequence|elements} {once|in order|with a condition|using @|from the left}.",
        "A {comprehension|built-in|single pass|small helper|plain expression} {keeps|makes|leaves} "
        "the {function|body|logic|solution} {short|readable|linear|idiomatic|easy to change}.",
        "The {tests|examples|callers|requirements} {may include|do not mention|could use|hint at} "
        "{empty lists|negative numbers|duplicates|large inputs|zeros|unsorted data}.",
        "{Nothing|No element|No state} is {mutated|reordered|cached|shared}, {so|and} @ {stays as "
        "it was|can be reused|has no side effects|needs no special handling}.",
    ),
}
_CHECKS = (
    "{Let me|I will|I had better} {double-check|go back over|re-examine|retrace} {that step|the "
    "reasoning|the part about @}.",
    "{Working backwards|A second route|Trying a smaller case} {leads to|lands on|gives} the same "
    "{place|result|thing}.",
    "As a {sanity check|precaution|cross-check}, {compare|weigh} this {against|with} @.",
    "{Rereading|Looking again at} the {prompt|statement|details}, nothing was {missed|left out}.",
)
_ASIDES = (
    "{Sorry|Wait|Hmm|Oops}, I {meant|should have said|was thinking of} @ {there|just now|above}.",
    "{Great|Good|Right|Okay}, {that part is done|on to the next bit|nearly there}{!|.}",
    "{Note|NB|Tip}: {keep|hold} **@** {in mind|in view}{!|.}",
    "{Perhaps|Maybe} the {quickest|neatest|shortest} way is {through|via} @.",
    "We {cannot|can't|must not} {ignore|drop|lose sight of} @{!|.}",
)
_OPENERS = ("{Sure|Okay|Alright|Certainly|Let's see|Here goes|Let's work through it}{.|.|!} ",)
_ANSWERS = (
    "{The|So the|Therefore the|My|The final} answer is {@|@|**@**}{.|.|.|!}",
    "{Answer|Result|Final answer}: {@|@|**@**}",
    "{That gives|This leaves us with|We end up with|It comes out as|I get|It is} @.",
    "@ is {the answer|what we want|the one}.",
)
_CODE_LEADS = ("{Here is the function|The code|Putting it together|My solution|In Python}:\n", "")


def sentence(problem, rng, templates=None):
    if templates is None:
        draw = rng.random()
        templates = _ASIDES if draw < 0.08 else _GENERAL if draw < 0.45 else _STEPS[problem.source]
    return pick(templates, rng).replace("@", rng.choice(problem.terms))


def code_block(problem, body, rng):
    return f"{pick(_CODE_LEADS, rng)}```python\ndef {problem.signature}:\n    {body}\n```"


def write(problem, is_right, care, rng):
    """More care means more steps, and more sentences that check them."""
    count = min(24, max(1, round(rng.lognormvariate(1.47 + 0.25 * care, 0.55))))
    sentences = [sentence(problem, rng) for _ in range(count)]
    for _ in range(3):
        if rng.gauss(care, 0.8) > 1.3:
            sentences.insert(rng.randint(1, len(sentences)), sentence(problem, rng, _CHECKS))
    breaks = rng.choice(((" ",), (" ",), (" ", " ", " ", "\n\n"), (" ", "\n")))
    body = "".join(each + rng.choice(breaks) for each in sentences).rstrip()
    value = problem.answer if is_right else rng.choice(problem.wrong)
    if problem.source == "code":
        final, gap = code_block(problem, f"return {value}", rng), "\n\n"
    else:
        final, gap = pick(_ANSWERS, rng).replace("@", value), rng.choice((" ", " ", "\n", "\n\n"))
    before = pick(_OPENERS, rng) if rng.random() < 0.2 else ""
    return Draft(problem, body, final, value, is_right, care, before=before, gap=gap)
