"""Folders, files, their versions and shares, and the history of every write. Nothing here is idempotent."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Literal
from uuid import uuid4

from jobrelay.sim.file_cloud.bodies import ROOT, Move, NewFolder, NewShare, Role, Rule, Update
from jobrelay.sim.files import File
from jobrelay.sim.png import Png
from jobrelay.sim.refusal import Refusal, invalid

SAMPLE = "sample"


def new_id(prefix: str) -> str:
    return f"{prefix}_{uuid4().hex[:16]}"


@dataclass(slots=True, kw_only=True)
class Record:
    id: str
    client_ref: str | None = None
    created_at: datetime = field(default_factory=lambda: datetime.now(UTC))


@dataclass(slots=True, kw_only=True)
class Item(Record):
    type: Literal["file", "folder"]
    name: str
    parent_id: str | None
    description: str = ""
    access: tuple[Rule, ...] = (Rule("owner", "editor"),)
    trashed: bool = False
    versions: list[File] = field(default_factory=list)

    def version(self, number: int) -> File:
        if not 1 <= number <= len(self.versions):
            raise Refusal(404, f"Item {self.id} has no version {number}.")
        return self.versions[number - 1]

    def view(self) -> dict[str, object]:
        shown = ("id", "type", "name", "parent_id", "description", "access", "trashed", "client_ref", "created_at")
        view = {name: getattr(self, name) for name in shown}
        if self.versions:
            view |= {
                "version": len(self.versions),
                "size": self.versions[-1].size,
                "sha256": self.versions[-1].sha256(),
            }
        return view


@dataclass(slots=True, kw_only=True)
class Share(Record):
    item_id: str
    version: int
    role: Role
    url: str


@dataclass(slots=True, kw_only=True)
class Change(Record):
    action: str
    item_id: str
    # This is the item as the write left it.
    item: dict[str, object]


class Drive:
    def __init__(self, announce: Callable[[Change], object]) -> None:
        seeded = (
            Item(id=ROOT, type="folder", name="Root", parent_id=None),
            Item(id=SAMPLE, type="file", name="sample.png", parent_id=None, versions=[Png(SAMPLE, 1024)]),
        )
        self.items = {item.id: item for item in seeded}
        self.shares: dict[str, Share] = {}
        self.history: list[Change] = []
        self._announce = announce

    def find(self, id: str) -> Item:
        if id not in self.items:
            raise Refusal(404, f"There is no item {id}.")
        return self.items[id]

    def writable(self, id: str, type: str | None = None) -> Item:
        item = self.find(id)
        if item.trashed:
            raise Refusal(409, f"Item {id} is in the trash.")
        if type not in (None, item.type):
            raise invalid("id", f"Item {id} is not a {type}.")
        return item

    def create_folder(self, body: NewFolder) -> Item:
        parent = self.writable(body.parent_id, "folder")
        folder = Item(id=new_id("fld"), type="folder", name=body.name, parent_id=parent.id, client_ref=body.client_ref)
        return self._record("created", folder, body.client_ref)

    def add_file(self, file: File, name: str, parent_id: str, action: str, client_ref: str | None) -> Item:
        item = Item(id=new_id("itm"), type="file", name=name, parent_id=parent_id, client_ref=client_ref)
        return self.add_version(file, item, action, client_ref)

    def add_version(self, file: File, item: Item, action: str, client_ref: str | None) -> Item:
        item.versions.append(file)
        return self._record(action, item, client_ref)

    def update(self, id: str, body: Update) -> Item:
        item = self.writable(id)
        for name in ("name", "description", "access"):
            if (value := getattr(body, name)) is not None:
                setattr(item, name, value)
        return self._record("updated", item, body.client_ref)

    def move(self, id: str, body: Move) -> Item:
        item = self.writable(id)
        above: str | None = self.writable(body.parent_id, "folder").id
        while above:
            if above == id:
                raise invalid("parent_id", "A folder cannot move into itself.")
            above = self.items[above].parent_id
        item.parent_id = body.parent_id
        return self._record("moved", item, body.client_ref)

    def trash(self, id: str, client_ref: str | None) -> None:
        if id == ROOT:
            raise invalid("id", "The root cannot be trashed.")
        item = self.writable(id)
        item.trashed = True
        self._record("trashed", item, client_ref)

    def share(self, id: str, body: NewShare, origin: str) -> Share:
        item = self.writable(id, "file")
        item.version(body.version)
        share_id = new_id("shr")
        url = f"{origin}/s/{share_id}"
        share = Share(
            id=share_id, item_id=id, version=body.version, role=body.role, url=url, client_ref=body.client_ref
        )
        self.shares[share_id] = share
        self._record("shared", item, body.client_ref)
        return share

    def _record(self, action: str, item: Item, client_ref: str | None) -> Item:
        self.items[item.id] = item
        change = Change(id=new_id("chg"), action=action, item_id=item.id, item=item.view(), client_ref=client_ref)
        self.history.append(change)
        self._announce(change)
        return item
