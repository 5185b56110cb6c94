-- The end of a failed job's logs.
ALTER TABLE jobs ADD COLUMN logs text;
