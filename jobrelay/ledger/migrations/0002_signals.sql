-- Wake-ups for processes behind a pooler, which cannot LISTEN. One row a topic, and worth nothing after a crash.
CREATE UNLOGGED TABLE signals (
    topic text PRIMARY KEY,
    count bigint NOT NULL DEFAULT 1
);
