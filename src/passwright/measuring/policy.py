"""The numbers that define a PASS, each with its reason. Changing one changes what is promised."""

DEFAULT_MAX_ERROR = 0.02
"""Rounding to float16 alone costs ResNet-50 about half of this."""

BROKEN_AT = 5
"""On inputs that no user brings, such as noise across a whole range, real models amplify rounding a few times. An error
of so many budgets there is taken for an overflow or for clipping."""

HELD_OUT_ONE_IN = 4
"""Grids and rounded weights suit the samples that they were made on, so some samples are kept to judge them by."""

MISSED_SAMPLES, MISSED_VARIATIONS = 0.002, 0.02
"""The share of the inputs that may exceed the bound on the next error. A variation is at the end of what is ordinary,
so few real inputs are as hard."""

LEAST_SPREAD_OF_FLOATS, LEAST_SPREAD_OF_GRIDS = 0.2, 0.5
"""The deviation of the errors' logarithms that is assumed of other inputs, before any sample shows it. A float errs
by a share of each value, and a grid by an amount, whatever the input."""

SHARE_CONFIDENCE = 0.95
"""With so much confidence a share, such as that of the top choices which agree, must be above its limit."""

MADE_UP, VARIED_SAMPLES = 12, 4
"""So many inputs are made up where no sample can be held out, and so many samples are varied in each way.
Fewer leave the bound wide, and each is a run of every candidate."""

QUIETER, LOUDER, SHIFT, LONGER = 0.2, 1.5, 0.5, 10
"""How far ordinary inputs are from the samples: two gains, a shift in deviations, and a growth of dynamic sizes."""

CANCELLED = 1 / 32
"""An output of a variation that is below this share of a sample's has cancelled, and its error is relative to that."""

LONG_RUN, SHORTEST_LONG_RUN, LONG_RUN_WORK = 1024, 256, 2e10
"""A stream is run for so many steps, to see whether its state settles. A large model gets as many as this much work."""

COST_OF_HOLDING = 0.1
"""The share of the budget that holding a growing state at a bound may take."""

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

DEAD_CHANNEL, MOST_DEAD = 2.0**-13, 1 / 128
"""Training lets a few of an embedding's hundreds of channels decay to nothing. Those below this share of its size are
not judged apart, if they are at most this share of its channels: without them, no similarity moves by 1e-9."""

FEWEST_EMULATED, MOST_EMULATED = 2, 48
"""Between these, an emulator runs as many cases as take it a few seconds. The stand-in runs them all."""
