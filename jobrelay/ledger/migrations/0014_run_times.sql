ALTER TABLE jobs
    ADD COLUMN awaited_until timestamptz,
    ADD COLUMN run_seconds   float8;

ALTER TABLE tasks
    ADD COLUMN read_at    timestamptz,
    ADD COLUMN open_at    timestamptz,
    ADD COLUMN is_awaited boolean;
CREATE INDEX awaited_polls ON tasks (provider, due_at) WHERE kind = 'poll' AND is_awaited;

-- A sample of each model's recent run times. Deleting a row only makes the model new again.
CREATE TABLE run_times (
    provider    text COLLATE "C" NOT NULL,
    model       text COLLATE "C" NOT NULL,
    seconds     float8[] NOT NULL,
    recent_jobs float8 NOT NULL,
    learned_at  timestamptz NOT NULL,
    PRIMARY KEY (provider, model)
);
CREATE INDEX run_times_by_age ON run_times (learned_at);

-- When the last survey was, and how many polled and awaited jobs it counted for each account.
CREATE TABLE survey (
    only_row    boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    surveyed_at timestamptz NOT NULL DEFAULT now(),
    counts      json
);
INSERT INTO survey DEFAULT VALUES;
