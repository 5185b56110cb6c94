"""Checks that `public_url` leads to a receiver, with a signed probe that the receiver answers and drops."""

from jobrelay.adapters.addresses import PATH
from jobrelay.net.hosts import HostRules
from jobrelay.net.http import CallFailed, GuardedClient, Reply
from jobrelay.net.tokens import PROBE_JOB_ID, WebhookTokens
from jobrelay.operations.doctor.findings import Finding, Findings
from jobrelay.settings import Settings

TIMEOUT_SECONDS = 10
REPLY_BYTES_MAX = 1024 * 1024

# The cause and the fix for each error code that a jobrelay process may answer.
_CAUSES = {
    b'"token_invalid"': ("The receiver there has another secret_key.", "Give every process the same secret_key."),
    b'"provider_unknown"': ("The receiver there lacks this account.", "Give it the same [providers] settings."),
    b'"role_not_here"': ("The process there runs no receiver.", f"Route {PATH} to one that has the role."),
}


async def check_public_url(settings: Settings) -> Findings:
    url = settings.public_url
    if url is None:
        yield Finding("public_url", "warning", "It is not set, so jobs are only polled.", "Set it to get webhooks.")
        return
    if not settings.providers:
        yield Finding("public_url", "skipped", "There is no provider whose webhooks it could take.")
    tokens = WebhookTokens(*settings.secret_keys)
    http = GuardedClient(HostRules.only_host_of(url), TIMEOUT_SECONDS)
    try:
        for name in settings.providers:
            target = f"{url}{PATH}{name}/{tokens.make(name, PROBE_JOB_ID, 1)}"
            reply = await http.call(
                "POST", target, {"Content-Type": "application/json"}, b"{}", bytes_max=REPLY_BYTES_MAX
            )
            if fault := _fault(reply):
                yield Finding("public_url", "failed", f"{url}{PATH}{name}: {fault[0]}", fault[1])
            else:
                yield Finding("public_url", "ok", f"A signed probe reached {url}{PATH}{name}.")
    except CallFailed as error:
        fix = "Start `jobrelay serve`, and check the DNS name, certificate and proxy or tunnel of public_url."
        yield Finding("public_url", "failed", str(error), fix)
    finally:
        await http.close()


def _fault(reply: Reply) -> tuple[str, str] | None:
    if reply.status == 200 and b'"probe"' in reply.body:
        return None
    if 300 <= reply.status < 400:
        # Cut off the rest of the location, which may echo the token.
        place = reply.headers.get("location", "nowhere").partition("?")[0].partition(PATH)[0] or "another path"
        return (
            f"It redirects to {place[:200]}, and a provider may not follow.",
            f"Set public_url to the final address, and let {PATH} pass any login page.",
        )
    known = (cause for code, cause in _CAUSES.items() if code in reply.body)
    other = f"Something other than a receiver answered {reply.status}."
    return next(known, (other, f"Let the proxy or tunnel pass POSTs under {PATH} to `jobrelay serve` unchanged."))
