-- name: add_rate_limits
INSERT INTO rate_limits (provider, calls)
SELECT provider, calls FROM unnest(%(providers)s::text[]) provider, unnest(ARRAY['create', 'read']) calls
ON CONFLICT DO NOTHING

-- name: lock_rate_limit
SELECT tokens, extract(epoch FROM clock_timestamp() - counted_at)::float8,
       extract(epoch FROM held_until - clock_timestamp())::float8,
       paused_by IS NOT NULL OR (calls = 'create' AND (SELECT halted IS NOT NULL FROM publisher)),
       clock_timestamp()
FROM rate_limits WHERE provider = %(provider)s AND calls = %(calls)s FOR NO KEY UPDATE

-- name: count_in_flight
-- A job is in flight from its send until the provider's end: it then has one of these two tasks.
SELECT count(*) FROM (
    SELECT FROM tasks WHERE provider = %(provider)s AND kind IN ('lookup', 'poll') LIMIT %(limit)s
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
SET hold_reason = %(reason)s, held_since = coalesce(held_since, now()), tokens = 0,
    held_until = now() + coalesce(
        make_interval(secs => %(seconds)s),
        least(greatest(now() - held_since, interval '1 second'), interval '1 minute'))
WHERE provider = %(provider)s AND calls = %(calls)s

-- name: release_account
UPDATE rate_limits SET hold_reason = NULL, held_since = NULL, held_until = NULL
WHERE provider = %(provider)s AND calls = %(calls)s

-- name: pause_account
-- Resuming also lets a held account probe at once, since the operator has probably mended it.
UPDATE rate_limits
SET paused_by = %(by)s,
    held_until = CASE WHEN %(by)s::text IS NULL AND held_until IS NOT NULL THEN now() ELSE held_until END
WHERE provider = %(provider)s AND calls = 'create'

-- name: stopped_accounts
SELECT provider, coalesce((SELECT 'halted: ' || halted FROM publisher), 'paused by ' || paused_by), hold_reason, held_until
FROM rate_limits
WHERE calls = 'create' AND (paused_by IS NOT NULL OR hold_reason IS NOT NULL OR (SELECT halted IS NOT NULL FROM publisher))

-- name: count_open_work
SELECT provider, count(*) FILTER (WHERE kind IN ('after', 'submit')), count(*) FILTER (WHERE kind IN ('lookup', 'poll'))
FROM tasks GROUP BY provider
