"""What counts as a mask's fill: the large negative number that is added to a score to close its position."""

CLOSING = 100.0
"""From this magnitude on, a number may be a fill: e⁻¹⁰⁰ is below float32's normal numbers."""
BEYOND_SCORES = 1000.0
"""From this magnitude on, a number among scores is a fill. Trained models have open scores of a few hundred."""
SWALLOWING = 1e7
"""From this magnitude on, a fill leaves a score that is added to it no digit in float32."""
