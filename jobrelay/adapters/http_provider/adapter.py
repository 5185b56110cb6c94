"""Makes the calls that an account's settings describe. It has no code for any one provider or verb."""

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import Any, cast
from urllib.parse import urlsplit

import msgspec
from msgspec.structs import replace

from jobrelay.adapters import payloads
from jobrelay.adapters.base import Adapter
from jobrelay.adapters.http_provider import replies, templates
from jobrelay.adapters.http_provider.checks import check_account
from jobrelay.adapters.http_provider.reader import Reader
from jobrelay.adapters.http_provider.replies import Asked, Envelope, enveloped
from jobrelay.adapters.http_provider.requests import Request, create_request, hollow_request
from jobrelay.adapters.http_provider.templates import Values
from jobrelay.adapters.http_provider.webhooks import HttpProviderVerifier
from jobrelay.adapters.outputs import OutputFile
from jobrelay.adapters.types import (
    AboutNoJob,
    Listing,
    Live,
    Order,
    ProviderJob,
    Record,
    Rejected,
    Traits,
    Unreadable,
)
from jobrelay.adapters.verdicts import STANDARD_RULES, is_state, verdict_of
from jobrelay.net.hosts import HostRules, host_of
from jobrelay.net.http import CallFailed, NotSent, Reply, Upload, same_origin
from jobrelay.schemas.errors import Refusal, SettingsError
from jobrelay.schemas.observation import Observation
from jobrelay.schemas.states import is_end
from jobrelay.schemas.text import JsonText, parse_exactly
from jobrelay.settings import Settings
from jobrelay.settings.http_provider import Action, Call, ConfirmCall, CreateCall, FindCall, HttpProviderSettings
from jobrelay.settings.rules import JobVerdict
from jobrelay.telemetry.redaction import SECRET_CHARS_MIN

log = logging.getLogger(__name__)

_MODEL = re.compile(r"\w[\w.:@-]*(/\w[\w.:@-]*)*", re.ASCII)


class HttpProviderAdapter(Adapter):
    def __init__(self, name: str, settings: Settings) -> None:
        section = self._description = cast(HttpProviderSettings, settings.providers[name])
        self.title, self.api_hosts = name, section.api_hosts
        self.traits = Traits(
            asset_hosts=section.file_hosts,
            webhooks="per_job" if section.webhook else None,
            webhooks_are_hints=not section.is_webhook_only,
            can_read=not section.is_webhook_only,
            has_live=any(it.reply.progress or it.reply.logs for it in (section, *section.actions.values())),
            keeps_seconds=section.keeps_seconds,
        )
        super().__init__(name, settings)
        if section.is_webhook_only and settings.public_url is None:
            raise SettingsError(
                f"providers.{name} needs public_url: it has no status call, so only webhooks end a job."
            )
        self._use_key(self.api_key)
        self._tokens = None
        if section.jwt or section.oauth:
            from jobrelay.adapters.http_provider.tokens import Tokens  # Most accounts never need its libraries.

            self._tokens = Tokens(self, section.jwt, section.oauth)
            self.api_downloads.unlock = self._unlock
        self._own_reader = Reader(section, section, self.is_file_host)
        self._readers = {model: Reader(it, section, self.is_file_host) for model, it in section.actions.items()}
        self._verifier = HttpProviderVerifier(self, settings, section.webhook) if section.webhook else None
        self._contract = None
        if section.openapi:
            from jobrelay.adapters.http_provider.contract import Contract  # Its libraries take a second to load.

            self._contract = Contract(f"providers.{name}.openapi", section.openapi, self.base_url)
        check_account(name, section, self._contract.has_call if self._contract else None)

    def _action(self, model: str) -> tuple[Action, CreateCall]:
        action = self._description.actions.get(model, self._description)
        if action.create is None:
            known = ", ".join(self._description.actions)
            raise Refusal(400, "invalid_model", f"For {self.name}, `model` names an action. Use one of: {known}.")
        return action, action.create

    def _reader(self, model: str) -> Reader:
        """Return the reader of an existing job. Its action may have been removed from the settings since."""
        reader = self._readers.get(model, self._own_reader)
        if reader.action.create is None:
            raise Unreadable(f"{self.name} has no action named {model!r} in the settings.")
        return reader

    # Keys

    def _use_key(self, key: str) -> None:
        header, _, value = self._description.auth.partition(": ")
        self.api_key = key
        self.key_headers = self._description.headers | ({header: value.replace("{api_key}", key)} if key else {})

    async def _renew_key(self) -> None:
        if self._tokens:
            self._use_key(await self._tokens.current())

    async def check_key(self) -> bool | None:
        await self._renew_key()
        return True if self._description.oauth else None

    async def _unlock(self, url: str) -> Mapping[str, str]:
        """Give a refused download a current token. Its first try had whatever this process held, perhaps none."""
        await self._renew_key()
        return self.key_headers if self._is_api(url) else {}

    async def exchange(
        self, method: str, url: str, body: bytes | Upload | None = None, headers: Mapping[str, str] | None = None
    ) -> Reply:
        await self._renew_key()
        return await super().exchange(method, url, body, headers)

    # Creating

    def check_model(self, model: str) -> None:
        self._action(model)
        if not _MODEL.fullmatch(model):
            raise Refusal(
                400, "invalid_model", "A model's name is letters, digits and `.`, `-`, `_`, `:`, `@` and `/`."
            )

    def check_input(self, model: str, job_input: JsonText) -> None:
        if (create := self._action(model)[1]).format == "json":
            self._checked(create_request(create, Order(model, job_input, "job_0-1", "https://jobrelay.invalid/")))

    def quota_of(self, model: str, job_input: JsonText) -> str | None:
        limits_per = self._description.limits_per
        if limits_per in ("account", "model"):
            return model if limits_per == "model" else None
        return payloads.label(replies.text_at(limits_per, parse_exactly(job_input))) or model

    def lists_every_job(self, model: str) -> bool:
        find = self._reader(model).action.find
        return bool(find and find.is_complete)

    def takes_file_bytes(self, model: str) -> bool:
        return self._action(model)[1].format != "json"

    def is_idempotent(self, model: str) -> bool:
        create = self._description.actions.get(model, self._description).create
        return bool(create and create.idempotency_header)

    async def create(self, order: Order) -> Record:
        action, create = self._action(order.model)
        request = create_request(create, order)
        checked = self._checked(await hollow_request(create, order) if isinstance(request.body, Upload) else request)
        reply = await self.exchange(*request)
        reader = self._reader(order.model)
        document, state = self._understood(reader, "create", reply)
        provider_job_id = replies.text_at(action.reply.id, document)
        if action.confirm:
            provider_job_id = _write_id(provider_job_id, order.reference)
        if provider_job_id is None and state in ("failed", "canceled"):
            raise self.failure_as("rejected", reply, reader.quoted(document))
        if provider_job_id is None:
            detail = f"it has nothing at reply.id ({action.reply.id}), and says {reader.quoted(document)}"
            raise self.failure_as("uncertain", reply, detail)
        if self._contract and (problem := self._contract.problem_with(checked, reply)):
            # The write has happened, so its id is kept. Nothing else is believed until a read fits the document.
            log.warning("%s: %s", self.name, problem)
            document = None
        record = self.record(enveloped(Asked(order.model, provider_job_id, "create", reply.status), document))
        handle = self._own_url(replies.text_at(action.status.url, document) if action.status else None)
        return replace(record, observation=replace(record.observation, handle=handle))

    def _own_url(self, url: str | None) -> str | None:
        """Return a URL that the provider gave, if the key may be sent to it."""
        if url is None or same_origin(url, self.base_url):
            return url
        with suppress(NotSent):
            target = self.api.check(url)
            is_safe = target.scheme in ("https", urlsplit(self.base_url).scheme)
            return url if is_safe and HostRules(self.api_hosts).allows(host_of(url)) else None
        return None

    # Following

    async def _send(self, call: Call, values: Values, url: str | None = None) -> Reply:
        """Make any call but a create. A reply that breaks the OpenAPI document raises `CallFailed`."""
        with _as_rejection():
            method, path = templates.method_and_path(call, values)
            body = None if call.body is None else msgspec.json.encode(templates.filled(call.body, values))
            request = Request(method, url or path, body, {})
            checked = self._checked(request)
        reply = await self.exchange(*request)
        if self._contract and reply.status < 300 and (problem := self._contract.problem_with(checked, reply)):
            raise CallFailed(problem)
        return reply

    def _checked(self, request: Request) -> Any:
        """Check a request against the OpenAPI document, if any. Return it in the form that its reply's check needs."""
        if self._contract is None:
            return None
        body = request.body if isinstance(request.body, bytes) else None
        checked = self._contract.request(request.method, request.url, self._description.headers | request.headers, body)
        self._contract.check_request(checked)
        return checked

    def _understood(
        self, reader: Reader, call: str, reply: Reply, provider_job_id: str | None = None
    ) -> tuple[Any, JobVerdict | None]:
        """Return a reply's body, and the state that a rule gives it. Raise if it says that the call failed."""
        is_success, problem = 200 <= reply.status < 300, None
        if not is_success and len(self.api_key) >= SECRET_CHARS_MIN:
            # A rule may make this error the job's own, and it may quote the key.
            reply = reply._replace(body=reply.body.replace(self.api_key.encode(), b"***"))
        try:
            document = replies.unembedded(reader.action.reply.embedded_json, replies.document_of(reply.body))
        except Unreadable as error:
            if reply.body.lstrip().startswith(b"<"):  # No rule is about a gateway's web page.
                raise (self.unreadable(error) if is_success else self.failure(reply)) from None
            document, problem = reply.body.decode(errors="replace"), error
        parts = reader.parts_of(call, reply.status, document, provider_job_id)
        verdict = reader.verdict(parts) or verdict_of(STANDARD_RULES, parts)
        if is_state(verdict):
            return document, verdict
        if verdict is None and is_success and (problem is None or call == "cancel"):
            return document, None
        if verdict == "hold_account" and self._tokens:
            self._tokens.forget()  # It may have been revoked.
        raise self.failure_as(verdict or "uncertain", reply, parts.message or reader.quoted(document))

    async def read(self, job: ProviderJob) -> Record:
        reader = self._reader(job.model)
        action = reader.action
        if action.confirm:
            return await self._confirm(reader, action.confirm, job)
        if action.status is None:
            return await super().read(job)
        reply = await self._send(
            action.status, await templates.job_values(action.status, job), self._own_url(job.handle)
        )
        document, state = self._understood(reader, "status", reply, job.id)
        named = replies.text_at(action.reply.id, document) if reply.status < 300 else None
        asked, result = Asked(job.model, named or job.id, "status", reply.status), None
        if state == "completed" and action.result:
            url = self._own_url(replies.text_at(action.result.url, document))
            reply = await self._send(action.result, await templates.job_values(action.result, job, document), url)
            result, overruled = self._understood(reader, "result", reply, job.id)
            asked.result_http, state = reply.status, overruled or state
        if state == "completed" and action.download:
            # Only its URL is made here. The finalizer streams the file, as it does any other.
            values = await templates.job_values(action.download, job, result if action.result else document)
            with _as_rejection():
                asked.download = self.base_url + templates.method_and_path(action.download, values)[1]
        return replace(self.record(enveloped(asked, document, result), job), input=replies.input_of(action, document))

    async def _confirm(self, reader: Reader, call: ConfirmCall, job: ProviderJob) -> Record:
        values, items = await templates.job_values(call, _with_item_id(job)), []
        reply = await self._send(call, values)
        if reply.status != 404:
            document, _ = self._understood(reader, "confirm", reply)
            items = replies.items_of(call, document) if templates.filled(call.match, values) else []
        item = next((item for item in items if replies.fits(call, item, values)), None)
        return self.record(enveloped(Asked(job.model, _write_id(values.get("id"), job.reference), "confirm"), item))

    async def cancel(self, job: ProviderJob) -> Record | None:
        reader = self._reader(job.model)
        call = reader.action.cancel
        if call is None:
            return await super().cancel(job)
        if call.only_while:
            record = await self.read(job)
            if is_end(record.observation.state):
                return record
            if record.observation.state not in call.only_while:
                raise Rejected(f"It is {record.observation.status}, and a cancel could now destroy its result.")
        values = await templates.job_values(call, _with_item_id(job) if reader.action.confirm else job)
        reply = await self._send(call, values)
        document, state = self._understood(reader, "cancel", reply, job.id)
        return self.record(enveloped(Asked(job.model, job.id, "cancel", reply.status), document)) if state else None

    def where_to_find(self, model: str, job_input: JsonText | None) -> str | None:
        call = self._reader(model).action.find
        return (
            msgspec.json.encode({"model": model, **templates.input_values(call, job_input)}).decode() if call else None
        )

    async def find(self, where: str, after: datetime, before: datetime, cursor: str | None) -> Listing:
        values = parse_exactly(where) | {"after": after.isoformat(), "before": before.isoformat()}
        reader = self._reader(values["model"])
        call = cast(FindCall, reader.action.find)
        reply = await self._send(call, values | ({"cursor": cursor} if cursor else {}))
        document, _ = self._understood(reader, "find", reply)
        records = replies.listed(reader.action, call, document, values)
        return Listing(records, replies.text_at(call.next, document) or None)

    # Payloads

    def parse(self, payload: bytes) -> Record:
        document, payload = payloads.decoded(payload, parse_exactly, "JSON")
        if envelope := replies.opened(document):
            return self.with_last_logs(Record(self._reader(envelope.asked.model).observation(envelope), payload))
        path = self._description.webhook.id if self._description.webhook else None
        provider_job_id = replies.text_at(path, document)
        if not provider_job_id:
            raise AboutNoJob(f"It has nothing at webhook.id ({path}).")
        if self.traits.webhooks_are_hints:
            return Record(Observation(payloads.checked_id(provider_job_id), "notified", partial=True), payload)
        seen = self._own_reader.observation(Envelope(Asked("", provider_job_id, "status"), document))
        return self.with_last_logs(Record(seen, payload))

    def parse_live(self, payload: bytes) -> Live:
        document = parse_exactly(payload)
        if envelope := replies.opened(document):
            return self._reader(envelope.asked.model).live(envelope.reply, envelope.result)
        return self._own_reader.live(document)

    def redact(self, payload: bytes) -> bytes:
        document = parse_exactly(payload)
        if envelope := replies.opened(document):
            redacted = self._reader(envelope.asked.model).redacted
            return enveloped(envelope.asked, redacted(envelope.reply), redacted(envelope.result))
        payload = msgspec.json.encode(self._own_reader.redacted(document))
        return super().redact(payload) if isinstance(document, dict) else payload

    def files(self, model: str, output: Any) -> list[OutputFile]:
        reader = self._reader(model)
        # Only a place that the settings name gets the key, or a model's text could fetch any file of the account.
        named = [
            replace(it, kind="api") if it.kind == "url" and self._is_api(it.text) else it
            for it in reader.named_files(output)
        ]
        if reader.action.confirm or reader.action.reply.files == ():
            return named  # A write's reply describes an item, so its other links are not files either.
        found, places = super().files(model, output), {file.path for file in named}
        if not named:
            return found  # If the settings name the wrong place, the job fails, and what was paid for is still kept.
        # Elsewhere nothing is fetched, but a link that will expire is still reported.
        return named + [
            replace(it, kind="left") for it in found if it.kind in ("url", "left") and it.path not in places
        ]

    def _is_api(self, url: str) -> bool:
        return url.startswith(f"{self.base_url}/")

    # Webhooks

    async def verify(self, headers: Mapping[bytes, bytes], body: bytes, *, has_token: bool = False) -> None:
        webhook = self._description.webhook
        if self._verifier is None or webhook is None or webhook.scheme == "token":
            return await super().verify(headers, body, has_token=has_token)
        return await self._verifier.verify(headers, body)

    async def prepare_to_verify(self) -> None:
        if self._verifier:
            await self._verifier.keys.refresh()


@contextmanager
def _as_rejection() -> Iterator[None]:
    """Only a create can be refused to its caller. Any other call that cannot be built is a failed call."""
    try:
        yield
    except Refusal as refusal:
        raise Rejected(str(refusal)) from None


def _write_id(item_id: str | None, reference: str) -> str:
    """Combine the item's id with our reference, because many writes can touch one item and each needs its own id."""
    return "@".join(filter(None, (item_id, reference)))


def _with_item_id(write: ProviderJob) -> ProviderJob:
    """Undo `_write_id`. The id is then empty if the provider has not named the item."""
    return replace(write, id=write.id.removesuffix(write.reference).removesuffix("@")) if write.reference else write
