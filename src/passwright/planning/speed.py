"""How quick a backend is said to be."""

from typing import NamedTuple


class Speed(NamedTuple):
    """What a table says of its backend. The defaults are those of a runtime on the CPU."""

    gflops: float | None = None
    """Billions of arithmetic operations a second. None leaves the time to be measured."""
    crossing_ms: float = 0.1
    """For each partition, whatever its size."""
    transfer_gbps: float = 10
    """Gigabytes a second, into and out of a partition."""

    def transfer_seconds(self, nbytes: float) -> float:
        return nbytes / (self.transfer_gbps * 1e9)
