-- name: add_rate_limits
INSERT INTO rate_limits (provider, calls)
SELECT provider, calls FROM unnest(%(providers)s::text[]) provider, unnest(ARRAY['create', 'read']) calls
ON CONFLICT DO NOTHING

-- name: lock_rate_limit
SELECT tokens, extract(epoch FROM clock_timestamp() - counted_at)::float8,
       extract(epoch FROM held_until - clock_timestamp())::float8, is_outage IS TRUE AND held_until IS NOT NULL,
       paused_by IS NOT NULL OR (calls = 'create' AND (SELECT halted IS NOT NULL FROM publisher)),
       ARRAY(SELECT quota FROM quota_holds h
             WHERE h.provider = %(provider)s AND calls = 'create' AND h.held_until > now()),
       clock_timestamp()
FROM rate_limits WHERE provider = %(provider)s AND calls = %(calls)s FOR NO KEY UPDATE

-- name: count_in_flight
-- A job is in flight from its send until the provider's end: it then has one of these two tasks.
SELECT count(*) FROM (
    SELECT FROM tasks WHERE provider = %(provider)s AND kind IN ('lookup', 'poll') AND lane IS NULL LIMIT %(limit)s
) in_flight

-- name: spend_tokens
-- During a hold this call is the one probe, so the hold is stretched to keep others back until it answers.
UPDATE rate_limits
SET tokens = %(tokens)s, counted_at = %(counted_at)s,
    held_until = CASE WHEN held_until IS NOT NULL THEN clock_timestamp() + make_interval(secs => %(probe_seconds)s) END
WHERE provider = %(provider)s AND calls = %(calls)s

-- name: hold_account
-- Without a stated wait, each wait is as long as the hold has lasted, so the probes thin out.
UPDATE rate_limits
SET hold_reason = %(reason)s, held_since = coalesce(held_since, now()), tokens = 0, is_outage = %(is_outage)s,
    held_until = {end_of_hold}
FROM (
    SELECT coalesce(held_since, now()) AS since FROM rate_limits WHERE provider = %(provider)s AND calls = %(calls)s
) hold
WHERE provider = %(provider)s AND calls = %(calls)s

-- name: end_of_hold
now() + coalesce(
    make_interval(secs => %(seconds)s),
    greatest(least(now() - hold.since, interval '1 minute'), make_interval(secs => %(least_seconds)s)))

-- name: hold_quota
-- Such a hold simply runs out. A refusal soon after that counts as the same hold, and older holds are dropped.
WITH dropped AS (
    DELETE FROM quota_holds WHERE provider = %(provider)s AND quota <> %(quota)s AND held_until < now() - interval '1 hour'
), hold AS (
    SELECT coalesce(min(held_since), now()) AS since FROM quota_holds
    WHERE provider = %(provider)s AND quota = %(quota)s AND held_until > now() - interval '10 seconds'
)
INSERT INTO quota_holds SELECT %(provider)s, %(quota)s, %(reason)s, hold.since, {end_of_hold} FROM hold
ON CONFLICT (provider, quota) DO UPDATE
SET hold_reason = excluded.hold_reason, held_since = excluded.held_since, held_until = excluded.held_until

-- name: held_quotas
SELECT provider, quota, hold_reason, held_until FROM quota_holds WHERE held_until > now()

-- name: in_outage
-- With no job to probe with, a hold runs out and is never lifted. That is no sign of an outage.
SELECT true FROM rate_limits WHERE provider = %(provider)s AND calls = 'create' AND is_outage AND held_until > now()

-- name: release_account
UPDATE rate_limits SET hold_reason = NULL, held_since = NULL, held_until = NULL
WHERE provider = %(provider)s AND calls = %(calls)s

-- name: pause_account
-- Resuming also lets a held account probe at once, since the operator has probably mended it.
UPDATE rate_limits
SET paused_by = %(by)s,
    held_until = CASE WHEN %(by)s::text IS NULL AND held_until IS NOT NULL THEN now() ELSE held_until END
WHERE provider = %(provider)s AND calls = 'create' RETURNING true

-- name: reason_while_held
-- Only a create can lift a hold. So one that has run out while no job waits stays in its row, and stops nothing.
CASE WHEN held_until > now() - interval '1 minute' OR EXISTS (
    SELECT FROM tasks t WHERE t.provider = rate_limits.provider AND t.kind = 'submit'
) THEN hold_reason END

-- name: stopped_accounts
SELECT provider, (SELECT {why_halted} FROM publisher), paused_by, {reason_while_held}, held_until
FROM unnest(%(providers)s::text[]) account (provider)
LEFT JOIN (SELECT * FROM rate_limits WHERE calls = 'create') rate_limits USING (provider)

-- name: count_open_work
WITH in_review AS (
    SELECT DISTINCT job_id, provider FROM reviews JOIN jobs USING (job_id)
    WHERE resolution IS NULL AND reason = ANY(%(blocking)s) AND finished_at IS NULL
), waits AS (
    SELECT provider, kind, lane FROM tasks t WHERE NOT EXISTS (SELECT FROM in_review r WHERE r.job_id = t.job_id)
    UNION ALL SELECT provider, 'review', NULL FROM in_review
)
SELECT provider, count(*) FILTER (WHERE kind IN ('after', 'submit')),
       count(*) FILTER (WHERE kind IN ('lookup', 'poll') AND lane IS NULL), count(*) FILTER (WHERE kind = 'review')
FROM waits GROUP BY provider
