-- name: try_lock_migrations
SELECT pg_try_advisory_xact_lock(hashtextextended('jobrelay migrations', 0))

-- name: lift_timeouts
-- A limit that suits the user's other statements would end an index build. Not every version has all four.
SELECT set_config(name, '0', %(is_local)s) FROM pg_settings
WHERE name IN ('statement_timeout', 'lock_timeout', 'idle_in_transaction_session_timeout', 'transaction_timeout')

-- name: limit_lock_wait
-- Writers queue behind a statement that waits for a table's lock, so this is how long it can hold them up.
SET LOCAL lock_timeout = '200ms'

-- name: create_migration_tables
CREATE TABLE IF NOT EXISTS migrations (
    number integer PRIMARY KEY, name text NOT NULL, applied_at timestamptz NOT NULL DEFAULT now());
CREATE TABLE IF NOT EXISTS additions (LIKE migrations INCLUDING ALL);
CREATE TABLE IF NOT EXISTS migration_steps (migration integer, position integer, PRIMARY KEY (migration, position))

-- name: has_migrations
SELECT to_regclass('migrations') IS NOT NULL, to_regclass('additions') IS NOT NULL

-- name: applied_migrations
SELECT number FROM migrations

-- name: applied_additions
SELECT number FROM additions

-- name: applied_steps
SELECT position FROM migration_steps WHERE migration = %(migration)s

-- name: record_migration
INSERT INTO migrations (number, name) VALUES (%(number)s, %(name)s)

-- name: record_addition
INSERT INTO additions (number, name) VALUES (%(number)s, %(name)s)

-- name: record_step
INSERT INTO migration_steps (migration, position) VALUES (%(migration)s, %(position)s)

-- name: valid_index
SELECT true FROM pg_index WHERE indexrelid = to_regclass(%(name)s) AND indisvalid
