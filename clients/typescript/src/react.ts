"use client";

import { useEffect, useState } from "react";
import type { Client } from "./client.js";
import { type JobView, NOTHING_YET, watchJob } from "./watch.js";

export type { JobView };

/** A job, live until its end. Make `client` outside the component or in `useMemo`, since a new one starts over. */
export function useJob(client: Client, jobId: string | null | undefined): JobView {
  const [seen, setSeen] = useState<{ client: Client; jobId: string; view: JobView }>();
  useEffect(() => {
    if (jobId) return watchJob(client, jobId, (view) => setSeen({ client, jobId, view }));
  }, [client, jobId]);
  // The render in which the id changes must not show the previous job.
  return seen?.client === client && seen.jobId === jobId ? seen.view : NOTHING_YET;
}
