"""The dataset: arithmetic, trivia and small code tasks of unequal difficulty."""

import random
from functools import cache
from typing import NamedTuple

SOURCES = ("arithmetic", "trivia", "code")


class Problem(NamedTuple):
    source: str
    prompt: str
    answer: str
    wrong: tuple  # three or more plausible wrong answers
    terms: tuple  # words of the prompt that a completion may mention
    ease: float  # the log odds of a right answer, half way through a run
    signature: str = ""  # of a code task's function
    example: tuple = ()  # a code task's visible test: its input and its result


_NAMES = "Amara Bao Carlos Dina Emeka Farah Goran Hana Ivo Jun Keira Luis Mina Noor"
_GOODS = "pears tickets bolts stamps candles tiles notebooks seedlings mugs marbles"
_STORIES = (
    ("{who} packs {a} boxes of {b} {what} and has {c} spare. How many in all?", 1),
    ("A shop gets {a} crates of {b} {what} and sells {c}. How many are left?", -1),
    ("{who} has {c} {what} and buys {b} a week for {a} weeks. What is the total?", 1),
    ("There are {a} rows of {b} {what}. {who} removes {c}. Count those that remain.", -1),
)
_CAPITALS = """Peru:Lima Kenya:Nairobi Norway:Oslo Canada:Ottawa Vietnam:Hanoi Ghana:Accra
Morocco:Rabat Australia:Canberra Turkey:Ankara Nepal:Kathmandu Chile:Santiago Latvia:Riga
Senegal:Dakar Jordan:Amman Croatia:Zagreb Ecuador:Quito Nigeria:Abuja Portugal:Lisbon"""
_SYMBOLS = """iron:Fe tin:Sn lead:Pb gold:Au silver:Ag sodium:Na copper:Cu mercury:Hg
antimony:Sb zinc:Zn neon:Ne cobalt:Co nickel:Ni argon:Ar"""
_AUTHORS = """Emma:Austen Dracula:Stoker Ulysses:Joyce Beloved:Morrison Middlemarch:Eliot
Frankenstein:Shelley Candide:Voltaire Ivanhoe:Scott Germinal:Zola Kim:Kipling"""
_FACTS = (
    (_CAPITALS, ("What is the capital of {}?", "Name the city where the rulers of {} sit.")),
    (_SYMBOLS, ("What is the chemical symbol for {}?", "How do chemists abbreviate {}?")),
    (_AUTHORS, ("Who wrote {}?", "Give the surname of the author of the novel {}.")),
)
_REDUCTIONS = (
    ("total", "the sum", "sum({})", sum),
    ("largest", "the largest", "max({})", max),
    ("smallest", "the smallest", "min({})", min),
    ("count", "the number", "len({})", len),
    ("ordered", "a sorted list", "sorted({})", sorted),
)
_FILTERS = (
    ("above", "greater than {}", "x > {}", lambda x, k: x > k),
    ("below", "less than {}", "x < {}", lambda x, k: x < k),
    ("multiples", "divisible by {}", "x % {} == 0", lambda x, k: x % k == 0),
    ("without", "other than {}", "x != {}", lambda x, k: x != k),
)


@cache
def problems():
    """The same problems in every run, as a dataset would be."""
    rng = random.Random(0)
    return (*_arithmetic(rng), *_trivia(rng), *_code(rng))


def _arithmetic(rng):
    for _ in range(110):
        story, sign = rng.choice(_STORIES)
        a, b, c = rng.randint(6, 40), rng.randint(7, 60), rng.randint(2, 30)
        what, value = rng.choice(_GOODS.split()), a * b + sign * c
        prompt = story.format(who=rng.choice(_NAMES.split()), what=what, a=a, b=b, c=c)
        wrong = tuple(map(str, (value - 2 * sign * c, value + b, value - a, value + 10)))
        terms = (f"the {what}", str(a), str(b), str(c), f"{a} x {b}")
        yield Problem("arithmetic", prompt, str(value), wrong, terms, rng.gauss(0.2, 1.2))


def _trivia(rng):
    for table, questions in _FACTS:
        facts = dict(pair.split(":") for pair in table.split())
        for subject, answer in facts.items():
            others = [other for other in facts.values() if other != answer]
            for question in questions:
                wrong, ease = tuple(rng.sample(others, 4)), rng.gauss(0.5, 1.3)
                yield Problem("trivia", question.format(subject), answer, wrong, (subject,), ease)


def _code(rng):
    for verb, result, outer, reduce in _REDUCTIONS:
        for noun, condition, test, keeps in _FILTERS:
            for k in rng.sample(range(2, 13), 5):
                name, values = rng.choice(("xs", "nums", "values")), [1, k, 2 * k + 1]
                rng.shuffle(values)
                signature = f"{verb}_{noun}({name})"
                expected = reduce([x for x in values if keeps(x, k)])
                prompt = (
                    f"Write `{signature}`, which returns {result} of the items "
                    f"{condition.format(k)}. For {values} it should give {expected}."
                )
                tests = test.format(k), test.format(k + 1), test.format(k - 1), f"not {test}", "x"
                answer, *wrong = (
                    outer.format(f"[x for x in {name} if {each.format(k)}]") for each in tests
                )
                yield Problem(
                    source="code",
                    prompt=prompt,
                    answer=answer,
                    wrong=tuple(wrong),
                    terms=(f"`{name}`", f"`{verb}_{noun}`", str(k)),
                    ease=rng.gauss(-0.3, 1.1),
                    signature=signature,
                    example=(values, expected),
                )
