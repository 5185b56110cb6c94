ALTER TABLE api_keys
    ADD COLUMN name         text,
    ADD COLUMN expires_at   timestamptz,
    ADD COLUMN last_used_at timestamptz;

-- Who did what. Rows are only added, and refer to no other table, so that no erasure reaches them.
CREATE TABLE actions (
    id      bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    at      timestamptz NOT NULL DEFAULT now(),
    action  text COLLATE "C" NOT NULL,
    via     text NOT NULL,
    actor   text,
    key_id  text COLLATE "C",
    tenant  text,
    subject text COLLATE "C",
    count   integer,
    details jsonb NOT NULL
);

CREATE INDEX actions_by_subject ON actions (subject, id);
CREATE INDEX actions_by_name ON actions (action, id);
