-- name: key_columns
key_id, tenant, role, created_at, revoked_at, name, api_keys.expires_at, last_used_at

-- name: key_is_live
revoked_at IS NULL AND coalesce(api_keys.expires_at > now(), true)

-- name: use_is_unnoted
coalesce(last_used_at < now() - interval '1 minute', true)

-- name: add_key
INSERT INTO api_keys (key_id, key_sha256, tenant, role, name, expires_at)
VALUES (%(key_id)s, %(sha256)s, %(tenant)s, %(role)s, %(name)s, %(expires_at)s) RETURNING true

-- name: live_key
-- It always gives one row. A ledger that is not current may lack this key, or its revocation.
SELECT {ledger_is_current}, {use_is_unnoted}, {key_columns}
FROM (SELECT) one LEFT JOIN api_keys ON key_sha256 = %(sha256)s AND {key_is_live}

-- name: live_key_by_id
SELECT {ledger_is_current}, {use_is_unnoted}, {key_columns}
FROM (SELECT) one LEFT JOIN api_keys ON key_id = %(key_id)s AND {key_is_live}

-- name: note_key_use
-- A request waits for this, so it waits for no lock, disk or replica.
UPDATE api_keys SET last_used_at = now()
WHERE key_id = (SELECT key_id FROM api_keys WHERE key_id = %(key_id)s AND {use_is_unnoted} FOR NO KEY UPDATE SKIP LOCKED)
RETURNING set_config('synchronous_commit', 'off', true)

-- name: list_keys
SELECT {key_columns} FROM api_keys WHERE coalesce(key_id = %(key_id)s, true) ORDER BY key_id

-- name: rename_key
UPDATE api_keys SET name = %(name)s WHERE key_id = %(key_id)s AND name IS DISTINCT FROM %(name)s RETURNING true

-- name: revoke_key
WITH revoked AS (
    UPDATE api_keys SET revoked_at = now() WHERE key_id = %(key_id)s AND revoked_at IS NULL RETURNING key_id, revoked_at
), listed AS ({add_revocations} SELECT 'key', key_id, 0, revoked_at FROM revoked ON CONFLICT DO NOTHING)
SELECT true FROM revoked

-- name: callback_generation
SELECT generation, rotated_at FROM callback_secrets WHERE tenant = %(tenant)s

-- name: rotate_callback_secret
-- Only from the generation that the caller names, so that a repeated request rotates once.
WITH first AS (
    INSERT INTO callback_secrets SELECT %(tenant)s, 2, now() WHERE %(generation)s = 1
    ON CONFLICT DO NOTHING RETURNING tenant, generation, rotated_at
), later AS (
    UPDATE callback_secrets SET generation = generation + 1, rotated_at = now()
    WHERE tenant = %(tenant)s AND generation = %(generation)s RETURNING tenant, generation, rotated_at
)
{add_revocations} SELECT 'callback_secret', * FROM (TABLE first UNION ALL TABLE later) rotated ON CONFLICT DO NOTHING
RETURNING true
