-- name: add_key
INSERT INTO api_keys (key_id, key_sha256, tenant, operator) VALUES (%(key_id)s, %(sha256)s, %(tenant)s, %(operator)s)

-- name: live_key
SELECT key_id, tenant, operator, created_at, revoked_at FROM api_keys
WHERE key_sha256 = %(sha256)s AND revoked_at IS NULL

-- name: list_keys
SELECT key_id, tenant, operator, created_at, revoked_at FROM api_keys ORDER BY key_id

-- name: revoke_key
UPDATE api_keys SET revoked_at = coalesce(revoked_at, now()) WHERE key_id = %(key_id)s RETURNING true
