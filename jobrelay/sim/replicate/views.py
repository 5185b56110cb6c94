"""A prediction as Replicate's API shows it."""

from datetime import UTC, datetime

from jobrelay.sim.faults import Faults
from jobrelay.sim.outputs import TOKENS, build_output
from jobrelay.sim.replicate.prediction import TERMINAL, Prediction

LOG_LINE = "Simulated step done. "


class Views:
    def __init__(self, faults: Faults) -> None:
        self.origin = ""
        self._faults = faults

    def created(self, prediction: Prediction) -> dict[str, object]:
        """The reply to a create, which lacks the keys that only a run fills."""
        url = f"{self.origin}/v1/predictions/{prediction.id}"
        view: dict[str, object] = {
            "id": prediction.id,
            "model": prediction.target.model,
            "version": prediction.target.version,
            "input": prediction.input,
            "logs": "",
            "error": None,
            "status": "starting",
            "source": "api",
            "data_removed": False,
            "created_at": prediction.created_at,
            "urls": {"get": url, "cancel": f"{url}/cancel", "web": f"{self.origin}/p/{prediction.id}"},
        }
        if prediction.target.deployment:
            view["deployment"] = prediction.target.deployment
        if prediction.deadline:
            view["deadline"] = prediction.deadline
        if self._faults.echo_webhook:
            view |= _webhook_echo(prediction)
        return view

    def full(self, prediction: Prediction, status: str | None = None) -> dict[str, object]:
        """The prediction as it is, or as it would be with another status."""
        status = status or prediction.status
        view = self.created(prediction)
        view["status"] = status
        view["output"] = self.output(prediction, status)
        started_at = prediction.started_at or prediction.created_at
        if status not in ("starting", "aborted"):
            size = prediction.script.logs_bytes
            view["started_at"] = started_at
            view["logs"] = (LOG_LINE * (size // len(LOG_LINE) + 1))[:size]
        if status in TERMINAL:
            view["completed_at"] = completed_at = prediction.completed_at or datetime.now(UTC)
            view["metrics"] = {
                "predict_time": (completed_at - started_at).total_seconds(),
                "total_time": (completed_at - prediction.created_at).total_seconds(),
            }
        if status == "failed":
            view["error"] = "The simulated model failed. (E1000)"
        if prediction.data_removed:
            view |= {"data_removed": True, "input": None, "output": None, "logs": ""}
        return view

    def listed(self, prediction: Prediction) -> dict[str, object]:
        view = self.full(prediction)
        view.pop("webhook", None)
        view.pop("webhook_events_filter", None)
        if self._faults.list_has_webhook:
            view |= _webhook_echo(prediction)
        if not self._faults.list_has_input:
            del view["input"]
        return view

    def output(self, prediction: Prediction, status: str) -> object:
        if prediction.has_output(status):
            folder = f"{self.origin}/files/{prediction.id}"
            return build_output(prediction.script, prediction.files(status), lambda n: f"{folder}/out-{n}.png")
        if status == "processing" and prediction.script.shape == "tokens":
            return TOKENS[:2]
        return None


def _webhook_echo(prediction: Prediction) -> dict[str, object]:
    echo = {"webhook": prediction.webhook, "webhook_events_filter": prediction.webhook_events_filter}
    return {key: value for key, value in echo.items() if value is not None}
