"""Code and maths that hold no credential."""

import random


def source_of(*folders):
    files = (
        file
        for folder in folders
        for file in sorted(folder.rglob("*.py"))
        if "site-packages" not in file.relative_to(folder).parts
    )
    return "".join(file.read_text(errors="replace") for file in files)


def maths(size):
    rng, lines, written = random.Random(0), [], 0
    while written < size:
        a, b, p = rng.getrandbits(40), rng.getrandbits(160), rng.randrange(2, 999)
        choices = [
            f"So $\\frac{{{a}}}{{{p}}} \\equiv {a % p} \\pmod{{{p}}}$, and x_{{{p}}}={a / p}.",
            f"The secret key is d = {b}, and the public key: ({p}, {a}).",
            f"The shared secret={a} follows from g^ab. Each token: {a} is worth {p} points.",
            f"In hex that is 0x{b:x}, and the ratio is {p}:{a}@{p}. \\boxed{{{b}}}",
            f"Then a_k-b_k = sk-{p}k+{a}, where sk_{p} is the partial sum.",
        ]
        lines.append(rng.choice(choices))
        written += len(lines[-1])
    return "\n".join(lines)


def completions(text, length):
    return [text[start : start + length] for start in range(0, len(text), length)]
