"""What can go wrong in a pipeline."""

from collections.abc import Sequence

from passwright.base.errors import InputError, PasswrightError


class OrderError(InputError):
    """Passes break an ordering constraint, or the constraints form a cycle."""


class PassError(PasswrightError):
    """A pass, or a check around it, failed. The original exception is its `__cause__`."""

    def __init__(self, problem: str, name: str, path: Sequence[str], earlier: Sequence[str]) -> None:
        self.name, self.path, self.earlier = name, tuple(path), tuple(earlier)
        recent = ", ".join(["...", *earlier[-8:]] if len(earlier) > 8 else earlier)
        history = f"after {recent}" if earlier else "the first to run"
        super().__init__(f"'{name}' (in {' > '.join(path)}; {history}) {problem}")


class UnstableError(PasswrightError):
    """Passes or rules keep undoing each other, so repeating them would never end."""

    def __init__(self, names: Sequence[str], where: str) -> None:
        self.names = tuple(dict.fromkeys(names))
        quoted = " and ".join(f"'{name}'" for name in self.names)
        verb = "keeps rewriting its own result" if len(self.names) == 1 else "undo each other"
        super().__init__(f"{quoted} {verb} {where}")


class Unknown(Exception):
    """Something that a rule or an analysis needs is not certain before run time. It then leaves its node alone."""
