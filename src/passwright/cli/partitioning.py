"""`passwright partition`."""

import dataclasses
from typing import Any

import click

import passwright
from passwright.api.conditions import conditions_of
from passwright.api.options import Demands, Options, PartitionOptions
from passwright.api.outcome import MISSES, Outcome
from passwright.backends.device import Device
from passwright.backends.targets import devices_from
from passwright.base.progress import report_progress
from passwright.cli import options, terminal
from passwright.cli.flags import flags_of, keywords
from passwright.cli.progress import showing_progress
from passwright.frontend.interface import frontend_of
from passwright.planning.plan import Plan
from passwright.report.summary import Summary
from passwright.sources.hub import model_file
from passwright.verification.inputs.feeds import read_feeds
from passwright.verification.verdict import Verification, refuse_unless_acceptable
from passwright.verification.verifier import Verifier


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
def partition_command(**given: Any) -> int:
    """Plan and explain which nodes of a model, as it is, run on which backend."""
    if bool(given["backend"]) == bool(given["plan"]):
        raise click.UsageError("Give either --backend or --plan.")
    if given["plan"] and any(keywords(Demands, given).values()):
        raise click.UsageError("A saved plan is applied as it is, so it takes no planning options.")
    options.check_outputs(given["model"], given["output"], report=given["report"], plan=given["save_plan"])
    with showing_progress():
        report_progress(f"reading {given['model']}")
        frontend = frontend_of(file := model_file(given["model"]))
        model = frontend.open(file, private=True, trust=given["trust"])
        devices = devices_from(given["backend"]) if given["backend"] else []
        conditions = conditions_of(devices, frontend.harness(model).inputs, None)
        outcome = Outcome(conditions=conditions, is_checked=bool(given["output"]))
        try:
            outcome = dataclasses.replace(outcome, plan=(plan := _plan(model, devices, given)))
            if given["output"]:
                verification = _write_fused(model, plan, given)
                outcome = dataclasses.replace(outcome, verification=verification, notes=frontend.advice(model))
            if given["save_plan"]:
                plan.save(given["save_plan"])
        except MISSES as error:
            outcome = outcome.missed(error)
    summary = Summary(outcome, given["model"], given["output"] if outcome.is_accepted else None, frontend.count(model))
    return terminal.finish(summary, as_json=given["as_json"], report=given["report"], list_all=given["list_all"])


def _plan(model: Any, devices: list[Device], given: dict[str, Any]) -> Plan:
    report_progress("partitioning")
    if given["plan"]:
        return passwright.load_plan(given["plan"], model)
    return passwright.partition(model, **keywords(PartitionOptions, given | {"backend": devices}))


def _write_fused(model: Any, plan: Plan, given: dict[str, Any]) -> Verification | None:
    report_progress(f"writing {given['output']}")
    frontend, verification = frontend_of(model), None
    with frontend.draft(fused := passwright.fuse(model, plan), given["output"]) as draft:
        if given["verify"]:
            harness = frontend.harness(model, model_file(given["model"]))
            verifier = Verifier(harness, read_feeds(given["inputs"] or None, harness))
            refuse_unless_acceptable(verification := verifier.judge(fused, [draft.path]))
        draft.publish()
    return verification
