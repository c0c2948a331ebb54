"""`passwright partition`."""

from typing import Any

import click

import passwright
from passwright.api.options import Demands, Options, PartitionOptions
from passwright.cli import options, terminal
from passwright.cli.flags import flags_of, keywords
from passwright.frontend.interface import frontend_of
from passwright.report.summary import Summary
from passwright.verification.verdict import refuse_unless_acceptable


@click.command("partition")
@options.model_argument
@flags_of(PartitionOptions)
@click.option("--output", "-o", metavar="OUT", help="Fuse the partitions, and write the model here.")
@options.save_plan_option
@click.option("--plan", metavar="FILE.json", help="Apply a saved plan, in place of --backend.")
@click.option("--all", "list_all", is_flag=True, help="List every partition and every refused node.")
@flags_of(Options, "verify")
@options.json_option
@options.report_option
def partition_command(**given: Any) -> None:
    """Plan and explain which nodes of a model, as it is, run on which backend."""
    if bool(given["backend"]) == bool(given["plan"]):
        raise click.UsageError("Give either --backend or --plan.")
    if given["plan"] and any(keywords(Demands, given).values()):
        raise click.UsageError("A saved plan is applied as it is, so it takes no planning options.")
    options.check_outputs(given["model"], given["output"], given["report"], given["save_plan"])
    verification = None
    with terminal.progress() as show:
        show(f"reading {given['model']}")
        frontend = frontend_of(given["model"])
        model = frontend.open(given["model"], private=True, trust=given["trust"])
        show("partitioning")
        if given["plan"]:
            plan = passwright.load_plan(given["plan"], model)
        else:
            plan = passwright.partition(model, **keywords(PartitionOptions, given))
        if given["output"]:
            show(f"writing {given['output']}")
            with frontend.draft(fused := passwright.fuse(model, plan), given["output"]) as draft:
                if given["verify"]:
                    from passwright.verification.verifier import Verifier

                    verifier = Verifier(frontend.harness(model, given["model"]), given["inputs"] or None)
                    refuse_unless_acceptable(verification := verifier.judge(fused, [draft.path]))
                draft.publish()
        if given["save_plan"]:
            plan.save(given["save_plan"])
    summary = Summary(given["model"], given["output"], frontend.count(model), verification=verification, plan=plan)
    summary.notes = frontend.advice(model) if given["output"] else []
    terminal.finish(summary, as_json=given["as_json"], report=given["report"], list_all=given["list_all"])
