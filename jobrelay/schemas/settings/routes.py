"""Routes."""

from jobrelay.schemas.settings.fields import (
    Section,
    TopicName,
)


class RouteSettings(Section):
    completions_topic: TopicName | None = None
