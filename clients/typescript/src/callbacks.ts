import { InvalidCallback, JobrelayError } from "./errors.js";
import type { CallbackEvent } from "./types.js";

const AGE_SECONDS_MAX = 300;

/** For frameworks that have no `Request`, such as Express. `body` is the raw one, and not parsed JSON. */
export interface RawCallback {
  headers: Headers | Record<string, string | string[] | undefined>;
  body: string | Uint8Array;
}

/** The event of a callback that was signed with `secret` within five minutes. Throws `InvalidCallback` otherwise. */
export async function verifyCallback(request: Request | RawCallback, secret: string): Promise<CallbackEvent> {
  const keyBytes = fromBase64(secret, "whsec_");
  if (!keyBytes) throw new JobrelayError("A callback secret is whsec_ and then base64.");
  const headers = new Headers(request.headers as HeadersInit);
  const [id, timestamp, signatures] = ["id", "timestamp", "signature"].map((name) => headers.get(`webhook-${name}`));
  if (!id || !timestamp || !signatures) throw new InvalidCallback("A webhook-* header is missing.");
  if (!(Math.abs(Date.now() / 1000 - Number(timestamp)) <= AGE_SECONDS_MAX)) {
    throw new InvalidCallback("The timestamp is not within five minutes of this machine's clock.");
  }

  const body = "arrayBuffer" in request ? await request.arrayBuffer() : request.body;
  if (typeof body !== "string" && !body?.byteLength) {
    throw new InvalidCallback("The body is empty or was parsed. Its signature covers the raw bytes.");
  }
  const signed = await new Blob([`${id}.${timestamp}.`, body as BlobPart]).arrayBuffer();
  const key = await crypto.subtle.importKey("raw", keyBytes, { name: "HMAC", hash: "SHA-256" }, false, ["verify"]);
  // For a day after a rotation there are two signatures. `verify` compares in constant time.
  for (const offered of signatures.split(" ")) {
    const signature = fromBase64(offered, "v1,");
    if (signature && (await crypto.subtle.verify("HMAC", key, signature, signed))) {
      return JSON.parse(await new Blob([body as BlobPart]).text());
    }
  }
  throw new InvalidCallback("No signature matches this secret.");
}

function fromBase64(text: string | undefined, prefix: string): Uint8Array<ArrayBuffer> | undefined {
  const encoded = text?.startsWith(prefix) ? text.slice(prefix.length) : "";
  if (!encoded || encoded.length % 4 || !/^[A-Za-z0-9+/]+={0,2}$/.test(encoded)) return undefined;
  return Uint8Array.from(atob(encoded), (character) => character.charCodeAt(0));
}
