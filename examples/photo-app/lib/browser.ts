import { Client } from "jobrelay";
import { useJob } from "jobrelay/react";
import { readToken, uploadToken } from "./actions";

export const newReader = (url?: string) => new Client({ url, token: readToken });
export type Reader = Client;

/** Progress and files come straight from jobrelay, so they go on while the backend is down. */
export function usePicture(reader: Reader, jobId: string) {
  const { job, progress, error } = useJob(reader, jobId);
  const src = job?.output_assets[0]?.url;
  return { state: error?.message ?? job?.state, hasEnded: Boolean(job?.finished_at), progress, src };
}

export async function upload(url: string | undefined, photo: File) {
  return (await new Client({ url, token: uploadToken }).upload(photo)).asset_id;
}
