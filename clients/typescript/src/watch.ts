import type { Client } from "./client.js";
import { sleep } from "./retries.js";
import type { Job } from "./types.js";

const LONGEST_PAUSE_SECONDS = 5;

/** All that is known of a job so far. */
export interface JobView {
  job: Job | undefined;
  /** A language model's text. Files are in the ended job. */
  text: string;
  logs: string;
  /** As the provider reports it, which is from 0 to 1 for Replicate and Runway. */
  progress: number | undefined;
  /** Why the job cannot be watched. A job that failed has its own `job.error`. */
  error: Error | undefined;
}

export const NOTHING_YET: JobView = { job: undefined, text: "", logs: "", progress: undefined, error: undefined };

/** Call `show` on each change of a job, until its end. Returns a function that stops. It needs no framework. */
export function watchJob(client: Client, jobId: string, show: (view: JobView) => void): () => void {
  const stopper = new AbortController();
  const { signal } = stopper;
  // A page can be offline for any length of time. Only the first read gives up, so that a wrong URL shows.
  const patient = { signal, retrySeconds: Number.POSITIVE_INFINITY };
  let view = NOTHING_YET;

  function update(change: Partial<JobView>) {
    if (signal.aborted) return;
    view = { ...view, ...change };
    if (view.job?.finished_at || view.error) stopper.abort();
    show(view);
  }

  // The live stream tells no state but the last. A second stream would take another of a browser's six connections.
  async function followState() {
    for (let pause = 0.25; view.job?.state !== "running"; pause = Math.min(pause * 2, LONGEST_PAUSE_SECONDS)) {
      const job = await client.get(jobId, view.job ? patient : { signal });
      // Only the stream may end the watch, since it can still hold text.
      if (job.finished_at) return;
      update({ job });
      await sleep(pause, signal);
    }
  }

  async function followOutput() {
    for await (const event of client.live(jobId, patient)) {
      if (event.kind === "output") update({ text: view.text + event.text });
      if (event.kind === "logs") update({ logs: view.logs + event.text });
      if (event.kind === "progress") update({ progress: event.progress });
      if (event.kind === "end") update({ job: event.job });
    }
  }

  Promise.all([followState(), followOutput()]).catch((error) => update({ error }));
  return () => stopper.abort();
}
