"""Limits, timings, and what happens to files and callbacks."""

from typing import Annotated, Self

from pydantic import BeforeValidator, Field, SecretStr, model_validator

from jobrelay.settings.fields import (
    MIB,
    Count,
    HostPattern,
    Positive,
    Section,
    Several,
    TopicName,
    TypePattern,
    split_command,
)
from jobrelay.settings.prices import BudgetSettings


class LimitSettings(Section):
    body_bytes_max: Count = 32 * MIB
    json_depth_max: Annotated[int, Field(gt=0, le=200)] = 128
    json_values_max: Count = 2_000_000
    file_bytes_max: Count = 10 * 1024 * MIB
    job_files_max: Count = 1000
    signature_age_seconds_max: Positive = 300
    requests_max: Count = 5000
    buffered_bytes_max: Count = 64 * MIB


class TimingSettings(Section):
    lease_seconds: Annotated[float, Field(ge=1)] = 10
    call_timeout_seconds: Positive = 60
    poll_first_seconds: Positive = 1
    poll_first_with_webhooks_seconds: Positive = 20
    poll_interval_seconds_max: Annotated[float, Field(gt=0, le=900)] = 60
    proof_grace_seconds: Positive = 120
    end_grace_seconds: Positive = 15
    missing_grace_seconds: Positive = 300
    download_retry_seconds: Positive = 3600
    reconcile_seconds: Positive = 60
    copy_stalled_seconds: Positive = 600
    callback_retry_first_seconds: Positive = 5

    @property
    def settle_seconds(self) -> float:
        """How long after its call failed a create may still land at the provider."""
        return self.proof_grace_seconds / 4


class FileSettings(Section):
    allowed_types: Several[TypePattern] | None = None
    scan_command: Annotated[tuple[str, ...], BeforeValidator(split_command)] = ()
    scan_timeout_seconds: Positive = 300
    # A presigned URL lasts twice this, and S3 allows a week.
    ready_link_seconds: Annotated[Count, Field(le=3 * 86_400)] = 3600
    cache_seconds: Annotated[int, Field(ge=0)] = 300


Days = Annotated[Positive, Field(le=36_500)]


class RetentionSettings(Section):
    files_days: Days | None = None
    jobs_days: Days | None = None
    history_days: Days | None = None
    uploads_days: Days | None = None

    @model_validator(mode="after")
    def _keeps_files_as_asked(self) -> Self:
        if self.contents_days and (self.files_days or 0) > self.contents_days:
            raise ValueError("needs a jobs_days of at least its files_days, as files go with their job")
        return self

    @property
    def contents_days(self) -> float | None:
        """When a job is erased. Only an erased job is reduced, so a longer `jobs_days` outlasts `history_days`."""
        return self.jobs_days or self.history_days

    def over(self, usual: "RetentionSettings") -> "RetentionSettings":
        """A tenant's own periods, and the installation's for the rest."""
        return usual.model_copy(update=self.model_dump(exclude_none=True))


class CallbackSettings(Section):
    private_hosts: Several[HostPattern] = ()
    timeout_seconds: Positive = 15


class TenantSettings(Section):
    completions_topic: TopicName | None = None
    callback_url: SecretStr | None = None  # Such a URL often holds a token.
    budget: BudgetSettings | None = None
    user_jobs_in_flight_max: Count | None = None
    retention: RetentionSettings = RetentionSettings()
