-- name: this_table
-- A dump that is loaded, or a database that is copied, gets new object ids.
(SELECT oid FROM pg_database WHERE datname = current_database()) || ' ' || 'publisher'::regclass::oid

-- name: this_server
-- A replica has the primary's rows and a start time of its own. So it is unchecked from the moment of its promotion,
-- whichever connection or pooler leads to it.
(extract(epoch FROM pg_postmaster_start_time()) || ' ' || {this_table})

-- name: this_lineage
-- The timeline changes with each promotion and each recovery to a point in time. The checkpoint learns of it later.
((SELECT system_identifier FROM pg_control_system()) || ' ' || greatest(
    (SELECT timeline_id FROM pg_control_checkpoint()), (SELECT min_recovery_end_timeline FROM pg_control_recovery())
) || ' ' || {this_table})

-- name: ledger_is_open
(SELECT halted IS NULL AND checked_on = {this_server} FROM publisher WHERE only_row)

-- name: ledger_is_current
-- A server that has merely restarted has forgotten nothing, so it may be read before it is checked.
(SELECT CASE WHEN checked_on = {this_server} THEN true
        ELSE NOT recovering AND NOT pg_is_in_recovery() AND coalesce(lineage = {this_lineage}, true) END
 FROM publisher WHERE only_row)

-- name: ledger_standing
SELECT {this_server}, checked_on IS NOT DISTINCT FROM {this_server}, lineage IS NULL, lineage <> {this_lineage},
       recovering, strpos(checked_on, ' publisher_') > 0, log_offsets::text, generation
FROM publisher

-- name: is_current
SELECT {ledger_is_current}

-- name: mark_checked
-- Only on the server that was checked: there may have been a failover since.
UPDATE publisher SET checked_on = {this_server}, lineage = {this_lineage}
WHERE {this_server} = %(server)s AND NOT recovering

-- name: save_log_offsets
UPDATE publisher SET log_offsets = %(offsets)s::json
WHERE {ledger_is_open} AND generation IS NOT DISTINCT FROM %(generation)s::text

-- name: generation
SELECT generation FROM publisher

-- name: topic_ids
SELECT name, topic_id FROM topics

-- name: record_topics
INSERT INTO topics (name, topic_id, lost_at)
SELECT name, topic_id, CASE WHEN name = ANY(%(lost)s::text[]) THEN now() END
FROM unnest(%(names)s::text[], %(ids)s::text[]) n (name, topic_id)
ON CONFLICT (name) DO UPDATE SET topic_id = excluded.topic_id, lost_at = excluded.lost_at
WHERE excluded.lost_at IS NOT NULL

-- name: lost_topics
SELECT name, lost_at FROM topics WHERE lost_at IS NOT NULL ORDER BY name
