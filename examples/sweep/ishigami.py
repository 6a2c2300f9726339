"""The Ishigami function, as a simulator with no parameters and no turns."""

from math import sin

from turnlink.bridge import episodes

for episode in episodes(
    name="ishigami",
    factors=["x1", "x2", "x3"],
    outcomes=["y"],
    about="The Ishigami function, a test of sensitivity analysis: y = sin(x1) + 7 sin(x2)^2 + 0.1 x3^4 sin(x1).",
    meanings={
        "x1": "the first input, which acts alone and with x3",
        "x2": "the second input, which acts alone",
        "x3": "the third input, which acts only with x1",
        "y": "the value of the function",
    },
):
    x1, x2, x3 = (episode.factors[name] for name in ("x1", "x2", "x3"))
    episode.finish(y=sin(x1) + 7 * sin(x2) ** 2 + 0.1 * x3**4 * sin(x1))
