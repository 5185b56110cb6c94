import { Client, type Job } from "jobrelay";
import { enterOnce } from "./accounts";

const CREDITS: Record<string, number> = { paint: 1, upscale: 2 };

/** It reads JOBRELAY_URL and JOBRELAY_API_KEY, which stay on the server. */
export const relay = new Client();

/** What every job of this app has. `sim` steers the simulator, so leave it out for a real provider. */
export function order(user: string, action: string, input: object, status = "succeeded") {
  const job = { provider: "replicate", model: `acme/${action}`, input: { ...input, sim: { bar_seconds: 6, status } } };
  return { ...job, user, action, callback_url: `${process.env.APP_URL}/callback` };
}

/** Entries are named after the job, so a reload, a repeated callback or a crash cannot charge twice. */
export function book({ job_id, user, action, state }: Job) {
  if (!user) return;
  enterOnce(user, `charge:${job_id}`, CREDITS[action]);
  if (state === "failed" || state === "canceled") enterOnce(user, `refund:${job_id}`, -CREDITS[action]);
}

/** The user's jobs, newest first. Booking them here spares the page a wait for their callbacks. */
export async function gallery(user: string) {
  const jobs = [];
  for await (const job of relay.list({ user })) jobs.push(job);
  jobs.forEach(book);
  return jobs.map(({ job_id, action, finished_at }) => ({ jobId: job_id, action, isBooked: Boolean(finished_at) }));
}
