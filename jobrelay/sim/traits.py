"""What a provider can do, so that one test suite knows what to ask of each."""

from dataclasses import dataclass
from typing import Literal

# webhook: a delivery leads to the job. input: a listing shows its time and input.
# reference: a listing shows a mark that the caller gave it. own_id: the caller chose its id.
Trace = Literal["webhook", "input", "reference", "own_id"]


@dataclass(frozen=True, kw_only=True)
class Traits:
    has_webhooks: bool = False
    signs_webhooks: bool = False
    # Webhooks also come before the job's end.
    progress_webhooks: bool = False
    # Webhooks go to the simulator's `webhook_url`, since a create cannot name one.
    account_webhooks: bool = False
    # A webhook only names its job, so the receiver has to read the status.
    thin_webhooks: bool = False
    can_read: bool = True
    # A job can be read by its id alone, without anything else that its create answered.
    reads_by_id: bool = True
    can_cancel: bool = False
    # A cancel that comes after the end deletes the job and its files.
    cancel_deletes: bool = False
    # An unscripted job's files are in its result, with no download.
    inline_files: bool = False
    # Files that are not inline come from the API, for the key, and have no public link.
    keyed_files: bool = False
    # The provider lays the output out, so a script's `shape` does nothing.
    fixed_output: bool = False
    # A job makes one file, whatever its script asks for.
    one_file: bool = False
    # A job makes no file at all.
    no_files: bool = False
    # A job's body has a word for its status. Some only say that they are done.
    names_statuses: bool = True
    lost_create_found_by: tuple[Trace, ...] = ()
