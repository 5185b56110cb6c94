-- name: groups_to_republish
SELECT key, coalesce(republished, 0) FROM groups
WHERE ended_at >= %(since)s AND ended_at < coalesce(%(until)s::timestamptz, 'infinity') AND event IS NOT NULL
  AND coalesce(tenant = %(tenant)s::text, true)
ORDER BY ended_at

-- name: claim_group_events
UPDATE groups g SET republished = seen.count + 1 FROM unnest(%(keys)b::text[], %(counts)b::integer[]) seen (key, count)
WHERE g.key = seen.key AND coalesce(republished, 0) = seen.count AND event IS NOT NULL
RETURNING tenant, name, closed_at, ended_at, event
