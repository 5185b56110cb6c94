"""The work of `jobrelay providers try` and `jobrelay providers replay`."""

import asyncio
import os
import signal
from contextlib import nullcontext
from datetime import datetime
from functools import partial
from pathlib import Path

import typer

from jobrelay.cli.output import plain, print_table, tell
from jobrelay.recording import replay
from jobrelay.recording.assumptions import end_of, verdicts
from jobrelay.recording.plan import Plan
from jobrelay.recording.records import Exchange, Message, Step
from jobrelay.recording.run import try_job
from jobrelay.recording.shortening import shortened
from jobrelay.schemas.errors import JobrelayError
from jobrelay.server.http import listen
from jobrelay.settings.loading import find_file

BODY_CHARS_MAX = 1500


def run_try(
    name: str,
    model: str,
    job_input: str,
    *,
    config: Path | None,
    out: Path | None,
    port: int | None,
    webhooks: bool,
    cancel: bool,
    yes: bool,
    headers: bool,
) -> bool:
    """Return whether the job ended as it was meant to, and everything that a job needs held."""
    plan = Plan(name, model, job_input, find_file(config), webhooks=webhooks)
    out = out or Path(f"{name}-{datetime.now().astimezone():%Y%m%d-%H%M%S}.json")
    address = (plan.settings.server.host, plan.settings.server.port if port is None else port)
    with listen(*address) if plan.takes_webhooks else nullcontext() as listener:
        _say_what_it_pays_for(plan, job_input, cancel=cancel)
        if not yes:
            typer.confirm("Send it?", abort=True, err=True)
        try:
            file = open(out, "xb", opener=partial(os.open, mode=0o600))  # noqa: SIM115
        except OSError as error:
            raise JobrelayError(f"Cannot write {out}: {error.strerror}. Nothing was sent.") from None
        folder, show = out.with_name(f"{out.stem}-files"), partial(_print_step, headers=headers)
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A script's background job starts with it ignored.
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda *_: signal.raise_signal(signal.SIGINT))
        try:
            asyncio.run(try_job(plan, listener, folder, show, cancel=cancel))
        except KeyboardInterrupt:
            tell("Interrupted.")
        finally:
            with file:
                file.write(plan.masked_recording().encoded())
    found = verdicts(plan.recording)
    print_table(
        ("outcome", "assumption"), [(it.outcome, it.assumption + f" ({it.why_not})" * bool(it.why_not)) for it in found]
    )
    tell(plain(_summary(plan)))
    tell(f"The recording is {out}. It holds the job's input and output, so read it before you share it.")
    end = end_of(plan.recording)
    is_as_meant = end is not None and end.reading["state"] in (("completed", "canceled") if cancel else ("completed",))
    return is_as_meant and not any(it.is_needed and it.outcome == "did not hold" for it in found)


def _say_what_it_pays_for(plan: Plan, job_input: str, *, cancel: bool) -> None:
    recording, adapter = plan.recording, plan.adapter
    tell(f"This sends one real job, billed to the account {recording.provider}. No budget applies.")
    fields = {
        "to": adapter.base_url,
        "model": recording.model,
        "input": shortened(plan.masker.masked(job_input), BODY_CHARS_MAX),
        "price": plan.price() or "unknown, as the settings have none for this model",
        "webhooks": plan.takes_webhooks and f"to {plan.settings.public_url}, which must lead here",
        "cancel": "at once, which may still be billed" if cancel else "on Ctrl-C, or at the account's deadline",
    }
    for label, value in fields.items():
        if value:
            tell(f"  {label:8}  {plain(value)}")


def _summary(plan: Plan) -> str:
    recording = plan.recording
    created = next((step.reading for step in recording.steps if step.kind == "create"), {"outcome": "not sent"})
    if end := end_of(recording):
        return f"The job {end.reading['id']} is {end.reading['state']}. Its cost is {plan.cost(end) or 'unknown'}."
    if "id" in created:
        return f"The job {created['id']} was not seen to end. It may still run, and be billed."
    if created.get("outcome", "uncertain") == "uncertain":
        return "It is not known whether a job was made. Look at the provider before you try again."
    return "No job was made, so nothing was paid."


def run_replay(path: Path, config: Path | None, *, verbose: bool) -> bool:
    differences = replay(path, config, partial(_print_step, headers=False) if verbose else lambda _: None)
    print_table(("step", "kind", "difference"), [(it.step, it.kind, it.detail) for it in differences])
    settings = f"the settings in {config}" if config else "its own settings (--config takes yours)"
    tell(f"{path} with {settings}: {'differs from the recording' if differences else 'as recorded'}.")
    return not differences


def _print_step(step: Step, is_repeat: bool = False, *, headers: bool) -> None:
    title = " ".join(filter(None, (step.kind.replace("_", " "), step.given.get("path"))))
    print(f"{step.seconds:.1f}s  {plain(title)}")
    for exchange in step.exchanges:
        _print_exchange(exchange, step, headers=headers, is_repeat=is_repeat)
    if is_repeat:
        print("  = as before")
    else:
        for name, value in (step.reading | step.measured).items():
            text = ", ".join(value) if isinstance(value, list) else str(value)
            print(f"  = {name.replace('_', ' ')}: {plain(shortened(text, BODY_CHARS_MAX))}")
    print(flush=True)


def _print_exchange(exchange: Exchange, step: Step, *, headers: bool, is_repeat: bool) -> None:
    def print_message(mark: str, line: object, message: Message | None, *, is_file: bool = False) -> None:
        print(f"  {mark} {plain(line)}")
        if message is None or is_repeat:
            return
        for name, value in message.headers.items() if headers else ():
            print(f"    {plain(name)}: {plain(value)}")
        if message.body and not is_file:
            print(f"    {plain(' '.join(shortened(message.body, BODY_CHARS_MAX).split()))}")
        elif message.size:
            print(f"    ({message.size} bytes)")

    is_incoming = step.kind == "webhook" and exchange is step.exchanges[0]
    print_message("<" if is_incoming else ">", f"{exchange.method} {exchange.url}", exchange.request)
    if exchange.reply:
        is_file = step.kind == "file" and exchange.method == "GET" and exchange.status in (200, 206)
        print_message("<", exchange.status, exchange.reply, is_file=is_file)
    if exchange.failure:
        print_message("!", exchange.failure, None)
