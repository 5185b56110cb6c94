"""What `jobrelay providers try` is about to do. Everything that can be checked for free is checked here."""

import asyncio
import os
from collections.abc import AsyncIterator
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from jobrelay.adapters.input_files import check_sizes
from jobrelay.adapters.outputs import replace_at, values_in
from jobrelay.adapters.registry import open_adapters
from jobrelay.adapters.types import InputFile
from jobrelay.finalizer import media
from jobrelay.lifecycle import pricing
from jobrelay.net.tokens import WebhookTokens
from jobrelay.recording.accounts import tables_for, without_secrets, without_servers
from jobrelay.recording.masking import Masker
from jobrelay.recording.records import Recording, Step
from jobrelay.schemas.errors import JobrelayError, Refusal
from jobrelay.schemas.file_names import safe_name, type_by_name
from jobrelay.schemas.names import new_id, reference
from jobrelay.schemas.text import JsonText, parse_exactly
from jobrelay.settings import MIB

FILE = "$file"


class Plan:
    def __init__(self, name: str, model: str, job_input: JsonText, config: Path | None, *, webhooks: bool) -> None:
        tables = tables_for(name, config, os.environ)
        self.settings = settings = without_servers(tables)
        self.adapter = adapter = open_adapters(settings)[name]
        self.masker = Masker(settings)
        self.takes_webhooks = webhooks or not adapter.traits.can_read
        if self.takes_webhooks and not adapter.policy.has_webhooks:
            raise JobrelayError(
                f"{name} takes no webhooks. They need public_url, a provider that sends them, "
                "and webhook_secret where they are set up for a whole account."
            )
        adapter.check_model(model)
        self.input, self.files = _with_files(job_input)
        if not self.files:
            adapter.check_input(model, self.input)
        elif not adapter.takes_file_bytes(model):
            try:
                check_sizes(adapter, [file.size for file in self.files.values()])
            except Refusal:
                raise JobrelayError(f"These files are too large for {name}. Give links to them in --input.") from None
        job_id, self.webhook_path = new_id("job"), f"/webhooks/{name}"
        is_per_job = self.takes_webhooks and adapter.traits.webhooks == "per_job"
        if is_per_job:
            self.webhook_path += "/" + WebhookTokens(*settings.secret_keys).make(name, job_id, 1)
        self.recording = Recording(
            started_at=datetime.now(UTC),
            provider=name,
            account=without_secrets(name, tables, settings, self.masker),
            model=model,
            reference=reference(job_id, 1),
            webhook_url=f"{settings.public_url}{self.webhook_path}" if is_per_job else None,
            took_webhooks=self.takes_webhooks,
        )
        billing = pricing.quoted(self.recording.as_row(), self.input, lambda _: adapter.policy.prices)
        self._quote = billing.quotes[0] if billing else None

    def price(self) -> str | None:
        if self._quote is None or self._quote.fixed is None:
            return None
        quote, currency = self._quote, self.settings.currency
        parts = {"": quote.fixed, " for each file": quote.per_file}
        parts |= {f" for each unit of {path}": amount for path, amount in quote.per_usage.items()}
        return " + ".join(f"{amount:f} {currency}{unit}" for unit, amount in parts.items() if amount) or f"0 {currency}"

    def cost(self, end: Step) -> str | None:
        amount, state = pricing.as_amount(end.reading.get("cost")), end.reading["state"]
        if amount is None and self._quote:
            amount = pricing.amount_for(self._quote, state, end.reading.get("usage"))
            if amount is not None and state in self._quote.fixed_ends:
                amount += self._quote.per_file * len(end.reading.get("files", ()))
        return None if amount is None else f"{amount:f} {self.settings.currency}"

    def masked_recording(self) -> Recording:
        """Mask it all once more, because a secret may have shown up as one only after a step that holds it."""
        return msgspec.convert(self.masker.masked(msgspec.to_builtins(self.recording)), Recording)


def _with_files(job_input: JsonText) -> tuple[JsonText, dict[str, InputFile]]:
    """Put a made-up link in place of each `{"$file": PATH}`, as a job's order has one for each of its files."""
    try:
        fields: Any = parse_exactly(job_input)
    except (msgspec.DecodeError, RecursionError, UnicodeEncodeError) as error:
        raise JobrelayError(f"--input is not valid JSON: {error}.") from None
    if not isinstance(fields, dict) or FILE in fields:
        raise JobrelayError('--input is a JSON object, such as {"prompt": "a fox"}.')
    files: dict[str, InputFile] = {}
    for place, mark in list(values_in(fields)):
        if isinstance(mark, dict) and {"$asset", "$after"} & set(mark):
            raise JobrelayError('There is no store and no earlier job here. A file in --input is {"$file": "PATH"}.')
        if isinstance(mark, dict) and FILE in mark:
            if len(mark) > 1 or not isinstance(mark[FILE], str):
                raise JobrelayError('A file in --input is {"$file": "PATH"}, with no other field.')
            file = _input_file(Path(mark[FILE]))
            files[link := f"https://jobrelay.invalid/{len(files)}/file"] = file
            replace_at(fields, place, link)
    return msgspec.json.encode(fields).decode(), files


def _input_file(path: Path) -> InputFile:
    try:
        with path.open("rb") as file:
            content_type = media.sniff(file.read(media.HEAD_BYTES), type_by_name(path.name))
    except (OSError, ValueError) as error:
        raise JobrelayError(f"Cannot read the input file {path}: {getattr(error, 'strerror', error)}.") from None
    return InputFile(
        safe_name(path.name, content_type, "file"), content_type, path.stat().st_size, partial(_read, path)
    )


async def _read(path: Path) -> AsyncIterator[bytes]:
    with path.open("rb") as file:
        while chunk := await asyncio.to_thread(file.read, MIB):
            yield chunk
