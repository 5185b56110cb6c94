import { InvalidCallback, verifyCallback } from "jobrelay";
import { book, relay } from "../../lib/relay";

/** Books a job whose page is closed. jobrelay sends the callback again until this answers. */
export async function POST(request: Request) {
  try {
    const { data } = await verifyCallback(request, await relay.callbackSecret());
    if ("job_id" in data) book(data);
    return new Response();
  } catch (error) {
    if (error instanceof InvalidCallback) return new Response(error.message, { status: 401 });
    throw error;
  }
}
