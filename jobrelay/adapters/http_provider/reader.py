"""Says what the replies about one action's jobs mean, by its rules and paths. Pure."""

from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import UNSET, Raw
from msgspec.structs import replace

from jobrelay.adapters import payloads
from jobrelay.adapters.http_provider import replies
from jobrelay.adapters.http_provider.replies import Envelope
from jobrelay.adapters.outputs import OutputFile, find_files
from jobrelay.adapters.types import Live, Unreadable
from jobrelay.adapters.verdicts import ReplyParts, is_state, verdict_of
from jobrelay.schemas.observation import Observation
from jobrelay.schemas.paths import matches, select
from jobrelay.schemas.states import State, is_end
from jobrelay.settings.http_provider import Action, HttpProviderSettings
from jobrelay.settings.rules import Rule, Verdict

# The output holds the download call's file under this name.
DOWNLOAD = "download"


class Reader:
    def __init__(self, action: Action, account: HttpProviderSettings, is_file_host: Callable[[str], bool]) -> None:
        self.action = action
        self._paths = action.reply
        self._is_file_host = is_file_host
        self.file_paths = (*(action.reply.files or ()), *([f"$.{DOWNLOAD}"] if action.download else []))
        self._rules = [
            *action.rules,
            *(rule for rule in account.rules if action is not account and not is_state(rule.then)),
            *(Rule(status=listed, then=state) for state, listed in action.states.items() if listed),
            *(Rule(says=(words,), then="hold_account") for words in account.account_refusals if words),
        ]

    def parts_of(self, call: str, http: int, document: Any, provider_job_id: str | None = None) -> ReplyParts:
        said = payloads.error_message(document)
        errors = [error for error in self._errors(document) if said is None or error not in said]
        return ReplyParts(
            http,
            payloads.message(": ".join(filter(None, (said, *errors)))) or "",
            call,
            document,
            payloads.label(replies.text_at(self._paths.status, document)),
            names_job=provider_job_id is not None and replies.text_at(self._paths.id, document) == provider_job_id,
        )

    def verdict(self, parts: ReplyParts) -> Verdict | None:
        return verdict_of(self._rules, parts)

    def _errors(self, document: Any) -> list[str]:
        found = (value for path in self._paths.error for _, value in matches(path, document))
        return list(filter(None, (payloads.error_message(it) or payloads.message(it) for it in found)))

    def quoted(self, document: Any) -> str:
        """The start of a reply, for when no path finds its reason. Its input and logs are left out."""
        copy = replies.document_of(msgspec.json.encode(document))
        return payloads.excerpt(self.redacted(copy)) or "nothing"

    def _state(self, call: str, http: int, document: Any, provider_job_id: str) -> State | None:
        verdict = self.verdict(self.parts_of(call, http, document, provider_job_id))
        if verdict is None or is_state(verdict):
            return verdict
        raise Unreadable(f"A rule reads it as {verdict}. It says: {self.quoted(document)}")

    def observation(self, envelope: Envelope) -> Observation:
        asked, reply = envelope.asked, replies.unembedded(self._paths.embedded_json, envelope.reply)
        seen = Observation(payloads.checked_id(asked.id), "accepted", "queued")
        if asked.call == "confirm" and reply is None:
            return replace(seen, status="unconfirmed", state="running", unconfirmed=True)
        if asked.call == "confirm":
            return self._ended(replace(seen, status="confirmed", state="completed"), envelope, reply)
        if self.action.confirm:
            return replace(seen, partial=True)
        state = self._state(asked.call, asked.http, reply, asked.id)
        status = payloads.label(replies.text_at(self._paths.status, reply)) or state
        if status is None and asked.call == "create":
            return seen
        if status is None:
            raise Unreadable(
                f"It fits no rule, and has nothing at reply.status ({self._paths.status}). "
                f"It says: {self.quoted(reply)}"
            )
        holder = reply
        if asked.result_http:
            holder = replies.unembedded(self._paths.embedded_json, envelope.result)
            state = self._state("result", asked.result_http, holder, asked.id) or state
        seen = replace(seen, status=status, state=state)
        return self._ended(seen, envelope, holder) if is_end(state) else seen

    def _ended(self, seen: Observation, envelope: Envelope, holder: Any) -> Observation:
        """`holder` is the reply that has the output: that of the result call, if there is one."""
        asked, paths = envelope.asked, self._paths
        output = select(paths.output, holder)
        output = None if output is UNSET else output
        if asked.download:
            output = (output if isinstance(output, dict) else {"output": output}) | {DOWNLOAD: asked.download}
        has_files = bool(self.named_files(output))
        error = ": ".join(self._errors(holder) or self._errors(envelope.reply))
        if seen.state == "completed":
            lacks_files = bool(self.file_paths) and not has_files
            if asked.call in ("create", "cancel") and (lacks_files or output is None or self.action.result):
                return replace(seen, state="running", partial=True)  # Only a status read can tell what it made.
            if lacks_files:
                seen = replace(seen, state="failed", is_empty_success=True)
                lack = (
                    f"The provider reports {seen.status}, but reply.files ({', '.join(self.file_paths)}) finds no file"
                )
                error = f"{lack}: {error or self.quoted(holder)}"
            elif output is None and error:
                seen = replace(seen, state="failed", is_empty_success=True)
        elif paths.output == "$" and not has_files:
            output = None  # The whole reply is the output only where there is a result.
        if seen.state == "failed" and not error:
            error = f"The provider reports {seen.status}: {self.quoted(holder)}"
        usage = replies.usage_at(paths.usage, envelope.reply) | replies.usage_at(paths.usage, envelope.result)
        return replace(
            seen,
            output=replies.json_of(output),
            partial=seen.state == "completed" and output is None and self.action.status is not None,
            error=payloads.message(error) if seen.state == "failed" else None,
            metrics=payloads.metrics_text(Raw(msgspec.json.encode(usage))),
            cost=replies.amount_at(paths.cost, holder) or replies.amount_at(paths.cost, envelope.reply),
        )

    def named_files(self, output: Any) -> list[OutputFile]:
        places = {place: value for path in self.file_paths for place, value in matches(path, output)}
        found = {file.path: file for at, value in places.items() for file in find_files(value, self._is_file_host, at)}
        return [file for file in found.values() if file.kind != "left"]

    def live(self, reply: Any, result: Any = None) -> Live:
        reply = replies.unembedded(self._paths.embedded_json, reply)
        lines = replies.texts_at(self._paths.logs, reply) or replies.texts_at(self._paths.logs, result)
        progress = replies.amount_at(self._paths.progress, reply)
        return Live(
            logs="\n".join(lines) or None,
            progress=float(progress) / self._paths.progress_max if progress else None,
        )

    def redacted(self, document: Any) -> Any:
        document = replies.unembedded(self._paths.embedded_json, document)
        return replies.without([self._paths.input, *self._paths.logs], document)
