-- Every column is nullable: a process of the release before writes NULL into columns that it does not know.

ALTER TABLE jobs
    ADD COLUMN copied     json,
    ADD COLUMN files_lost json,
    ADD COLUMN links_left json,
    ADD COLUMN rule_error text;

ALTER TABLE tasks
    ADD COLUMN failing_since timestamptz,
    ADD COLUMN missing_since timestamptz;

ALTER TABLE assets ADD COLUMN name text;

-- Tenants take turns at the finalizer. A copy that the release before scheduled has no lane.
CREATE INDEX copies_by_lane ON tasks (provider, coalesce(lane, ''), expires_at) WHERE expires_at IS NOT NULL;
