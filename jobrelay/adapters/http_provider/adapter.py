"""Makes the calls that an account's settings describe. It has no code for any one provider or verb."""

import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any, cast
from urllib.parse import urlsplit

import msgspec
from msgspec.structs import replace

from jobrelay.adapters import payloads
from jobrelay.adapters.base import Adapter
from jobrelay.adapters.http_provider import replies, templates
from jobrelay.adapters.http_provider.checks import check_account
from jobrelay.adapters.http_provider.replies import Asked
from jobrelay.adapters.http_provider.requests import Request, create_request, hollow_request
from jobrelay.adapters.http_provider.templates import Values
from jobrelay.adapters.http_provider.webhooks import HttpProviderVerifier
from jobrelay.adapters.outputs import OutputFile, find_files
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
from jobrelay.net.hosts import HostRules
from jobrelay.net.http import CallFailed, NotSent, Reply, Upload, same_origin
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.observation import Observation
from jobrelay.schemas.paths import matches
from jobrelay.schemas.states import is_end
from jobrelay.schemas.text import JsonText, parse_exactly
from jobrelay.settings import Settings
from jobrelay.settings.http_provider import Action, Call, ConfirmCall, CreateCall, FindCall, HttpProviderSettings

log = logging.getLogger(__name__)

_MODEL = re.compile(r"\w[\w.:@-]*(/\w[\w.:@-]*)*", re.ASCII)


class HttpProviderAdapter(Adapter):
    def __init__(self, name: str, settings: Settings) -> None:
        section = self._description = cast(HttpProviderSettings, settings.providers[name])
        self.title, self.api_hosts = name, section.api_hosts
        self.traits = Traits(
            asset_hosts=section.file_hosts,
            webhooks="per_job" if section.webhook else None,
            webhooks_are_hints=True,
            has_live=any(action.reply.progress for action in (section, *section.actions.values())),
            keeps_seconds=section.keeps_seconds,
        )
        super().__init__(name, settings)
        header, _, value = section.auth.partition(": ")
        self.key_headers = section.headers | (
            {header: value.replace("{api_key}", self.api_key)} if self.api_key else {}
        )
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

    def _known_action(self, model: str) -> Action:
        """Return the action of an existing job. It may have been removed from the settings since."""
        try:
            return self._action(model)[0]
        except Refusal:
            raise Unreadable(f"{self.name} has no action named {model!r} in the settings.") from None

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
        find = self._known_action(model).find
        return bool(find and find.is_complete)

    def refuses_account(self, status: int, detail: str) -> bool:
        is_named = status < 500 and any(words in detail for words in self._description.account_refusals)
        return is_named or super().refuses_account(status, detail)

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
        if not 200 <= reply.status < 300:
            raise self.failure(reply)
        document = self._document(reply)
        provider_job_id = replies.text_at(action.reply.id, document)
        if action.confirm:
            provider_job_id = _write_id(provider_job_id, order.reference)
        if provider_job_id is None:
            raise CallFailed(f"The reply of {self.name} has nothing at reply.id ({action.reply.id}).")
        if self._contract and (problem := self._contract.problem_with(checked, reply)):
            # The write has happened, so its id is kept. Nothing else is believed until a read fits the document.
            log.warning("%s: %s", self.name, problem)
            document = None
        record = self.record(replies.enveloped(Asked(order.model, provider_job_id, "create"), document))
        url = replies.text_at(action.status.url, document) if action.status else None
        return replace(
            record, observation=replace(record.observation, handle=url if url and self._is_own(url) else None)
        )

    def _is_own(self, url: str) -> bool:
        """Whether the key may be sent to a URL that the provider returned."""
        if same_origin(url, self.base_url):
            return True
        with suppress(NotSent):
            target = self.api.check(url)
            return HostRules(self.api_hosts).allows(target.raw_host.decode()) and target.scheme in (
                "https",
                urlsplit(self.base_url).scheme,
            )
        return False

    # Following

    async def _send(self, call: Call, values: Values, url: str | None = None) -> Reply:
        """Make any call but a create. A reply that breaks the OpenAPI document raises `CallFailed`."""
        try:
            method, path = templates.method_and_path(call, values)
            body = None if call.body is None else msgspec.json.encode(templates.filled(call.body, values))
            request = Request(method, url or path, body, {})
            checked = self._checked(request)
        except Refusal as refusal:
            raise Rejected(str(refusal)) from None
        reply = await self.exchange(*request)
        if self._contract and reply.status < 300 and (problem := self._contract.problem_with(checked, reply)):
            raise CallFailed(problem)
        return reply

    def _checked(self, request: Request) -> Any:
        if self._contract is None:
            return None
        body = request.body if isinstance(request.body, bytes) else None
        checked = self._contract.request(request.method, request.url, self._description.headers | request.headers, body)
        self._contract.check_request(checked)
        return checked

    def _document(self, reply: Reply) -> Any:
        try:
            return replies.document_of(reply.body)
        except Unreadable as error:
            raise (self.unreadable(error) if reply.status < 300 else self.failure(reply)) from None

    async def read(self, job: ProviderJob) -> Record:
        action = self._known_action(job.model)
        if action.status is None:
            return await self._confirm(cast(ConfirmCall, action.confirm), job)
        url = job.handle if job.handle and self._is_own(job.handle) else None
        reply = await self._send(action.status, await templates.job_values(action.status, job), url)
        document = self._document(reply)
        named = replies.text_at(action.reply.id, document)
        # Some providers report a failed job with a 5xx. A gateway's error never names the job.
        is_report = named == job.id and action.state_of(replies.text_at(action.reply.status, document) or "")
        if reply.status >= 300 and not is_report:
            raise self.failure(reply)
        record = self.record(replies.enveloped(Asked(job.model, named or job.id, "status"), document), job)
        return replace(record, input=replies.input_of(action, document))

    async def _confirm(self, call: ConfirmCall, job: ProviderJob) -> Record:
        values = await templates.job_values(call, job)
        reply = await self._send(call, values)
        if reply.status >= 300 and reply.status != 404:
            raise self.failure(reply)
        can_tell = reply.status != 404 and templates.filled(call.match, values)
        items = replies.items_of(call, self._document(reply)) if can_tell else []
        item = next((item for item in items if replies.fits(call, item, values)), None)
        return self.record(
            replies.enveloped(Asked(job.model, _write_id(values.get("id"), job.reference), "confirm"), item)
        )

    async def cancel(self, job: ProviderJob) -> Record | None:
        call = self._known_action(job.model).cancel
        if call is None:
            return await super().cancel(job)
        if call.only_while:
            record = await self.read(job)
            if is_end(record.observation.state):
                return record
            if record.observation.state not in call.only_while:
                raise Rejected(f"It is {record.observation.status}, and a cancel could now destroy its result.")
        reply = await self._send(call, await templates.job_values(call, job))
        if reply.status >= 300:
            raise self.failure(reply)
        return None

    def where_to_find(self, model: str, job_input: JsonText | None) -> str | None:
        call = self._known_action(model).find
        return (
            msgspec.json.encode({"model": model, **templates.input_values(call, job_input)}).decode() if call else None
        )

    async def find(self, where: str, after: datetime, before: datetime, cursor: str | None) -> Listing:
        values = parse_exactly(where) | {"after": after.isoformat(), "before": before.isoformat()}
        action = self._known_action(values["model"])
        call = cast(FindCall, action.find)
        reply = await self._send(call, values | ({"cursor": cursor} if cursor else {}))
        if reply.status >= 300:
            raise self.failure(reply)
        document = self._document(reply)
        return Listing(replies.listed(action, call, document, values), replies.text_at(call.next, document) or None)

    # Payloads

    def parse(self, payload: bytes) -> Record:
        document, payload = payloads.decoded(payload, parse_exactly, "JSON")
        if envelope := replies.opened(document):
            return Record(replies.observation_of(self._known_action(envelope[0].model), *envelope), payload)
        path = self._description.webhook.id if self._description.webhook else None
        if provider_job_id := replies.text_at(path, document):
            return Record(Observation(payloads.checked_id(provider_job_id), "notified", partial=True), payload)
        raise AboutNoJob(f"It has nothing at webhook.id ({path}).")

    def parse_live(self, payload: bytes) -> Live:
        asked, reply = replies.opened(parse_exactly(payload)) or (None, None)
        progress = replies.text_at(self._known_action(asked.model).reply.progress, reply) if asked else None
        return Live(progress=float(progress) if progress and re.fullmatch(r"\d+(\.\d+)?", progress) else None)

    def redact(self, payload: bytes) -> bytes:
        if envelope := replies.opened(parse_exactly(payload)):
            return replies.enveloped(
                envelope[0], replies.without_input(self._known_action(envelope[0].model), envelope[1])
            )
        return super().redact(payload) if payload.lstrip().startswith(b"{") else payload

    def files(self, model: str, output: Any) -> list[OutputFile]:
        """A write's reply describes an item, so its links are not files unless the settings say so."""
        action = self._known_action(model)
        if action.reply.files is None:
            return [] if action.confirm else super().files(model, output)
        places = {place: value for path in action.reply.files for place, value in matches(path, output)}
        named = {file.path: file for at, value in places.items() for file in find_files(value, self.is_file_host, at)}
        # Elsewhere nothing is fetched, but a link that will expire is still reported.
        others = (it for it in super().files(model, output) if it.kind in ("url", "left") and it.path not in named)
        # Only a place that the settings name gets the key, or a model's text could fetch any file of the account.
        return [
            *(replace(it, kind="api") if it.kind == "url" and self._is_api(it.text) else it for it in named.values()),
            *(replace(file, kind="left") for file in others if not action.confirm),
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


def _write_id(item_id: str | None, reference: str) -> str:
    """Combine the item's id with our reference, because many writes can touch one item and each needs its own id."""
    return "@".join(filter(None, (item_id, reference)))
