"use server";

import { createHash } from "node:crypto";
import { ApiError } from "jobrelay";
import { refresh } from "next/cache";
import { closeAccount, openAccount, requireUser } from "./accounts";
import { order, relay } from "./relay";

export async function signUp() {
  const user = crypto.randomUUID();
  await relay.setBudget(user, { amount: "0.06", period: "total" });
  await openAccount(user);
}

export async function readToken() {
  return relay.createToken({ user: await requireUser() });
}

export async function uploadToken() {
  const upload = { bytes_max: 10_000_000, content_types: ["image/png", "image/jpeg"] };
  return relay.createToken({ user: await requireUser(), upload });
}

/** The same photo and prompt give the same keys, so a form that is sent twice is paid for once. */
export async function paint(photo: string, prompt: string, failOne: boolean) {
  const user = await requireUser();
  const group = `${user}:${photo}:${createHash("sha256").update(`${failOne}:${prompt}`).digest("hex")}`;
  const jobs = [0, 1, 2, 3].map((seed) => ({
    ...order(user, "paint", { image: { $asset: photo }, prompt, seed }, failOne && seed === 0 ? "failed" : undefined),
    key: `${group}:${seed}`,
    group,
  }));
  const outcomes = await relay.submitBatch(jobs);
  if (outcomes.some((outcome) => !(outcome instanceof ApiError))) await relay.closeGroup(group);
  return explain(outcomes.find((outcome) => outcome instanceof ApiError));
}

export async function upscale(jobId: string) {
  const [user, picked] = [await requireUser(), await relay.get(jobId)];
  if (picked.user !== user || picked.state !== "completed") throw new Error("Pick one of your own pictures.");
  const job = order(user, "upscale", { image: { $asset: picked.output_assets[0].asset_id } });
  return relay.submit({ ...job, key: `upscale:${jobId}` }).then(() => explain(), explain);
}

export async function deleteUser() {
  const user = await requireUser();
  await relay.eraseUser(user);
  await relay.deleteBudget(user);
  await closeAccount(user);
}

/** Render the page again, with its new jobs and charges. */
export async function update() {
  refresh();
}

function explain(refusal?: unknown) {
  refresh();
  if (refusal instanceof ApiError)
    return refusal.code === "budget_exceeded" ? "Your budget is used up." : refusal.message;
  if (refusal) throw refusal;
}
