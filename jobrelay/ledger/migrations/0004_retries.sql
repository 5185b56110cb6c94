-- The facade's recent creates that came without a key: the key that each was given, and whether it was answered.
CREATE TABLE keyless_creates (
    request_key text COLLATE "C" PRIMARY KEY,
    tenant      text COLLATE "C" NOT NULL,
    fingerprint text COLLATE "C" NOT NULL,
    -- The latest request to use the key, the process that has it, and how many tries its sender says came before.
    request_id  text COLLATE "C" NOT NULL,
    process_id  text COLLATE "C" NOT NULL,
    retries     integer NOT NULL,
    state       text COLLATE "C" NOT NULL CONSTRAINT keyless_state_known CHECK (state IN ('open', 'left', 'answered')),
    begun_at    timestamptz NOT NULL,
    changed_at  timestamptz NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000);

CREATE INDEX keyless_by_fingerprint ON keyless_creates (fingerprint, state, changed_at);
CREATE INDEX keyless_by_age ON keyless_creates (changed_at);

-- Up to `reported_at`, a process has recorded how each of its keyless creates ended.
CREATE TABLE keyless_reports (
    process_id  text COLLATE "C" PRIMARY KEY,
    reported_at timestamptz NOT NULL
) WITH (fillfactor = 20);
