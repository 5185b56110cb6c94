"""The file cloud's one slow job."""

from dataclasses import dataclass, field

from jobrelay.sim.file_cloud.bodies import ROOT, NewTransformation
from jobrelay.sim.file_cloud.drive import Drive, new_id
from jobrelay.sim.job import Job


@dataclass(slots=True, kw_only=True, eq=False)
class Transformation(Job):
    id: str = field(default_factory=lambda: new_id("trf"))
    body: NewTransformation
    drive: Drive
    result: dict[str, object] | None = None

    @property
    def file_count(self) -> int:
        return 1

    @property
    def client_ref(self) -> str | None:
        return self.body.client_ref

    def on_end(self) -> None:
        if self.status != "succeeded":
            return
        source, file = self.drive.items[self.body.item_id], self.file(0)
        if self.body.save_as == "version":
            item = self.drive.add_version(file, source, "transformed", self.client_ref)
        else:
            name = f"{self.body.operation}-{source.name}"
            item = self.drive.add_file(file, name, source.parent_id or ROOT, "transformed", self.client_ref)
        self.result = {"item_id": item.id, "version": len(item.versions), "sha256": file.sha256()}

    def view(self, word: str, output_url: str | None) -> dict[str, object]:
        return {
            "id": self.id,
            "status": word,
            "item_id": self.body.item_id,
            "version": self.body.version,
            "operation": self.body.operation,
            "client_ref": self.client_ref,
            "created_at": self.created_at,
            "error": "The simulated transformation failed." if word == "failed" else None,
            "result": self.result if output_url else None,
            "output_url": output_url,
        }
