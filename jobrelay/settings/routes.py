"""Routes: a stable name for work that several providers can do."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, TypeAdapter, ValidationError, model_validator

from jobrelay.schemas.paths import checked_path, is_path
from jobrelay.schemas.states import IfUncertain
from jobrelay.settings.fields import Count, Name, Number, Section, Several, TopicName, shaped

RouteName = Annotated[str, shaped(r"[!-~]{1,255}", "up to 255 ASCII characters, with no spaces")]
_SWITCH = TypeAdapter(bool)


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


def _as_targets(given: object) -> object:
    """Make a list of the targets, which variables give by number and single brackets give as one table."""
    if not isinstance(given, dict):
        return given
    return [given[number] for number in sorted(given, key=int)] if all(map(str.isdecimal, given)) else [given]


class MappedSettings(Section):
    provider: Name
    model: Annotated[str, Field(min_length=1, max_length=255)]
    input: Annotated[dict[str, JsonValue], AfterValidator(_with_valid_paths)] | None = None
    drop: Several[str] = ()
    output: Annotated[JsonValue, AfterValidator(_reading_something)] = None


class TargetSettings(MappedSettings):
    weight: Annotated[Number, Field(ge=0, le=1e9)] = 1
    fallback: bool = False

    @model_validator(mode="before")
    @classmethod
    def _fallback_only_unless_weighted(cls, given: Any) -> Any:
        with suppress(ValidationError):  # The field's own validation reports a bad value.
            if isinstance(given, dict) and _SWITCH.validate_python(given.get("fallback", False)):
                return {"weight": 0} | given
        return given


class ShadowSettings(MappedSettings):
    share: Annotated[Number, Field(ge=0, le=1)]
    jobs_per_day_max: Count


class RouteSettings(Section):
    targets: Annotated[tuple[TargetSettings, ...], BeforeValidator(_as_targets)]
    shadow: ShadowSettings | None = None
    if_uncertain: IfUncertain | None = None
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
