ALTER TABLE jobs ADD COLUMN corrected_by text COLLATE "C";

UPDATE jobs j SET corrected_by = c.job_id FROM jobs c
WHERE c.request_key LIKE 'correction:%' AND c.key_kind = 'correction' AND j.job_id = c.retry_of;

ALTER TABLE reviews ADD COLUMN logged_output text;

-- Dead letters and unmatched events that an operator has given up. The log still has them, and a replay leaves them out.
CREATE TABLE discarded_events (fingerprint bytea PRIMARY KEY);
