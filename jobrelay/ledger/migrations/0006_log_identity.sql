-- Part of the name of the processor's consumer group. A recovery from a loss in Kafka chooses a new one, so that no
-- offset from before the loss can count, whoever commits it.
ALTER TABLE publisher ADD COLUMN generation text;

-- Kafka's id for each of our topics. A topic that is deleted and made again has another.
CREATE TABLE topics (
    name     text PRIMARY KEY,
    topic_id text NOT NULL,
    lost_at  timestamptz  -- Events that were published before this may be missing from it.
);

-- Completions that wait outside the outbox, so that their topic holds up no other.
CREATE TABLE waiting_completions (
    id          bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    job_id      text COLLATE "C" NOT NULL UNIQUE,
    topic       text COLLATE "C" NOT NULL,
    finished_at timestamptz NOT NULL,
    in_doubt    boolean NOT NULL,  -- Kafka may have it already, so the publisher looks before it sends it.
    since       timestamptz NOT NULL DEFAULT now()
);

CREATE INDEX waiting_in_order ON waiting_completions (topic, finished_at, job_id);
CREATE INDEX waiting_in_doubt ON waiting_completions (topic, finished_at) WHERE in_doubt;
