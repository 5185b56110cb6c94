-- name: begin
BEGIN

-- name: commit
COMMIT

-- name: set_up_transaction
-- Write paths reach a few rows by key. Their plans are made once, perhaps while a table is still
-- empty, so scans are ruled out. A paused worker's locks end before its lease does.
SELECT now(), set_config('enable_seqscan', 'off', true), set_config('enable_hashjoin', 'off', true),
       set_config('enable_mergejoin', 'off', true), set_config('enable_bitmapscan', 'off', true),
       set_config('jit', 'off', true), set_config('plan_cache_mode', 'force_generic_plan', true),
       set_config('idle_in_transaction_session_timeout', %(idle_ms)s, true)

-- name: notify
SELECT pg_notify('jobrelay', %(topics)s)

-- name: lock_migrations
SELECT pg_advisory_xact_lock(hashtextextended('jobrelay migrations', 0));
CREATE TABLE IF NOT EXISTS migrations (
    number integer PRIMARY KEY, name text NOT NULL, applied_at timestamptz NOT NULL DEFAULT now())

-- name: has_migrations
SELECT to_regclass('migrations') IS NOT NULL

-- name: last_migration
SELECT coalesce(max(number), 0) FROM migrations

-- name: record_migration
INSERT INTO migrations (number, name) VALUES (%(number)s, %(name)s)
