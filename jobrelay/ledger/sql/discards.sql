-- name: any_discarded_events
SELECT true FROM discarded_events LIMIT 1
