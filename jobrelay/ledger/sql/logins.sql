-- name: start_console_session
WITH swept AS (DELETE FROM console_sessions WHERE expires_at < now() - interval '1 day')
INSERT INTO console_sessions (token_sha256, key_id, link_sha256, expires_at)
SELECT %(token_sha256)s, key_id, %(link_sha256)s::bytea, now() + make_interval(secs => %(seconds)s)
FROM api_keys WHERE key_id = %(key_id)s AND {key_is_live}
ON CONFLICT DO NOTHING RETURNING true

-- name: console_session_key
SELECT {ledger_is_current}, {use_is_unnoted}, {key_columns}
FROM (SELECT) one LEFT JOIN (console_sessions JOIN api_keys USING (key_id))
    ON token_sha256 = %(token_sha256)s AND console_sessions.expires_at > now() AND {key_is_live}

-- name: end_console_session
UPDATE console_sessions SET expires_at = least(expires_at, now()) WHERE token_sha256 = %(token_sha256)s
