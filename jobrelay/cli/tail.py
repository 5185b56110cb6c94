"""`jobrelay tail`."""

from typing import Annotated

import typer

from jobrelay.cli.options import Config, Json


def tail(
    config: Config = None,
    from_start: Annotated[bool, typer.Option("--from-start", help="Begin with the oldest event kept.")] = False,
    follow: Annotated[bool, typer.Option(help="Keep waiting for new events.")] = True,
    tenant: Annotated[str | None, typer.Option(help="Only this tenant's.")] = None,
    as_json: Json = False,
) -> None:
    """Print completion events, as a read_committed subscriber sees them."""
    import msgspec

    from jobrelay.cli.output import plain, print_json
    from jobrelay.cli.setup import settings_for_command
    from jobrelay.kafka.reader import read_topics
    from jobrelay.kafka.topics import completion_topics
    from jobrelay.schemas.events import Completion

    settings = settings_for_command(config)
    for message in read_topics(
        settings.kafka, completion_topics(settings), from_start=from_start or not follow, follow=follow
    ):
        value = message.value() or b""
        event = msgspec.json.decode(value, type=Completion)
        job = event.data
        if tenant in (None, job.tenant):
            result = job.error.code if job.error else f"files: {len(job.output_assets)}"
            cells = (event.time, job.job_id, job.tenant, job.state, job.model, result)
            if as_json:
                print_json([msgspec.Raw(value)])
            else:
                print("  ".join(map(plain, cells)), flush=True)
