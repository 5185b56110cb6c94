-- The upload tokens that have made their one upload. The upload's own row cannot say so, because erasure deletes it.
CREATE TABLE spent_tokens (
    token_id text PRIMARY KEY,
    spent_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX spent_tokens_by_age ON spent_tokens (spent_at);
