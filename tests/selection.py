"""Which system tests run by default, and which with --sample. `--full` runs every case.

A *share* is any text, by default the commit's hash. Another share runs other cases of each test, so
over many commits all of them run.
"""

import collections
import hashlib
import os
import subprocess
import zlib
from pathlib import Path

ONE_IN = 8  # Of the cases that are marked `full`, a share has one in this many.
PATH = ("mode", "backend")


def current_share():
    if "MS_OPTIM_TEST_SHARE" in os.environ:
        return os.environ["MS_OPTIM_TEST_SHARE"]
    root = Path(__file__).parents[1]
    if not (root / ".git").exists():
        return "none"
    return subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=root, text=True)[:10]


def default(items, share):
    def is_due(item):
        digest = hashlib.sha256(f"{share} {item.nodeid}".encode()).digest()
        return not item.get_closest_marker("full") or digest[0] % ONE_IN == 0

    return list(thin(spread(filter(is_due, items), share), share))


def _by_function(items, share):
    functions = collections.defaultdict(list)
    for item in items:
        functions[item.path.name, item.originalname].append(item)
    for name, cases in functions.items():
        # A start of its own for each test, so that an optimizer meets other paths in other tests.
        yield zlib.crc32(repr((name, share)).encode()), cases


def _variant(item):
    """What tells a case from the others, apart from its mode and backend."""
    spec = getattr(item, "callspec", None)
    words = spec.id.split("-") if spec else []
    path = [spec.params[name] for name in PATH if name in spec.params] if spec else []
    return tuple(word for word in words if word not in path)


def spread(items, share):
    """Deals a test's paths out among its variants, so that every one of each runs."""
    for start, cases in _by_function(items, share):
        variants = collections.defaultdict(list)
        for case in cases:
            variants[_variant(case)].append(case)
        for turn, paths in enumerate(variants.values(), start):
            if len(paths) == 4:  # Alternate ones then differ in both mode and backend.
                paths = [*paths[:2], paths[3], paths[2]]
            hands = min(len(variants), len(paths))
            yield from paths[turn % hands :: hands]


def thin(items, share):
    """Of a test that is marked `some(count)`, that many cases, evenly spaced."""
    for start, cases in _by_function(items, share):
        marker = cases[0].get_closest_marker("some")
        count = min(marker.args[0], len(cases)) if marker else len(cases)
        picked = {(start + n * len(cases) // count) % len(cases) for n in range(count)}
        yield from (cases[index] for index in sorted(picked))


def sample(items):
    """One case of each test, or else its cases that are marked `core`; none that is `long`."""
    brief = (item for item in items if not any(map(item.get_closest_marker, ("long", "full"))))
    for start, cases in _by_function(thin(spread(brief, "sample"), "sample"), "sample"):
        core = [case for case in cases if case.get_closest_marker("core")]
        yield from core or [cases[start % len(cases)]]
