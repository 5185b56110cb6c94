-- Logins to the console. A row outlives its session by a day, so that the link which opened it stays spent.
CREATE TABLE console_sessions (
    token_sha256 bytea PRIMARY KEY,
    key_id       text COLLATE "C" NOT NULL REFERENCES api_keys ON DELETE CASCADE,
    link_sha256  bytea CONSTRAINT one_session_per_link UNIQUE,
    expires_at   timestamptz NOT NULL
);
