"""A prediction or training as Replicate's API shows it."""

from jobrelay.sim.replicate.prediction import TERMINAL, Prediction

ERROR = "The simulated model failed. (E1000)"


def created(prediction: Prediction, origin: str, with_webhook: bool) -> dict[str, object]:
    """The reply to a create, which lacks the keys that only a run fills."""
    url = f"{origin}/v1/{prediction.collection}/{prediction.id}"
    urls = {"get": url, "cancel": f"{url}/cancel", "web": f"{origin}/p/{prediction.id}"}
    if prediction.streams:
        urls["stream"] = f"{origin}/v1/streams/{prediction.id}"
    optional: dict[str, object] = {
        "deployment": prediction.deployment,
        "destination": prediction.destination,
        "deadline": prediction.deadline,
    }
    if with_webhook:
        optional |= {"webhook": prediction.webhook, "webhook_events_filter": prediction.webhook_events_filter}
    return {
        "id": prediction.id,
        "model": prediction.model,
        "version": prediction.version,
        "input": prediction.input,
        "logs": "",
        "error": None,
        "status": "starting",
        "source": "api",
        "data_removed": False,
        "created_at": prediction.created_at,
        "urls": urls,
        **{key: value for key, value in optional.items() if value is not None},
        **prediction.script.extra,
    }


def altered(job_input: dict[str, object]) -> dict[str, object]:
    """The input with a default added, files cut short and secrets redacted."""

    def shown(name: str, value: object) -> object:
        if name.endswith(("_token", "_key")):
            return "[REDACTED]"
        return f"{value.partition(',')[0]},..." if isinstance(value, str) and value.startswith("data:") else value

    return {"num_outputs": 1} | {name: shown(name, value) for name, value in job_input.items()}


def run(prediction: Prediction, status: str, output: object) -> dict[str, object]:
    """The keys that a run fills."""
    view: dict[str, object] = {"status": status, "output": output}
    if status not in ("starting", "aborted"):
        view |= {"started_at": prediction.started_at or prediction.created_at, "logs": prediction.logs}
    if status in TERMINAL:
        view["completed_at"] = completed_at = prediction.completed_at or prediction.now()
        view["metrics"] = {
            "predict_time": prediction.seconds_run,
            "total_time": (completed_at - prediction.created_at).total_seconds(),
            **({"output_token_count": prediction.steps} if prediction.script.tokens else {}),
            **prediction.script.metrics,
        }
    if status == "failed":
        view["error"] = ERROR
    if prediction.data_removed:
        view |= {"data_removed": True, "input": None, "output": None, "logs": ""}
    return view
