"""The task's own score of a built model and of its original, on labelled samples."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from passwright.api.build import Build
from passwright.api.options import VerifyOptions
from passwright.api.shipping.built import Built
from passwright.base.errors import InputError, first_line
from passwright.base.files import read_lines
from passwright.base.progress import with_progress
from passwright.base.wording import counted, suggestion
from passwright.measuring.metrics import TaskScore, task_score
from passwright.passes.catalog import function_named
from passwright.sources.hub import origin_of
from passwright.verification.executable import Values

if TYPE_CHECKING:
    from passwright.measuring.testbed import Testbed


def scored_on_task(
    options: VerifyOptions, build: Build, built: Built, testbed: Testbed
) -> tuple[TaskScore | None, list[str]]:
    """Score both models, if there are labels or a function. Also gives notes for the user."""
    labels: Sequence[Any] = build.feeds.labels_for(testbed.original)
    if options.labels is not None:
        labels = read_lines(options.labels) if isinstance(options.labels, str | os.PathLike) else options.labels
    if not len(labels) and options.score is None:
        return None, []
    feeds = list(build.feeds.for_model(testbed.original))
    if not feeds:
        raise InputError("a score needs samples; pass them with --inputs")
    with testbed.original.load() as original, testbed.load(built.unfused, built.code_file) as (other, _):
        sides = [[run(feed) for feed in with_progress("scoring", feeds, len(feeds))] for run in (original, other)]
    if options.score is not None:
        function = function_named(options.score) if isinstance(options.score, str) else options.score
        name, scores = getattr(function, "__name__", "score"), [_by_function(function, each, labels) for each in sides]
    else:
        try:
            classes = origin_of(options.model).classes()
            name, scores = "accuracy", [_hits(each, labels, classes) for each in sides]
        except InputError as error:
            if options.labels is not None:
                raise
            return None, [f"the folders were not taken for classes: {error}"]
    notes = [] if testbed.cases.are_unseen else ["the model was built from these samples, so its score may be too high"]
    return task_score(name, scores[0], scores[1], testbed.source), notes


def _by_function(function: Callable[[Values, Any], float], results: list[Values], labels: Sequence[Any]) -> list[float]:
    if len(labels) not in (0, len(results)):
        raise InputError(f"there are {counted(len(labels), 'label')} for {counted(len(results), 'sample')}")
    try:
        return [float(function(each, labels[at] if len(labels) else None)) for at, each in enumerate(results)]
    except Exception as error:
        raise InputError(f"the score must give one number for outputs and a label, but: {first_line(error)}") from error


def _hits(results: list[Values], labels: Sequence[Any], classes: Sequence[str]) -> list[float]:
    """For each row of the first output, whether its highest score is that of its label."""
    name, first = next(iter(results[0].items()))
    if (
        not isinstance(first, np.ndarray)
        or first.dtype.kind != "f"
        or sum(size > 1 for size in first.shape[1:] or first.shape) != 1
    ):
        raise InputError(f"the output '{name}' holds no score for each class; say how to judge it with --score")
    count = max(first.shape[1:] or first.shape)
    chosen = np.concatenate([each[name].reshape(-1, count).argmax(1) for each in results])
    if len(labels) != len(chosen):
        raise InputError(f"there are {counted(len(labels), 'label')} for {counted(len(chosen), 'sample')}")
    return list(map(float, chosen == _numbers(list(map(str, labels)), classes, count)))


def _numbers(labels: list[str], classes: Sequence[str], count: int) -> list[int]:
    """A label is a class's number, or its name. With no names to go by, all classes count in alphabetical order."""
    if all(label.isdecimal() and int(label) < count for label in labels):
        return list(map(int, labels))
    by_name = {word.strip().lower(): at for at, name in enumerate(classes) for word in (*name.split(","), name)}
    if unknown := next((label for label in labels if label.lower() not in by_name), None):
        if len(names := sorted(set(labels))) == count and by_name.keys().isdisjoint(map(str.lower, names)):
            return list(map(names.index, labels))
        raise InputError(f"'{unknown}' names none of the model's {count} classes{suggestion(unknown, by_name)}")
    return [by_name[label.lower()] for label in labels]
