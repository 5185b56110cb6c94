-- name: assets
SELECT row_to_json(a)::text FROM assets a WHERE asset_id = ANY(%(asset_ids)b::text[])

-- name: upload_by_key
SELECT row_to_json(a)::text FROM assets a WHERE job_id IS NULL AND tenant = %(tenant)s AND upload_key = %(key)s

-- name: linked_asset
SELECT {ledger_is_current}, (SELECT row_to_json(a)::text FROM assets a WHERE asset_id = %(asset_id)s)

-- name: revoke_links
WITH revoked AS (UPDATE assets SET link_epoch = link_epoch + 1 WHERE asset_id = %(asset_id)s RETURNING asset_id, link_epoch)
{add_revocations} SELECT 'links', asset_id, link_epoch, now() FROM revoked ON CONFLICT DO NOTHING RETURNING true

-- name: set_garbage_due
-- An upload's folder is garbage from the start. The upload keeps putting that off, as a lease.
INSERT INTO garbage (prefix, due_at) VALUES (%(prefix)s, now() + make_interval(secs => %(seconds)s))
ON CONFLICT (prefix) DO UPDATE SET due_at = excluded.due_at

-- name: renew_upload
-- Never an insert: a renewal that lands after the commit must not mark a named object as garbage.
UPDATE garbage SET due_at = now() + make_interval(secs => %(seconds)s) WHERE prefix = %(prefix)s AND claims = 0

-- name: lock_unclaimed_garbage
-- Once a sweeper has claimed the folder, its object may vanish at any time, so it can never be named.
SELECT true FROM garbage WHERE prefix = %(prefix)s AND claims = 0 FOR UPDATE

-- name: add_upload
WITH added AS (
    INSERT INTO assets (asset_id, tenant, key, content_type, size, sha256, link_epoch, name, "user", upload_key, uploaded_at)
    VALUES (%(asset_id)s, %(tenant)s, %(key)s, %(content_type)s, %(size)s, %(sha256)s, 0,
            %(name)s, %(user)s, %(upload_key)s, now())
    ON CONFLICT (tenant, upload_key) WHERE job_id IS NULL DO NOTHING RETURNING true
)
DELETE FROM garbage WHERE prefix = %(prefix)s AND EXISTS (SELECT FROM added) RETURNING true

-- name: spend_token
-- A token lasts a day at most, so older rows are of no more use.
WITH forgotten AS (
    DELETE FROM spent_tokens WHERE token_id IN (
        SELECT token_id FROM spent_tokens WHERE spent_at < now() - interval '2 days' LIMIT 100 FOR UPDATE SKIP LOCKED)
)
INSERT INTO spent_tokens (token_id) VALUES (%(token_id)s) ON CONFLICT DO NOTHING RETURNING true

-- name: token_is_spent
SELECT true FROM spent_tokens WHERE token_id = %(token_id)s

-- name: erase_uploads
WITH erased AS (
    DELETE FROM assets WHERE asset_id IN (
        SELECT asset_id FROM assets
        WHERE job_id IS NULL AND (%(asset_id)s::text IS NULL OR asset_id = %(asset_id)s)
          AND (%(tenant)s::text IS NULL OR tenant = %(tenant)s)
          AND (%(user)s::text IS NULL OR "user" = %(user)s)
        LIMIT %(limit)s)
    RETURNING asset_id, key
), listed AS (
    {add_revocations} SELECT 'upload', asset_id, 0, now() FROM erased ON CONFLICT DO NOTHING
)
{discard_erased_uploads} RETURNING true

-- name: discard_erased_uploads
INSERT INTO garbage (prefix, due_at) SELECT regexp_replace(key, '[^/]*$', ''), now() FROM erased

-- name: claim_garbage
UPDATE garbage SET claims = claims + 1, due_at = now() + interval '30 seconds'
WHERE prefix IN (
    SELECT prefix FROM garbage WHERE due_at <= now() AND {ledger_is_open}
    ORDER BY due_at LIMIT %(limit)s FOR UPDATE SKIP LOCKED)
RETURNING prefix, sweeps

-- name: sweep_garbage_again
UPDATE garbage SET sweeps = sweeps + 1, due_at = now() + make_interval(secs => %(seconds)s) WHERE prefix = %(prefix)s

-- name: forget_garbage
DELETE FROM garbage WHERE prefix = %(prefix)s
