-- Open jobs are found by their state, so a job writes to this index only once, at its end.
CREATE INDEX ended_jobs_by_model ON jobs (model, job_id) WHERE finished_at IS NOT NULL;
