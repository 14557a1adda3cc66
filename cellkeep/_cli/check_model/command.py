"""The command: its options, its time limit and its report."""

import logging
import tempfile
import textwrap
import urllib.parse
from typing import Any

import click
import trio

from cellkeep._cli.check_model.trials import FailedError, Finding, Trials
from cellkeep._cli.terminal import printable
from cellkeep.actors.logs import log
from cellkeep.actors.models.model import Model
from cellkeep.actors.models.names import check_model, resolve_model
from cellkeep.actors.models.providers.anthropic import AnthropicModel
from cellkeep.actors.models.providers.openai import OpenAIModel
from cellkeep.actors.opening import open_runtime
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import InvalidRequestError
from cellkeep.store_sqlite.values.limits import Limits


@click.command("check-model")
@click.argument("model")
@click.option("--base-url", help="In place of OPENAI_BASE_URL or ANTHROPIC_BASE_URL.")
@click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="NAME=VALUE",
    help="A setting of the model, such as temperature=0. The value is JSON, or else text.",
)
@click.option(
    "--seconds", type=click.FloatRange(min=1), default=55, help="The time for all the checks."
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def check_model_command(
    model: str, base_url: str | None, settings: tuple[str, ...], seconds: float, as_json: bool
) -> int:
    """Try MODEL, such as openai:gpt-6-luna, and say what works and what to change.

    It makes about seven small requests. The exit status is 1 unless every check is ok.
    """
    check_model(model)
    named = dict(map(_setting, settings)) | ({"base_url": base_url} if base_url else {})
    try:
        resolved = resolve_model(model, **named)
    except (TypeError, AttributeError, ValueError) as error:
        if isinstance(error, InvalidRequestError):
            raise
        raise click.BadParameter(
            f"a value has the wrong type ({error}).", param_hint="--set"
        ) from None
    log.setLevel(logging.CRITICAL)  # The report says it all.
    findings = trio.run(_try, resolved, seconds)
    report = {**_describe(resolved), "checks": findings}
    if as_json:
        click.echo(codec.to_text({"model": model, **report}))
    else:
        _print(model, report)
    return int(any(finding.verdict != "ok" for finding in findings.values()))


def _setting(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not (name.strip() and equals) or name.strip() == "name":
        raise click.BadParameter(f"{text!r} is not NAME=VALUE.", param_hint="--set")
    try:
        return name.strip(), codec.parse(value, "")
    except InvalidRequestError:
        return name.strip(), value


async def _try(model: Model, seconds: float) -> dict[str, Finding]:
    trials = Trials(model)
    deadline, left = trio.current_time() + seconds, trials.in_order()
    findings: dict[str, Finding] = {}
    limits = Limits(shutdown_grace_seconds=0)
    with tempfile.TemporaryDirectory() as folder:
        async with open_runtime(folder, trials.agents, limits=limits, sync=False) as runtime:
            for name, trial in list(left.items()):
                if findings and findings["text"].verdict == "failed":
                    findings[name] = Finding("skipped", "Plain text must work first.")
                    continue
                # A slow check must leave time for the rest. The first may have to load the model.
                share = 2 / (len(left) + 1) if findings else 0.7
                allowed = (deadline - trio.current_time()) * share
                del left[name]
                late = f"No whole answer came in {allowed:.0f} s. Raise --seconds, or limit the"
                findings[name] = Finding("failed", f"{late} reply with --set max_tokens=200.")
                with trio.move_on_after(max(0, allowed)):
                    try:
                        findings[name] = await trial(runtime)
                    except FailedError as error:
                        findings[name] = error.finding
                # A local server may have one slot, which a reply that ran out of time still holds.
                for session in (await runtime.sessions()).sessions:
                    await runtime.session(session.id).interrupt()
    return findings


def _describe(model: Model) -> dict[str, Any]:
    if not isinstance(model, OpenAIModel | AnthropicModel):
        return {"server": None, "protocol": None, "adjustments": []}
    protocol = "Anthropic Messages"
    if isinstance(model, OpenAIModel):
        protocol = "Responses" if model._uses_responses else "Chat Completions"
    server = urllib.parse.urlsplit(model._url).netloc.rpartition("@")[2]
    return {"server": server, "protocol": protocol, "adjustments": sorted(model._dialect.quirks)}


def _print(model: str, report: dict[str, Any]) -> None:
    where = f" at {report['server']}, over {report['protocol']}" if report["server"] else ""
    click.echo(printable(model + where))
    for name, finding in report["checks"].items():
        click.echo(f"  {finding.verdict:8}{name}")
        for line in textwrap.wrap(printable(finding.detail), 88):
            click.echo(f"{'':12}{line}")
    if report["adjustments"]:
        click.echo(
            f"cellkeep adjusts its requests for this server: {'; '.join(report['adjustments'])}."
        )


COMMANDS = (check_model_command,)
