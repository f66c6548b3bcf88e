"""The coefficients `(a, b, c)` of each of Muon's Newton-Schulz steps."""

from __future__ import annotations

Coefficients = tuple[float, float, float]
Steps = tuple[Coefficients, ...]

MUONS: Coefficients = (3.4445, -4.775, 2.0315)
USUAL_COUNT = 5
LISTS: dict[str, Steps] = {
    # The default of timm and Megatron, from modded-nanogpt.
    "quintic": (
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ),
    "deepseek_v4": (MUONS,) * 8 + ((2.0, -1.5, 0.5),) * 2,
    # arXiv 2606.00371. Each peaks at 1.3, and is equal at both ends of what the last made of
    # the range from 0.007 to 1.
    "cubic": (
        (3.3656576, -3.3420992, 0.0),
        (2.5744352, -1.4957376, 0.0),
        (2.5368962, -1.4312570, 0.0),
        (2.4418906, -1.2764040, 0.0),
        (2.2230472, -0.9630650, 0.0),
    ),
}
# Amsel, Persson, Musco and Gower, "The Polar Express" (2025). Later steps repeat the last.
_POLAR_EXPRESS: Steps = (
    (8.28721201814563, -23.595886519098837, 17.300387312530933),
    (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
    (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
    (3.3184196573706015, -2.488488024314874, 0.51004894012372),
    (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
    (1.891301407787398, -1.2679958271945868, 0.37680408948524835),
    (1.8750014808534479, -1.2500016453999487, 0.3750001645474248),
    (1.875, -1.25, 0.375),
)
_SAFETY = 1.01  # Theirs: the first `x`, and that of each step but the repeated one, shrinks so.
NAMES = ("polar_express", *LISTS)
# Rounding leaves a Gram matrix with eigenvalues that `x` lacks, which a step on that matrix alone
# multiplies by `a ** 2`. This much keeps float32 within 1e-3; it is three of Muon's own steps.
_MOST_GROWTH, _LONGEST_RUN = 2000, 5


def steps_of(given: str | Coefficients | Steps, count: int | None) -> Steps:
    """Return the steps that Muon's `ns_coefficients` and `ns_steps` stand for."""
    if given == "polar_express":
        first, *early, last = _POLAR_EXPRESS
        steps = [_of_smaller(first, _SAFETY**2), *(_of_smaller(each, _SAFETY) for each in early)]
        return (*steps, *[last] * (count or 0))[: count or USUAL_COUNT]
    listed = LISTS[given] if isinstance(given, str) else given
    if not isinstance(listed[0], tuple):
        return (listed,) * (count or USUAL_COUNT)
    if count not in (None, len(listed)):
        raise ValueError(
            f"ns_coefficients lists {len(listed)} steps, so leave out ns_steps={count}"
        )
    return listed


def _of_smaller(step: Coefficients, factor: float) -> Coefficients:
    a, b, c = step
    return a / factor, b / factor**3, c / factor**5


def in_runs(steps: Steps) -> tuple[Steps, ...]:
    """Divide the steps into those that can be taken on one Gram matrix of `x`."""
    runs: list[Steps] = []
    growth = 0.0
    for step in steps:
        growth *= step[0] ** 2
        if runs and growth <= _MOST_GROWTH and len(runs[-1]) < _LONGEST_RUN:
            runs[-1] += (step,)
        else:
            runs.append((step,))
            growth = step[0] ** 2
    return tuple(runs)
