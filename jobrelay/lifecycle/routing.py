"""Which target of a route a job gets, and its input and output in that target's shape."""

import hashlib
import math
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import UNSET

from jobrelay.schemas.names import new_id
from jobrelay.schemas.paths import is_path, is_singular, matches, select
from jobrelay.schemas.records import JobRow, Target
from jobrelay.schemas.text import JsonText, parse_exactly
from jobrelay.settings.routes import MappedSettings, RouteSettings, TargetSettings, paths_in


def draw(*words: str) -> float:
    """Between 0 and 1, and always the same for the same words."""
    return (int.from_bytes(hashlib.sha256(msgspec.json.encode(words)).digest()[:6]) + 0.5) / 2**48


def choose_targets(targets: list[TargetSettings], tenant: str, key: str) -> tuple[Target, ...]:
    """The key's own target, then the fallbacks. Raising a weight moves keys to that target, and no others."""
    weighted = [target for target in targets if target.weight]
    if not weighted:
        return ()
    first = min(weighted, key=lambda it: -math.log(draw(tenant, key, it.provider, it.model)) / it.weight)
    return tuple(map(as_target, (first, *(it for it in targets if it.fallback and it is not first))))


def shadow_for(row: JobRow, route: RouteSettings, shadow_safe: bool | None) -> JobRow | None:
    """None also for a job that is superseded from the start: its input is not sent until a person says so."""
    shadow, is_safe = route.shadow, route.shadow_safe if shadow_safe is None else shadow_safe
    if shadow is None or not is_safe or row.after or row.after_all or row.superseded:
        return None
    is_same_target = (shadow.provider, shadow.model) == (row.provider, row.model)
    if is_same_target or draw("shadow", row.tenant, row.request_key) >= shadow.share:
        return None
    return JobRow(
        job_id=new_id("job"),
        tenant=row.tenant,
        key_kind="shadow",
        request_key=f"shadow:{row.job_id}",
        request_hash=row.request_hash,
        provider=shadow.provider,
        model=shadow.model,
        created_at=row.created_at,
        deadline_seconds=row.deadline_seconds,
        if_uncertain="fail",
        route=row.route,
        shadow_of=row.job_id,
        user=row.user,
        targets=(as_target(shadow),),
    )


def targets_of(row: JobRow) -> tuple[Target, ...]:
    """A job without a route has one target: its own provider and model."""
    return row.targets or (Target(row.provider, row.model),)


def as_target(mapped: MappedSettings) -> Target:
    job_input, output = (msgspec.json.encode(it).decode() if it else None for it in (mapped.input, mapped.output))
    return Target(mapped.provider, mapped.model, job_input, mapped.drop, output)


def mapped_input(target: Target, job_input: JsonText) -> JsonText:
    """A field that the mapping does not name passes unchanged, so that none is lost unasked."""
    if target.input is None and not target.drop:
        return job_input
    fields, template = parse_exactly(job_input), parse_exactly(target.input or "{}")
    left_out = {*target.drop, *_renamed(template, fields)}
    kept = {name: value for name, value in fields.items() if name not in left_out}
    return msgspec.json.encode(kept | _filled(template, fields)).decode()


def _renamed(template: Any, fields: dict[str, Any]) -> Iterator[str | int]:
    for path in filter(is_singular, paths_in(template)):
        yield from (place[0] for place, _ in matches(path, fields) if len(place) == 1)


def mapped_output(targets: tuple[Target, ...] | None, output: Any) -> Any:
    """UNSET for an output in which the mapping finds nothing."""
    if not targets or targets[0].output is None:
        return output
    template = parse_exactly(targets[0].output)
    return _filled(template, output) if any(matches(path, output) for path in paths_in(template)) else UNSET


def _filled(template: Any, document: Any) -> Any:
    if isinstance(template, dict):
        return {name: value for name, part in template.items() if (value := _filled(part, document)) is not UNSET}
    if isinstance(template, list):
        return [value for part in template if (value := _filled(part, document)) is not UNSET]
    return select(template, document) if is_path(template) else template
