"""`passwright partition`."""

from pathlib import Path
from typing import Any

import click

import passwright
from passwright.api.verifying import verifier_for
from passwright.backends.targets import backends_from
from passwright.cli import options, terminal
from passwright.frontend.interface import frontend_of
from passwright.report.summary import Summary
from passwright.verification.verdict import Verification, refuse_unless_acceptable


@click.command("partition")
@options.model_argument
@options.backend_option(required=False)
@click.option("--output", "-o", metavar="OUT", help="Fuse the partitions, and write the model here.")
@options.planning_options
@click.option("--plan", metavar="FILE.json", help="Apply a saved plan, in place of --backend.")
@click.option("--all", "list_all", is_flag=True, help="List every partition and every refused node.")
@options.inputs_option
@options.no_verify_option
@options.json_option
@options.report_option
def partition_command(**given: Any) -> None:
    """Plan and explain which nodes of a model, as it is, run on which backend."""
    if bool(given["backend"]) == bool(given["plan"]):
        raise click.UsageError("Give either --backend or --plan.")
    demands = {key: given[key] for key in options.PLANNING}
    if given["plan"] and any(value != 1 if key == "min_size" else value for key, value in demands.items()):
        raise click.UsageError("A saved plan is applied as it is, so it takes no planning options.")
    options.check_outputs(given["model"], given["output"], given["report"], given["save_plan"])
    backends = backends_from(given["backend"]) if given["backend"] else None
    verdicts: list[Verification] = []
    with terminal.progress() as show:
        show(f"reading {given['model']}")
        frontend = frontend_of(given["model"])
        model = frontend.open(given["model"], private=True)
        show("partitioning")
        plan = (
            passwright.partition(model, backends, inputs=list(given["inputs"]) or None, **demands)
            if backends
            else passwright.load_plan(given["plan"], model)
        )
        if given["output"]:
            fused = passwright.fuse(model, plan)
            verifier = (
                None
                if given["no_verify"]
                else verifier_for(frontend.harness(model, given["model"]), list(given["inputs"]) or None)
            )

            def judge(file: Path) -> None:
                if verifier is not None:
                    verdicts.append(verifier.judge(fused, [file]))
                    refuse_unless_acceptable(verdicts[0])

            show(f"writing {given['output']}")
            frontend.save(fused, given["output"], judge)
        if given["save_plan"]:
            plan.save(given["save_plan"])
    summary = Summary(given["model"], given["output"], frontend.count(model), plan=plan)
    summary.verification = next(iter(verdicts), None)
    summary.notes = frontend.advice(model) if given["output"] else []
    terminal.finish(summary, as_json=given["as_json"], report=given["report"], list_all=given["list_all"])
