ALTER TABLE jobs ADD COLUMN corrected_by text COLLATE "C";

UPDATE jobs j SET corrected_by = batch.correction FROM (
    SELECT c.retry_of, c.job_id AS correction FROM jobs c JOIN jobs original ON original.job_id = c.retry_of
    WHERE c.request_key LIKE 'correction:%' AND c.key_kind = 'correction' AND original.corrected_by IS NULL LIMIT 1000
) batch WHERE j.job_id = batch.retry_of;

ALTER TABLE reviews ADD COLUMN logged_output text;

-- Dead letters and unmatched events that an operator has given up. The log still has them, and a replay leaves them out.
CREATE TABLE discarded_events (fingerprint bytea PRIMARY KEY);
