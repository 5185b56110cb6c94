-- What a parked event's webhook URL said of its job, and whether a webhook or a poll brought it.
ALTER TABLE unmatched_events ADD COLUMN adoption json, ADD COLUMN source text;

-- How far each account's list has been searched for jobs whose webhooks were lost.
CREATE TABLE list_positions (
    provider     text COLLATE "C" PRIMARY KEY,
    listed_until timestamptz NOT NULL,
    due_at       timestamptz NOT NULL
);

-- Webhooks that `forward_url` has not yet taken.
CREATE TABLE forwards (
    id         bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    provider   text COLLATE "C" NOT NULL,
    -- The provider's job id, or the digest for a webhook that names none.
    subject    text COLLATE "C" NOT NULL,
    digest     text COLLATE "C" NOT NULL,
    is_final   boolean NOT NULL,
    -- NULL if it is in the store.
    sealed     text,
    tries      integer NOT NULL DEFAULT 0,
    created_at timestamptz NOT NULL DEFAULT now(),
    due_at     timestamptz NOT NULL DEFAULT now(),
    CONSTRAINT one_forward_per_body UNIQUE (provider, subject, digest)
);

CREATE INDEX forwards_due ON forwards (provider, due_at);
CREATE INDEX forwards_by_age ON forwards (created_at);
