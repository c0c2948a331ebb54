"""The phases that read and write what a search chose."""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from passwright.api.build import Build
from passwright.api.options import OptimizeOptions
from passwright.base.errors import InputError

if TYPE_CHECKING:
    from passwright.fitting.recipe_files import Subject

_O = TypeVar("_O", bound=OptimizeOptions)


def following_recipe(options: _O) -> _O:
    """The options with those that a recipe settles. The budget is the recipe's, unless another is given."""
    if options.recipe is None:
        return options
    from passwright.fitting.recipe_files import read_recipe

    stored = read_recipe(options.recipe)
    if options.precision is not None and getattr(options.precision, "name", options.precision) != stored.precision:
        raise InputError(f"{options.recipe} is a recipe for the precision {stored.precision}")
    has_budget = options.max_error is not None or options.metric is not None
    if stored.max_error is None and not has_budget:
        raise InputError(f"{options.recipe} was made for a --metric, which must be given again")
    return dataclasses.replace(
        options,
        precision=options.precision or stored.precision,
        max_error=options.max_error if has_budget else stored.max_error,
        native_ops=stored.fusions is not None,
        approximate=stored.approximate,
    )


def open_recipe(build: Build, options: OptimizeOptions) -> Build:
    """Note which graph a recipe is for, and refuse one that was made for another. Of two graphs, the prefill has it."""
    if (options.recipe is None and options.save_recipe is None) or build.prefill is not None:
        return build
    if build.frontend.name != "onnx":
        raise InputError("recipes are for ONNX models only")
    from passwright.fitting.recipe_files import read_recipe, subject_of

    name = Path(options.model).name if isinstance(options.model, str | os.PathLike) else build.model.graph.name
    subject: Subject = subject_of(build.model, name or "the model", [each.name for each in build.target.backends])
    stored = None if options.recipe is None else read_recipe(options.recipe)
    if stored is not None and options.recipe is not None:
        stored.check_is_for(subject, options.recipe)
    return dataclasses.replace(build, subject=subject, recipe=stored)


def save_recipe(build: Build, options: OptimizeOptions) -> Build:
    """Write the recipe, once the model is known to be good."""
    lead = build.prefill or build
    if options.save_recipe is None or lead.subject is None:
        return build
    from passwright.fitting.recipe_files import NO_CHOICES, StoredRecipe, choices_of
    from passwright.measuring.metrics import metric_from

    precision, metric = options.precision or options.default_precision, metric_from(options.metric, options.max_error)
    max_error = metric.max_error if metric.function is None else None
    settings = getattr(precision, "name", precision), max_error, lead.fusions, options.approximate
    choices = NO_CHOICES if lead.fitted is None else choices_of(lead.fitted.recipe, lead.fitted.asked_wide)
    StoredRecipe(lead.subject, *settings, choices).write(options.save_recipe)  # type: ignore[arg-type]
    return build
