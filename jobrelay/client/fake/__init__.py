"""jobrelay in memory, for an application's unit tests."""

from jobrelay.client.fake.files import File
from jobrelay.client.fake.jobs import ModelError, Sent
from jobrelay.client.fake.relay import FakeRelay

__all__ = ["FakeRelay", "File", "ModelError", "Sent"]
