"""The numbers that define a PASS, each with its reason. Changing one changes what is promised."""

DEFAULT_MAX_ERROR = 0.02
"""Rounding to float16 alone costs ResNet-50 about half of this."""

EDGE_SLACK = 5
"""Real models amplify rounding up to about this much more on inputs that are unlike any data, such as exact silence."""

HELD_OUT_ONE_IN = 4
"""Grids and rounded weights suit the samples that they were made on, so some samples are kept to judge them by."""

AIM_OF_ONE, AIM_OF_MANY, MANY_SAMPLES = 0.65, 0.95, 24
"""The share of the budget that the worst sample may use. The fewer there are, the likelier another input does worse."""

RANGE_HEADROOM, RANGE_HEADROOM_OF_FEW, FEW_NUMBERS = 2, 4, 32
"""How many times wider than on the samples an input's range is. The extremes of a few numbers say less of the next."""

LEAST_COUNT, COUNT_HEADROOM = 2**15 - 1, 16
"""The same for integers. One is often a position or a step, whose sample is from the start of a long run."""

WIDEST_TIE = 0.1
"""Scores that differ by more than this share of their spread are never tied, however large the budget is."""

TIE_IN_LAST_DIGITS = 2.0**-9
"""Scores this close, relative to their size, can't be told apart in float16."""

NEAR_A_STEP = 0.25
"""A number may be rounded to the other side of a whole one if it lies within the nearest quarter of the way there."""

SMALL_CHANNEL, CHANNEL_GAP = 1 / 16, 4
"""Channels below this share of an output's size barely move its norm, so they are judged apart: if most are that
small, or if the next larger one is so many times their size."""

EMULATED_WORK, FEWEST_EMULATED, MOST_EMULATED = 4e7, 2, 16
"""An emulator runs as many cases as take this many operations, which is a few seconds. The stand-in runs them all."""
