"""The bodies of the file cloud's writes."""

from typing import Annotated, Any, Literal

import msgspec

Name = Annotated[str, msgspec.Meta(min_length=1, max_length=255)]
Version = Annotated[int, msgspec.Meta(ge=1)]
Role = Literal["viewer", "editor"]
ROOT = "root"


class Rule(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    principal: str
    role: Role


class Write(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    client_ref: Name | None = None


class NewFolder(Write):
    name: Name
    parent_id: str = ROOT


class Upload(Write):
    name: Name | None = None
    parent_id: str = ROOT
    item_id: str | None = None


class Update(Write):
    name: Name | None = None
    description: str | None = None
    access: tuple[Rule, ...] | None = None


class Move(Write):
    parent_id: str


class NewShare(Write):
    version: Version
    role: Role = "viewer"


class NewTransformation(Write):
    item_id: str
    version: Version
    operation: Name
    options: dict[str, Any] = {}
    save_as: Literal["version", "item"] = "version"
    webhook_url: str | None = None
    sim: dict[str, Any] = {}
