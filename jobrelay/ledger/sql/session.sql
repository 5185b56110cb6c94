-- name: begin
-- The locking relies on each statement seeing what was committed before it, whatever the server's default is.
BEGIN ISOLATION LEVEL READ COMMITTED

-- name: commit
COMMIT

-- name: set_up_transaction
-- Write paths reach a few rows by key. Their plans are made once, perhaps while a table is still
-- empty, so scans are ruled out. A paused worker's locks end before its lease does.
SELECT now(), current_setting('transaction_read_only')::bool,
       (SELECT checked_on = {this_server} || %(writer)s FROM publisher WHERE only_row),
       set_config('enable_seqscan', 'off', true), set_config('enable_hashjoin', 'off', true),
       set_config('enable_mergejoin', 'off', true), set_config('enable_bitmapscan', 'off', true),
       set_config('jit', 'off', true), set_config('plan_cache_mode', 'force_generic_plan', true),
       set_config('idle_in_transaction_session_timeout', %(idle_ms)s, true)

-- name: notify
SELECT pg_notify('jobrelay', %(topics)s)

-- name: post_signals
-- In order, so that two senders cannot deadlock.
INSERT INTO signals (topic) SELECT topic FROM unnest(%(topics)s::text[]) topic ORDER BY topic
ON CONFLICT (topic) DO UPDATE SET count = signals.count + 1 RETURNING topic, count

-- name: read_signals
SELECT topic, count FROM signals

-- name: set_up_session
-- PgBouncer remembers each client's time zone, and sets it on whichever server connection the client gets.
SELECT pg_backend_pid(), set_config('TimeZone', 'UTC', false)

-- name: server_facts
-- The ledger's tables are those that share a schema and an owner with `migrations`.
SELECT clock_timestamp(), current_setting('server_version_num')::int / 10000,
       (SELECT count(*) FROM pg_stat_replication),
       current_setting('synchronous_standby_names') <> '' AND current_setting('synchronous_commit') NOT IN ('off', 'local'),
       current_setting('fsync')::bool AND current_setting('synchronous_commit') <> 'off',
       ARRAY(SELECT t.relname::text FROM pg_class t JOIN pg_class m USING (relnamespace, relowner)
             WHERE m.oid = to_regclass('migrations') AND t.relkind = 'r'
               AND NOT (SELECT bool_and(has_table_privilege(t.oid, it))
                        FROM unnest(ARRAY['SELECT', 'INSERT', 'UPDATE', 'DELETE']) it) ORDER BY 1)
