ALTER TABLE jobs
    ADD COLUMN if_uncertain        text,
    ADD COLUMN quota               text,
    ADD COLUMN cancel_requested_at timestamptz;

ALTER TABLE operations ADD COLUMN doubt text;

-- Set while the hold is the circuit breaker's, rather than one that the provider asked for.
ALTER TABLE rate_limits ADD COLUMN is_outage boolean;

-- A provider that limits each model or endpoint by itself has refused this one. The account's others go on.
CREATE TABLE quota_holds (
    provider    text COLLATE "C" NOT NULL,
    quota       text COLLATE "C" NOT NULL,
    hold_reason text NOT NULL,
    held_since  timestamptz NOT NULL,
    held_until  timestamptz NOT NULL,
    PRIMARY KEY (provider, quota)
);
