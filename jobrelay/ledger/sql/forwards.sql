-- name: add_forwards
INSERT INTO forwards (provider, subject, digest, is_final, sealed)
SELECT provider, subject, digest, is_final, sealed FROM json_populate_recordset(NULL::forwards, %(forwards)b::json)
ON CONFLICT ON CONSTRAINT one_forward_per_body DO NOTHING

-- name: claim_forwards
-- Only the first of each provider job, so that its webhooks arrive in order. The new `due_at` is the lease.
-- GROUP BY keeps the plan off the primary key, which it would read from its start for every row.
UPDATE forwards SET due_at = now() + %(lease_seconds)s * interval '1 second' WHERE id = ANY(ARRAY(
    SELECT id FROM forwards f WHERE provider = %(provider)s AND due_at <= now()
      AND id = (SELECT min(id) FROM forwards WHERE provider = f.provider AND subject = f.subject GROUP BY subject)
    ORDER BY due_at LIMIT %(limit)s FOR UPDATE SKIP LOCKED))
RETURNING provider, subject, digest, is_final, sealed, id, tries

-- name: final_forward
SELECT provider, subject, digest, is_final, sealed, id, tries FROM forwards
WHERE provider = %(provider)s AND subject = %(subject)s AND is_final ORDER BY id LIMIT 1

-- name: postpone_forwards
-- Those behind it move too, so that no claim has to pass over them.
UPDATE forwards SET due_at = now() + %(seconds)s * interval '1 second', tries = tries + (id = %(id)s)::int
WHERE provider = %(provider)s AND subject = %(subject)s

-- name: finish_forwards
DELETE FROM forwards WHERE provider = %(provider)s AND subject = %(subject)s AND id <= %(id)s
RETURNING provider, subject, digest, sealed IS NULL

-- name: drop_old_forwards
DELETE FROM forwards WHERE id = ANY(ARRAY(
    SELECT id FROM forwards WHERE created_at < now() - %(age)s LIMIT %(limit)s FOR UPDATE SKIP LOCKED))
RETURNING provider, subject, digest, sealed IS NULL
