"""The phases that read and write what a search chose."""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path
from typing import Any, TypeVar

from passwright.api.build import Build, Precedent
from passwright.api.options import OptimizeOptions
from passwright.base.errors import InputError

_O = TypeVar("_O", bound=OptimizeOptions)


def following_recipe(options: _O) -> _O:
    """The options with those that a recipe settles. Its budget, ranges and state count unless others are given."""
    if options.recipe is None:
        return options
    from passwright.fitting.recipe_files import read_recipe

    stored = read_recipe(options.recipe)
    if options.precision is not None and getattr(options.precision, "name", options.precision) != stored.precision:
        raise InputError(f"{options.recipe} is a recipe for the precision {stored.precision}")
    has_budget = options.max_error is not None or options.metric is not None
    if stored.max_error is None and stored.metric is None and not has_budget:
        raise InputError(f"{options.recipe} was made for a --metric, which must be given again")
    if stored.settings is not None:
        for name, given in options.settings().items():
            if name not in ("ranges", "state") and given != (own := stored.settings.get(name)):
                made = "without it" if own is None else f"with {own}"
                raise InputError(f"'{name}' is given as {given}, and {options.recipe} was made {made}")
    budget: dict[str, Any] = {} if has_budget else {"max_error": stored.max_error, "metric": stored.metric}
    return dataclasses.replace(
        options.with_settings(stored.settings or {}),
        precision=options.precision or stored.precision,
        native_ops=stored.fusions is not None,
        approximate=stored.approximate,
        **budget,
    )


def open_recipe(build: Build, options: OptimizeOptions) -> Build:
    """Note which graph a recipe is for, and refuse one that was made for another. It is for the job's first graph."""
    if (options.recipe is None and options.save_recipe is None) or build.precedent is not None:
        return build
    if build.frontend.name != "onnx":
        raise InputError("recipes are for ONNX models only")
    from passwright.fitting.recipe_files import read_recipe, subject_of

    name = Path(options.model).name if isinstance(options.model, str | os.PathLike) else build.model.graph.name
    subject = subject_of(build.model, name or "the model", build.target.backends)
    if options.recipe is None:
        return dataclasses.replace(build, subject=subject)
    (stored := read_recipe(options.recipe)).check_is_for(subject, options.recipe)
    return dataclasses.replace(build, subject=subject, precedent=Precedent(stored.fusions, stored.choices))


def save_recipe(builds: list[Build], options: OptimizeOptions) -> list[Build]:
    """Write the recipe of the best model that was found, whether or not that is within the budget."""
    if options.save_recipe is None or (first := builds[0]).subject is None:
        return builds
    from passwright.fitting.recipe_files import StoredRecipe
    from passwright.onnx.precision.choices import Choices

    precision, metric = options.precision or options.default_precision, options.metric
    stored = StoredRecipe(
        first.subject,
        precision if isinstance(precision, str) else precision.name,
        None if metric else options.budget.limit,
        first.fusions,
        options.approximate,
        first.fit.candidate.recipe.choices if first.fit and first.fit.candidate else Choices(start="floats"),
        metric if isinstance(metric, str) else None,
        options.settings(),
    )
    stored.write(options.save_recipe)
    return builds
