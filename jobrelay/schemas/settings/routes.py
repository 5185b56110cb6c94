"""Routes: a stable name for work that several providers can do."""

from collections.abc import Iterator
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, JsonValue, model_validator

from jobrelay.schemas.paths import checked_path, is_path
from jobrelay.schemas.settings.fields import Count, Name, Section, Several, TopicName, shaped

RouteName = Annotated[str, shaped(r"[!-~]{1,255}", "up to 255 ASCII characters, with no spaces")]


def paths_in(template: Any) -> Iterator[str]:
    if isinstance(template, dict | list):
        for part in template.values() if isinstance(template, dict) else template:
            yield from paths_in(part)
    elif is_path(template):
        yield template


def _with_valid_paths(template: JsonValue) -> JsonValue:
    for path in paths_in(template):
        checked_path(path)
    return template


def _reading_something(template: JsonValue) -> JsonValue:
    if not any(paths_in(template)):
        raise ValueError("must hold a JSONPath such as $.images[*].url")
    return _with_valid_paths(template)


class MappedSettings(Section):
    provider: Name
    model: Annotated[str, Field(min_length=1, max_length=255)]
    input: Annotated[dict[str, JsonValue], AfterValidator(_with_valid_paths)] | None = None
    drop: Several[str] = ()
    output: Annotated[JsonValue, AfterValidator(_reading_something)] = None


class TargetSettings(MappedSettings):
    weight: Annotated[float, Field(ge=0, le=1e9)] = 1
    fallback: bool = False

    @model_validator(mode="before")
    @classmethod
    def _fallback_only_unless_weighted(cls, given: Any) -> Any:
        return {"weight": 0} | given if isinstance(given, dict) and given.get("fallback") is True else given


class ShadowSettings(MappedSettings):
    share: Annotated[float, Field(ge=0, le=1)]
    jobs_per_day_max: Count


class RouteSettings(Section):
    targets: tuple[TargetSettings, ...]
    shadow: ShadowSettings | None = None
    shadow_safe: bool = False
    completions_topic: TopicName | None = None

    @model_validator(mode="after")
    def _leads_somewhere(self) -> Self:
        if not any(target.weight for target in self.targets):
            raise ValueError("needs a target with a weight above 0")
        if len({(target.provider, target.model) for target in self.targets}) < len(self.targets):
            raise ValueError("names the same provider and model in two targets")
        return self

    @property
    def destinations(self) -> tuple[MappedSettings, ...]:
        return (*self.targets, self.shadow) if self.shadow else self.targets
