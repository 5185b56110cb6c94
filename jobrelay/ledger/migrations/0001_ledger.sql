-- JSON from callers and providers is kept as text: jsonb refuses \u0000 and rewrites numbers.
-- Ids use the C collation, so they sort by time and compare fast.

CREATE TABLE api_keys (
    key_id      text COLLATE "C" PRIMARY KEY,
    key_sha256  bytea NOT NULL UNIQUE,
    tenant      text NOT NULL,
    role        text NOT NULL CONSTRAINT role_known CHECK (role IN ('tenant', 'subscriber', 'operator')),
    created_at  timestamptz NOT NULL DEFAULT now(),
    revoked_at  timestamptz
);

CREATE TABLE jobs (
    job_id           text COLLATE "C" PRIMARY KEY,
    tenant           text COLLATE "C" NOT NULL,
    key_kind         text COLLATE "C" NOT NULL,
    request_key      text COLLATE "C" NOT NULL,
    request_hash     text NOT NULL,
    provider         text COLLATE "C" NOT NULL,
    model            text NOT NULL,
    created_at       timestamptz NOT NULL,
    state            text COLLATE "C" NOT NULL,
    attempt          integer NOT NULL,
    provider_job_id  text,
    provider_status  text,
    source_id        text COLLATE "C",
    source_version   bigint,
    action           text COLLATE "C" NOT NULL,
    superseded       boolean NOT NULL,
    metadata         text NOT NULL,
    retry_of         text COLLATE "C",
    deadline_seconds double precision,
    deadline_at      timestamptz,
    cancel_requested boolean NOT NULL,
    duplicates       integer NOT NULL,
    latch            json,
    output           text,
    error            json,
    finished_at      timestamptz,
    callback_url     text,
    erased_at        timestamptz,
    route            text COLLATE "C",
    shadow_of        text COLLATE "C",
    traceparent      text,
    targets          json,
    after            text COLLATE "C",
    webhook          json,
    CONSTRAINT one_job_per_key UNIQUE (request_key, tenant, key_kind),
    CONSTRAINT state_fits_finish_time CHECK (
        state = ANY (CASE WHEN finished_at IS NULL THEN '{creating,queued,running}'::text[]
                          ELSE '{completed,failed,canceled}'::text[] END)),
    CONSTRAINT error_exactly_when_failed CHECK ((error IS NOT NULL) = (state = 'failed')),
    CONSTRAINT progress_needs_provider_job CHECK (
        provider_job_id IS NOT NULL OR state = ANY ('{creating,failed,canceled}'::text[])),
    CONSTRAINT completed_needs_provider_end CHECK (state <> 'completed' OR latch IS NOT NULL),
    CONSTRAINT output_only_at_end CHECK (output IS NULL OR finished_at IS NOT NULL),
    CONSTRAINT tombstone_is_empty CHECK (
        erased_at IS NULL OR (finished_at IS NOT NULL AND output IS NULL AND metadata = '{}')),
    CONSTRAINT source_has_version CHECK ((source_id IS NULL) = (source_version IS NULL))
) WITH (fillfactor = 70);

CREATE INDEX jobs_by_tenant ON jobs (tenant, job_id);
CREATE INDEX jobs_by_provider ON jobs (provider, job_id);
-- Completed jobs are most of the table, so the primary key finds them as fast.
CREATE INDEX jobs_by_state ON jobs (state, job_id) WHERE state <> 'completed';
CREATE INDEX jobs_by_age ON jobs (finished_at) WHERE finished_at IS NOT NULL AND erased_at IS NULL;
CREATE INDEX jobs_by_source ON jobs (source_id, tenant, action, source_version, job_id)
    WHERE source_id IS NOT NULL;
CREATE INDEX jobs_of_highest_version ON jobs (tenant, source_id, action)
    WHERE source_id IS NOT NULL AND NOT superseded;
CREATE INDEX jobs_by_route ON jobs (route, job_id) WHERE route IS NOT NULL;
CREATE INDEX shadows ON jobs (shadow_of) WHERE shadow_of IS NOT NULL;

-- The payload of a job's creates. It never changes, so it stays out of the rows that do.
CREATE TABLE job_inputs (
    job_id text COLLATE "C" PRIMARY KEY REFERENCES jobs ON DELETE CASCADE,
    input  text NOT NULL
);

CREATE TABLE operations (
    job_id          text COLLATE "C" NOT NULL REFERENCES jobs ON DELETE CASCADE,
    kind            text COLLATE "C" NOT NULL,
    attempt         integer NOT NULL,
    provider        text COLLATE "C" NOT NULL,
    state           text NOT NULL,
    resource_id     text COLLATE "C",
    sent_at         timestamptz,
    uncertain_since timestamptz,
    leads           json NOT NULL,
    borrowed        boolean NOT NULL,
    handle          text,
    PRIMARY KEY (job_id, kind, attempt),
    CONSTRAINT operation_state_known CHECK (
        state = ANY ('{pending,sent,accepted,confirmed,failed,needs_review}'::text[])),
    CONSTRAINT accepted_has_resource CHECK (resource_id IS NOT NULL OR state <> ALL ('{accepted,confirmed}'::text[])),
    CONSTRAINT uncertain_was_sent CHECK (uncertain_since IS NULL OR (sent_at IS NOT NULL AND resource_id IS NULL))
) WITH (fillfactor = 80);

CREATE UNIQUE INDEX one_job_per_provider_job ON operations (resource_id, provider)
    WHERE kind = 'create' AND resource_id IS NOT NULL AND NOT borrowed;
CREATE INDEX uncertain_creates ON operations (provider) WHERE uncertain_since IS NOT NULL;

-- Every schedule and lease. The table is narrow and holds open work only, so it stays small and hot.
CREATE TABLE tasks (
    job_id     text COLLATE "C" NOT NULL REFERENCES jobs ON DELETE CASCADE,
    kind       text COLLATE "C" NOT NULL,
    provider   text COLLATE "C" NOT NULL,
    due_at     timestamptz NOT NULL,
    lane       text COLLATE "C",
    expires_at timestamptz,
    lease_id   text,
    tries      integer NOT NULL,
    last_error text,
    PRIMARY KEY (job_id, kind)
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000);

CREATE INDEX tasks_by_due_time ON tasks (provider, kind, due_at);
CREATE INDEX tasks_by_lane ON tasks (provider, kind, lane, due_at) WHERE lane IS NOT NULL;
CREATE INDEX copies_by_expiry ON tasks (provider, expires_at) WHERE expires_at IS NOT NULL;

CREATE TABLE timeline (
    job_id text COLLATE "C" NOT NULL REFERENCES jobs ON DELETE CASCADE,
    id     bigint GENERATED ALWAYS AS IDENTITY,
    at     timestamptz NOT NULL,
    kind   text NOT NULL,
    state  text COLLATE "C",
    source text NOT NULL,
    detail text NOT NULL,
    PRIMARY KEY (job_id, id),
    CONSTRAINT state_entry_has_state CHECK ((kind = 'state') = (state IS NOT NULL))
);

-- The three ends share one slot, so a job can never record, and so never announce, a second one.
CREATE UNIQUE INDEX each_state_and_one_end_once ON timeline (
    job_id, (CASE WHEN state = ANY ('{completed,failed,canceled}'::text[]) THEN 'end' ELSE state END)
) WHERE state IS NOT NULL;

CREATE TABLE assets (
    asset_id     text COLLATE "C" PRIMARY KEY,
    job_id       text COLLATE "C" REFERENCES jobs ON DELETE CASCADE,
    tenant       text NOT NULL,
    position     integer,
    key          text NOT NULL,
    content_type text NOT NULL,
    size         bigint NOT NULL CONSTRAINT size_not_negative CHECK (size >= 0),
    sha256       text NOT NULL CONSTRAINT sha256_is_whole CHECK (length(sha256) = 64),
    link_epoch   integer NOT NULL,
    upload_key   text,
    uploaded_at  timestamptz,
    CONSTRAINT of_a_job_or_uploaded CHECK ((job_id IS NULL) = (uploaded_at IS NOT NULL))
);

CREATE UNIQUE INDEX one_asset_per_position ON assets (job_id, position) NULLS NOT DISTINCT WHERE job_id IS NOT NULL;
CREATE UNIQUE INDEX one_upload_per_key ON assets (tenant, upload_key) WHERE job_id IS NULL;
CREATE INDEX uploads_by_age ON assets (uploaded_at) WHERE job_id IS NULL;

-- Folders of the store that no asset names: of an upload under way, of one that died, or of an erased one.
CREATE TABLE garbage (
    prefix text PRIMARY KEY,
    due_at timestamptz NOT NULL,
    claims integer NOT NULL DEFAULT 0,
    sweeps integer NOT NULL DEFAULT 0
);

-- The secrets themselves derive from secret_key. A tenant without a row is at its first generation.
CREATE TABLE callback_secrets (
    tenant     text PRIMARY KEY,
    generation integer NOT NULL,
    rotated_at timestamptz NOT NULL
);

-- How many shadows each route has made on its latest day, in UTC.
CREATE TABLE shadow_budgets (
    route text PRIMARY KEY,
    day   date NOT NULL,
    used  integer NOT NULL
);

-- The latest partial output of each running job that someone watches, so that no process shows less than another
-- has. It is never logged or backed up, and a row goes when its job ends.
CREATE UNLOGGED TABLE live_outputs (
    job_id       text COLLATE "C" PRIMARY KEY,
    output_chars integer NOT NULL,
    content      bytea NOT NULL,
    read_at      timestamptz NOT NULL
);

CREATE TABLE log_gaps (
    partition    integer NOT NULL,
    first_offset bigint NOT NULL,
    last_offset  bigint NOT NULL,
    noticed_at   timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (partition, first_offset, last_offset)
);

CREATE TABLE reviews (
    review_id   text COLLATE "C" PRIMARY KEY,
    job_id      text COLLATE "C" NOT NULL REFERENCES jobs ON DELETE CASCADE,
    tenant      text NOT NULL,
    reason      text NOT NULL,
    subject     text NOT NULL,
    attempt     integer NOT NULL,
    detail      text NOT NULL,
    candidates  json NOT NULL,
    recommended text,
    opened_at   timestamptz NOT NULL,
    resolution  json,
    result      json
);

CREATE INDEX reviews_by_job ON reviews (job_id);
CREATE INDEX open_reviews ON reviews (review_id) WHERE resolution IS NULL;

-- Verified events that belong to no job yet. One row per status keeps a job's history and drops repeats.
CREATE TABLE unmatched_events (
    id              bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    provider        text COLLATE "C" NOT NULL,
    provider_job_id text COLLATE "C" NOT NULL,
    provider_status text COLLATE "C" NOT NULL,
    partial         boolean NOT NULL,
    observation     json NOT NULL,
    -- 'foreign' cannot be one of our creates, 'unknown' may be, and 'orphan' names a job that we lack.
    origin          text NOT NULL CONSTRAINT origin_known CHECK (origin IN ('foreign', 'unknown', 'orphan')),
    received_at     timestamptz NOT NULL,
    parked_at       timestamptz NOT NULL DEFAULT now(),
    CONSTRAINT one_row_per_status UNIQUE (provider, provider_job_id, provider_status, partial)
);

CREATE INDEX unmatched_by_age ON unmatched_events (provider, parked_at);

CREATE TABLE dead_letters (
    id              bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    record_sha256   bytea NOT NULL CONSTRAINT one_letter_per_record UNIQUE,
    record          bytea NOT NULL,
    problem         text NOT NULL,
    job_id          text COLLATE "C",
    created_at      timestamptz NOT NULL DEFAULT now()
);

CREATE INDEX dead_letters_by_job ON dead_letters (job_id);

-- A token bucket per account and kind of call. Workers take tokens in blocks, so the row stays cool.
CREATE TABLE rate_limits (
    provider    text NOT NULL,
    calls       text NOT NULL CONSTRAINT calls_known CHECK (calls IN ('create', 'read')),
    tokens      double precision NOT NULL DEFAULT 0,
    counted_at  timestamptz NOT NULL DEFAULT 'epoch',
    -- Set while the provider says no. After held_until, one call probes whether it still does.
    hold_reason text,
    held_until  timestamptz,
    held_since  timestamptz,
    -- Set while an operator has paused the account.
    paused_by   text,
    PRIMARY KEY (provider, calls),
    CONSTRAINT hold_is_whole CHECK (num_nulls(hold_reason, held_until, held_since) IN (0, 3))
) WITH (fillfactor = 20);

-- One row holds the events of one transaction, as MessagePack.
CREATE TABLE outbox (
    id         bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    events     bytea NOT NULL,
    batch      bigint,
    created_at timestamptz NOT NULL DEFAULT now()
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000);

CREATE INDEX outbox_by_batch ON outbox (batch) WHERE batch IS NOT NULL;

-- Rows live for milliseconds, so compressing them is wasted work.
ALTER TABLE outbox ALTER events SET STORAGE EXTERNAL;

CREATE TABLE publisher (
    only_row     boolean PRIMARY KEY DEFAULT true CONSTRAINT one_publisher_row CHECK (only_row),
    ledger_id    text NOT NULL DEFAULT gen_random_uuid()::text,
    sealed       bigint NOT NULL DEFAULT 0,
    sealed_hash  text NOT NULL DEFAULT '',
    retired      bigint NOT NULL DEFAULT 0,
    retired_hash text NOT NULL DEFAULT '',
    holder       text,
    held_until   timestamptz NOT NULL DEFAULT 'epoch',
    halted       text,
    recovering   boolean NOT NULL DEFAULT false,
    CONSTRAINT one_batch_in_flight CHECK (sealed - retired IN (0, 1))
) WITH (fillfactor = 10);

INSERT INTO publisher DEFAULT VALUES;

-- Wake-ups for processes behind a pooler, which cannot LISTEN. One row a topic, and worth nothing after a crash.
CREATE UNLOGGED TABLE signals (
    topic text PRIMARY KEY,
    count bigint NOT NULL DEFAULT 1
);

-- Logins to the console. A row outlives its session by a day, so that the link which opened it stays spent.
CREATE TABLE console_sessions (
    token_sha256 bytea PRIMARY KEY,
    key_id       text COLLATE "C" NOT NULL REFERENCES api_keys ON DELETE CASCADE,
    link_sha256  bytea CONSTRAINT one_session_per_link UNIQUE,
    expires_at   timestamptz NOT NULL
);

-- What a caller said of a file that it uploaded through the facade. It is only ever echoed.
CREATE TABLE file_labels (
    asset_id text COLLATE "C" PRIMARY KEY REFERENCES assets ON DELETE CASCADE,
    name     text NOT NULL,
    metadata text NOT NULL
);

CREATE INDEX uploads_by_tenant ON assets (tenant, asset_id) WHERE job_id IS NULL;
