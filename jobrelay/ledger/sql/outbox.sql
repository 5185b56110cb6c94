-- name: hold_publisher_lease
-- Whoever takes the lease back does so under a new name. So an unchanged name proves that nobody else has had it.
UPDATE publisher
SET holder = CASE WHEN holder = %(holder)s THEN holder ELSE %(new_name)s END,
    held_until = now() + make_interval(secs => %(seconds)s)
WHERE holder IN (%(holder)s, %(new_name)s) OR held_until <= now() RETURNING holder

-- name: publisher_position
SELECT ledger_id, sealed, sealed_hash, retired, retired_hash FROM publisher

-- name: lock_publisher_position
SELECT FROM publisher FOR NO KEY UPDATE

-- name: retire_and_seal
-- By batch number, never by id range: a row with a lower id may commit later. It does nothing unless the batch to
-- retire is the last sealed one. Each row of the result also has the position as it was before.
WITH fit AS (SELECT FROM publisher WHERE sealed = %(retired)s),
retired AS (DELETE FROM outbox WHERE batch = %(retired)s AND EXISTS (SELECT FROM fit)),
next AS (
    SELECT id, sum(octet_length(events)) OVER (ORDER BY id) - octet_length(events) AS bytes_before
    FROM (SELECT id, events FROM outbox WHERE batch IS NULL AND EXISTS (SELECT FROM fit) ORDER BY id LIMIT %(rows_max)s) oldest
), taken AS (
    UPDATE outbox o SET batch = %(retired)s + 1 FROM next WHERE o.id = next.id AND next.bytes_before < %(bytes_max)s
    RETURNING o.id, o.events
)
SELECT ledger_id, sealed, sealed_hash, retired, retired_hash, CASE WHEN halted IS NULL AND checked_on = {this_server} THEN holder END,
       (SELECT min(topic) FROM waiting_completions) IS NOT NULL, taken.id, taken.events
FROM publisher LEFT JOIN taken ON true

-- name: sealed_rows
SELECT id, events FROM outbox WHERE batch = %(batch)s

-- name: move_publisher_position
UPDATE publisher
SET sealed = %(sealed)s, sealed_hash = %(sealed_hash)s, retired = %(retired)s, retired_hash = %(retired_hash)s

-- name: set_halted
-- A recovery, even one that was cut short, keeps the ledger halted until it has run to its end.
UPDATE publisher SET halted = %(reason)s WHERE halted IS DISTINCT FROM %(reason)s AND NOT recovering

-- name: halted
SELECT halted FROM publisher
