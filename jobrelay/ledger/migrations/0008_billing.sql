ALTER TABLE jobs
    ADD COLUMN "user"    text COLLATE "C",
    ADD COLUMN "group"   text COLLATE "C",
    ADD COLUMN priority  integer,
    ADD COLUMN billing   json,
    ADD COLUMN after_all json;

CREATE INDEX jobs_by_user ON jobs ("user", tenant, job_id) WHERE "user" IS NOT NULL;
CREATE INDEX jobs_by_group ON jobs ("group", tenant, job_id) WHERE "group" IS NOT NULL;
CREATE INDEX open_jobs_by_group ON jobs ("group", tenant) WHERE "group" IS NOT NULL AND finished_at IS NULL;

ALTER TABLE assets ADD COLUMN "user" text COLLATE "C";

CREATE INDEX uploads_by_user ON assets ("user", tenant) WHERE "user" IS NOT NULL;

ALTER TABLE tasks
    ADD COLUMN priority integer,
    ADD COLUMN owner    text COLLATE "C";

CREATE INDEX submits_by_priority ON tasks (provider, lane, coalesce(priority, 0) DESC, due_at) WHERE kind = 'submit';
CREATE INDEX tasks_by_owner ON tasks (owner, kind) WHERE owner IS NOT NULL;
CREATE INDEX parked_by_owner ON tasks (owner, coalesce(priority, 0) DESC, due_at) WHERE kind = 'after' AND lane = 'parked';

-- What each transaction added to the totals. Writers only insert here, so no two of them wait for one row.
-- An empty user or route means none.
CREATE TABLE usage_changes (
    day          date NOT NULL,
    tenant       text COLLATE "C" NOT NULL,
    "user"       text COLLATE "C" NOT NULL,
    provider     text COLLATE "C" NOT NULL,
    model        text COLLATE "C" NOT NULL,
    route        text COLLATE "C" NOT NULL,
    jobs         bigint NOT NULL,
    failed       bigint NOT NULL,
    canceled     bigint NOT NULL,
    shadows      bigint NOT NULL,
    unpriced     bigint NOT NULL,
    seconds      double precision NOT NULL,
    cost         numeric NOT NULL,
    shadow_cost  numeric NOT NULL,
    late_cost    numeric NOT NULL,
    held         numeric NOT NULL,
    account_held numeric NOT NULL,
    seconds_max  double precision NOT NULL,
    job_ids      text[] NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000);

CREATE INDEX usage_changes_by_owner ON usage_changes (tenant, "user");

-- The changes, summed four ways: by day and by month, each with and without users.
CREATE TABLE usage_totals (is_per_user boolean NOT NULL, is_month boolean NOT NULL, LIKE usage_changes)
WITH (fillfactor = 80);

ALTER TABLE usage_totals
    DROP COLUMN job_ids,
    ADD CONSTRAINT one_total PRIMARY KEY (is_per_user, is_month, tenant, "user", day, provider, model, route);

CREATE INDEX usage_totals_by_day ON usage_totals (is_per_user, is_month, day);

-- The jobs that had ended, or changed after their end, by each moment. Rows commit in the order of `at`.
CREATE TABLE exports (
    at      timestamptz NOT NULL,
    tenant  text COLLATE "C" NOT NULL,
    job_ids text[] COLLATE "C" NOT NULL,
    PRIMARY KEY (at, tenant)
);

CREATE INDEX exports_by_tenant ON exports (tenant, at);

CREATE TABLE budgets (
    tenant text COLLATE "C" NOT NULL,
    "user" text COLLATE "C" NOT NULL,
    amount numeric NOT NULL CONSTRAINT amount_not_negative CHECK (amount >= 0),
    period text NOT NULL CONSTRAINT period_known CHECK (period IN ('day', 'month', 'total')),
    PRIMARY KEY (tenant, "user")
);

-- An open group is only a name on its jobs. It gets a row when it is closed.
CREATE TABLE groups (
    key              text COLLATE "C" PRIMARY KEY,
    tenant           text COLLATE "C" NOT NULL,
    name             text COLLATE "C" NOT NULL,
    closed_at        timestamptz NOT NULL,
    ended_at         timestamptz,
    event            text,
    callback_url     text,
    callback_due_at  timestamptz,
    callback_tries   integer NOT NULL DEFAULT 0,
    callback_outcome text,
    CONSTRAINT event_exactly_at_end CHECK ((event IS NULL) = (ended_at IS NULL))
);

CREATE INDEX groups_to_end ON groups (key) WHERE ended_at IS NULL;
CREATE INDEX groups_to_notify ON groups (callback_due_at) WHERE callback_due_at IS NOT NULL;
