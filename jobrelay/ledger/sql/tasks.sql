-- name: lock_oldest_due
-- This and the next three also say how soon another task falls due, so that the loop sleeps just that long.
SELECT ARRAY(
    SELECT t.job_id FROM tasks t JOIN jobs j ON j.job_id = t.job_id
    WHERE t.provider = %(provider)s AND t.kind = %(kind)s AND t.due_at <= now()
    ORDER BY t.due_at LIMIT %(limit)s FOR NO KEY UPDATE OF j, t SKIP LOCKED
), ({seconds_to_next_task})

-- name: lock_due_polls
-- A caller who waits does not queue behind a backlog. The schedule keeps such reads to a share of the limit.
SELECT (ARRAY(
    SELECT t.job_id FROM tasks t JOIN jobs j ON j.job_id = t.job_id
    WHERE t.provider = %(provider)s AND t.kind = 'poll' AND t.is_awaited AND t.due_at <= now()
    ORDER BY t.due_at LIMIT %(limit)s FOR NO KEY UPDATE OF j, t SKIP LOCKED
) || ARRAY(
    SELECT t.job_id FROM tasks t JOIN jobs j ON j.job_id = t.job_id
    WHERE t.provider = %(provider)s AND t.kind = 'poll' AND t.is_awaited IS NOT TRUE AND t.due_at <= now()
    ORDER BY t.due_at LIMIT %(limit)s FOR NO KEY UPDATE OF j, t SKIP LOCKED
))[1:%(limit)s], ({seconds_to_next_task})

-- name: lock_due_by_lane
-- Tenants take turns, in a random order, and so do each one's lanes, so that no backlog starves another.
-- The recursion hops from one lane to the next in the index without reading their backlogs.
WITH RECURSIVE held AS (
    SELECT quota, held_until FROM quota_holds WHERE provider = %(provider)s AND %(kind)s = 'submit' AND held_until > now()
), lanes AS (
    SELECT min(lane) AS lane FROM tasks WHERE provider = %(provider)s AND kind = %(kind)s
    UNION ALL
    SELECT (SELECT min(lane) FROM tasks WHERE provider = %(provider)s AND kind = %(kind)s AND lane > lanes.lane)
    FROM lanes WHERE lane IS NOT NULL
), turns AS MATERIALIZED (
    SELECT due.job_id, random() AS luck,
           row_number() OVER (PARTITION BY split_part(lanes.lane, ' ', 1) ORDER BY due.priority DESC, due.turn, due.due_at) AS turn
    FROM lanes, LATERAL (
        (SELECT job_id, due_at, 0 AS priority, row_number() OVER (ORDER BY due_at) AS turn FROM tasks
         WHERE NOT %(by_priority)s AND provider = %(provider)s AND kind = %(kind)s AND lane = lanes.lane AND due_at <= now()
         ORDER BY due_at LIMIT %(lane_limit)s)
        UNION ALL
        (SELECT job_id, due_at, coalesce(priority, 0), row_number() OVER (ORDER BY coalesce(priority, 0) DESC, due_at)
         FROM tasks
         WHERE %(by_priority)s AND provider = %(provider)s AND kind = 'submit' AND lane = lanes.lane AND due_at <= now()
         ORDER BY coalesce(priority, 0) DESC, due_at LIMIT %(lane_limit)s)
    ) due WHERE lanes.lane <> ALL(%(busy_lanes)b::text[]) AND split_part(lanes.lane, ' ', 1) <> ALL(%(busy_lanes)b::text[])
        AND NOT EXISTS (SELECT FROM held WHERE quota = substr(lanes.lane, strpos(lanes.lane, ' ') + 1) AND lanes.lane LIKE '%% %%')
)
{lock_in_turns}, least(({seconds_to_next_task}), (SELECT extract(epoch FROM min(held_until) - now())::float8 FROM held))

-- name: lock_due_copies
-- Lanes take turns here too. Within one, the files that expire first go first.
WITH RECURSIVE lanes AS (
    SELECT min(coalesce(lane, '')) AS lane FROM tasks WHERE provider = %(provider)s AND expires_at IS NOT NULL
    UNION ALL
    SELECT (SELECT min(coalesce(lane, '')) FROM tasks
            WHERE provider = %(provider)s AND expires_at IS NOT NULL AND coalesce(lane, '') > lanes.lane)
    FROM lanes WHERE lane IS NOT NULL
), turns AS MATERIALIZED (
    SELECT due.job_id, due.turn, random() AS luck FROM lanes, LATERAL (
        SELECT job_id, row_number() OVER (ORDER BY expires_at) AS turn FROM tasks
        WHERE provider = %(provider)s AND expires_at IS NOT NULL AND coalesce(lane, '') = lanes.lane AND due_at <= now()
        ORDER BY expires_at LIMIT %(lane_limit)s
    ) due WHERE lanes.lane <> ALL(%(busy_lanes)b::text[])
)
{lock_in_turns}, ({seconds_to_next_task})

-- name: lock_in_turns
SELECT ARRAY(
    SELECT t.job_id FROM (SELECT * FROM turns ORDER BY turn, luck) turns
    JOIN tasks t ON t.job_id = turns.job_id AND t.kind = %(kind)s JOIN jobs j ON j.job_id = t.job_id
    ORDER BY turn, luck LIMIT %(limit)s FOR NO KEY UPDATE OF j, t SKIP LOCKED)

-- name: seconds_to_next_task
SELECT extract(epoch FROM min(due_at) - clock_timestamp())::float8 FROM tasks
WHERE provider = %(provider)s AND kind = %(kind)s AND due_at > now()

-- name: renew_leases
-- Skips a locked task rather than wait for it: its holder may be waiting for another of these.
UPDATE tasks t SET due_at = now() + make_interval(secs => %(seconds)s)
FROM (
    SELECT job_id, kind FROM tasks
    WHERE job_id = ANY(%(job_ids)b::text[]) AND lease_id = ANY(%(lease_ids)b::text[]) FOR NO KEY UPDATE SKIP LOCKED
) held WHERE t.job_id = held.job_id AND t.kind = held.kind

-- name: made_by_our_creates
-- The time is given only where the create got its own reply, since any other may be a guess.
SELECT resource_id, CASE WHEN doubt IS NULL THEN sent_at END FROM operations
WHERE provider = %(provider)s AND resource_id = ANY(%(ids)b::text[]) AND kind = 'create' AND NOT borrowed
  AND sent_at IS NOT NULL

-- name: lock_parked
SELECT pg_advisory_xact_lock(hashtextextended('jobrelay parked', 0))

-- name: parked_with_room
-- A tenant whose limit has been removed has room for all.
WITH RECURSIVE owners AS (
    SELECT min(owner) AS owner FROM tasks WHERE kind = 'after' AND lane = 'parked'
    UNION ALL
    SELECT (SELECT min(owner) FROM tasks WHERE kind = 'after' AND lane = 'parked' AND owner > owners.owner)
    FROM owners WHERE owner IS NOT NULL
), places AS MATERIALIZED (
    SELECT owner, coalesce((%(limits)b::json ->> split_part(owner, ' ', 1))::bigint - (
        SELECT count(DISTINCT job_id) FROM tasks t WHERE t.owner = owners.owner
          AND kind IN ('submit', 'lookup', 'poll') AND (kind = 'submit' OR lane IS NULL)), %(limit)s) AS free
    FROM owners WHERE owner IS NOT NULL
)
SELECT job_id FROM (SELECT * FROM places WHERE free > 0 ORDER BY random()) places, LATERAL (
    (SELECT job_id FROM tasks WHERE %(by_priority)s AND kind = 'after' AND lane = 'parked' AND owner = places.owner
     ORDER BY coalesce(priority, 0) DESC, due_at LIMIT free)
    UNION ALL
    (SELECT job_id FROM tasks WHERE NOT %(by_priority)s AND kind = 'after' AND lane = 'parked' AND owner = places.owner
     ORDER BY due_at LIMIT free)
) next LIMIT %(limit)s
