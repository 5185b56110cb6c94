"""Each command that ends by itself, from the start of its process to the exit, whose status is checked."""

import secrets
import shlex
import time
from collections.abc import Iterable

import orjson

from bench.api import Api, job_request, new_key
from bench.calls.api_calls import open_review
from bench.calls.sheet import Sheet
from bench.checks import expect
from bench.load import MODEL
from bench.systems.relay import Relay
from bench.timing import Timing
from jobrelay.schemas.signing import sign, signing_key

_PLAIN = ("--version", "migrate", "keys list", "providers list", "jobs unmatched", "recover", "doctor")
_OVER_ALL_JOBS = ("jobs list --limit 0", "tail --from-start --no-follow", "replay", "replay --apply", "audit")


class Commands:
    def __init__(self, relay: Relay, api: Api, runs: int) -> None:
        self.sheet = Sheet("Command")
        self._relay, self._api, self._runs = relay, api, runs

    def each(self, line: str, size: str = "", values: Iterable[str] | None = None, status: int = 0) -> Timing:
        """Each value in turn replaces the X in `line`."""

        def call(value: str) -> str:
            return self._relay.command(*(value if it == "X" else it for it in shlex.split(line)), status=status)

        return self.sheet.time(line.partition(" --provider")[0], size, call, values or [""] * self._runs)

    def time_over_all_jobs(self, size: str) -> None:
        for line in _OVER_ALL_JOBS:
            self.each(line, size)
        self.each("replay --export events.jsonl", size)

    def time_the_rest(self, file_lines: int, callback_url: str) -> None:
        for line in _PLAIN:
            self.each(line)
        self._jobs(callback_url)
        self._job_files(file_lines)
        self.each("compare", "one target", status=1)
        self._reviews()
        self._dead_letters()
        self.each("providers pause replicate")
        self.each("providers resume replicate")
        self.each("keys create --tenant other")
        keys = map(orjson.loads, self._relay.command("keys", "list", "--json").splitlines())
        self.each("keys revoke X", "", [key["key_id"] for key in keys if key["tenant"] == "other"])

    def _jobs(self, callback_url: str) -> None:
        submit = f"""jobs submit --provider replicate --model {MODEL} --input '{{"hold":true}}' --key X --json"""
        jobs = list(map(orjson.loads, self.each(submit, "one job", [new_key() for _ in range(self._runs)]).results))
        ids = [self._api.once_in(job, "queued")["job_id"] for job in jobs]
        self.each("jobs list", "50 jobs")
        for line in ("jobs show X", "jobs poll X", "jobs cancel X"):
            self.each(line, "", ids)
        for job in jobs:
            self._api.once_in(job, "canceled")
        self.each("jobs retry X", "", ids)
        self.each("erase --yes --job X", "", ids)
        job = self._api.once_in(self._api.submit(job_request(new_key()) | {"callback_url": callback_url}), "completed")
        self.each("jobs resend-callback X", "", [job["job_id"]] * self._runs)

    def _job_files(self, lines: int) -> None:
        files = [self._relay.setting.space.folder / f"jobs-{number}.jsonl" for number in range(self._runs)]
        for file in files:
            keys = (new_key() for _ in range(lines))
            file.write_bytes(b"".join(orjson.dumps(job_request(key) | {"key": key}) + b"\n" for key in keys))
        self.each("jobs submit --wait --file X", f"{lines:,} jobs", list(map(str, files)))

    def _reviews(self) -> None:
        ids = [open_review(self._api) for _ in range(self._runs)]
        self.each("review list")
        self.each("review show X", "", ids)
        self.each("review resolve X --action dismiss --reason benchmark", "", ids)

    def _dead_letters(self) -> None:
        """A signed body that is no prediction becomes one, and stays one when it is retried."""
        body, message_id, now = b'{"not":"a prediction"}', secrets.token_hex(8), str(int(time.time()))
        signature = sign(
            signing_key(self._relay.setting.driver.webhook_secret), message_id.encode(), now.encode(), body
        )
        headers = {"webhook-id": message_id, "webhook-timestamp": now, "webhook-signature": signature.decode()}
        self._api.call("POST", "/webhooks/replicate", body, headers, 202)
        deadline = time.monotonic() + 60
        while not (letters := self._relay.sql("SELECT id FROM dead_letters")) and time.monotonic() < deadline:
            time.sleep(0.05)
        expect("Dead letters", len(letters), 1)
        self.each("dead-letters list")
        self.each("dead-letters show X", "", [str(letters[0][0])] * self._runs)
        self.each("dead-letters retry", status=1)
