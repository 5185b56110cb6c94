import { Credentials, type TokenSource } from "./credentials.js";
import { ApiError, JobrelayError, Unreachable } from "./errors.js";
import { Retries } from "./retries.js";
import type { CallOptions } from "./routes.js";

const DEFAULT_URL = "http://127.0.0.1:8700";
// An idle stream gets a comment well within this time.
const SILENCE_SECONDS = 30;
const KEY = /^(?! )[ -~]{1,255}(?<! )$/;

// Browsers and some edge runtimes have no `process`.
const environment = () => (globalThis as { process?: { env?: Record<string, string | undefined> } }).process?.env;

export interface ClientOptions {
  /** The default is `JOBRELAY_URL`, and then `http://127.0.0.1:8700`. */
  url?: string;
  /** For servers only. The default is `JOBRELAY_API_KEY`. */
  apiKey?: string;
  /** For browsers, in place of a key: a token from `createToken`, or a function that gets one. */
  token?: string | TokenSource;
  /** How long a call goes on retrying after its first failure. The default is 60. */
  retrySeconds?: number;
  fetch?: typeof fetch;
}

export interface Call extends CallOptions {
  method: string;
  path: string;
  query?: object;
  /** A blob is sent as it is, and anything else as JSON. */
  body?: unknown;
  key?: string;
  waitSeconds?: number;
  headers?: Record<string, string>;
}

type Encoded = Call & { body?: Blob | string };

/** Sends requests, and turns each way in which one can fail into an error of this package. */
export class Connection {
  readonly #url: string;
  readonly #credentials: Credentials;
  readonly #retrySeconds: number;
  readonly #fetch: typeof fetch;

  constructor(options: ClientOptions) {
    this.#url = (options.url || environment()?.JOBRELAY_URL || DEFAULT_URL).replace(/\/+$/, "");
    if (!/^https?:\/\/[^\s?#@]+$/.test(this.#url)) {
      throw new JobrelayError("jobrelay's URL must start with http:// or https://, and have no query or login.");
    }
    // A token that turns out to be undefined must not fall back to the key, which may do far more.
    const secret = "token" in options ? options.token : (options.apiKey ?? environment()?.JOBRELAY_API_KEY);
    this.#credentials = new Credentials(secret ?? "");
    this.#retrySeconds = options.retrySeconds ?? 60;
    // A browser refuses `fetch` as the method of another object.
    this.#fetch = (url, request) => (options.fetch ?? fetch)(url, request);
  }

  retries({ retrySeconds = this.#retrySeconds, signal }: CallOptions): Retries {
    return new Retries(retrySeconds, signal);
  }

  /** Send a call until it is answered. Every try has the same bytes and key, so nothing is paid twice. */
  async json(call: Call): Promise<unknown> {
    const retries = this.retries(call);
    const body = encoded(call.body);
    while (true) {
      try {
        const chunks = [];
        for await (const chunk of this.once({ ...call, body })) chunks.push(chunk);
        return this.parse((await new Blob(chunks).text()) || "null");
      } catch (error) {
        await retries.after(error);
      }
    }
  }

  parse(text: string): unknown {
    try {
      return JSON.parse(text);
    } catch (cause) {
      throw new JobrelayError(`The answer from ${this.#url} is not jobrelay's.`, { cause });
    }
  }

  /** Try a call once, and yield the body of its answer. The request is closed when the caller stops reading. */
  async *once(call: Encoded): AsyncGenerator<Uint8Array<ArrayBuffer>> {
    call.signal?.throwIfAborted();
    const [url, headers] = [this.#url + call.path + queryOf(call.query), headersOf(call)];
    const closer = new AbortController();
    const close = () => closer.abort(call.signal?.reason);
    call.signal?.addEventListener("abort", close);

    /** Only the time spent waiting for the server counts as silence, so a slow reader breaks nothing. */
    const heard = async <Result>(work: Promise<Result>, seconds = SILENCE_SECONDS) => {
      const timer = setTimeout(() => closer.abort(new Error(`silent for ${seconds} seconds`)), seconds * 1000);
      try {
        return await work;
      } catch (cause) {
        throw this.#unreachable(cause);
      } finally {
        clearTimeout(timer);
      }
    };

    const send = async (secret: Promise<string>) => {
      const token = await secret.catch((error) => {
        // This is how `fetch` fails, and so how a token's source does while its backend restarts.
        throw error instanceof TypeError ? new Unreachable("Cannot get a token.", { cause: error }) : error;
      });
      const request: RequestInit = {
        method: call.method,
        body: call.body,
        headers: { ...headers, authorization: `Bearer ${token}` },
        signal: closer.signal,
        // Next.js would cache a read, and a browser's cache would queue it behind a wait on the same job.
        cache: "no-store",
      };
      return heard(this.#fetch(url, request), answerSeconds(call));
    };

    try {
      const secret = this.#credentials.current();
      let response = await send(secret);
      if (response.status === 401 && this.#credentials.isRenewable) {
        await heard(response.text());
        this.#credentials.discard(secret);
        response = await send(this.#credentials.current());
      }
      if (!response.ok) throw this.#refusal(response, await heard(response.text()));
      const reader = response.body?.getReader();
      while (reader) {
        const { done, value } = await heard(reader.read());
        if (done) return;
        yield value;
      }
    } finally {
      call.signal?.removeEventListener("abort", close);
      closer.abort();
    }
  }

  #unreachable(cause: unknown): Unreachable {
    // A browser does not tell a page whether it was the network or CORS that failed.
    const hint = "document" in globalThis ? " Is this page's origin in server.cors_origins?" : "";
    return new Unreachable(`Cannot reach jobrelay at ${this.#url}: ${(cause as Error)?.message}.${hint}`, { cause });
  }

  #refusal({ status, headers }: Response, text: string): ApiError {
    const problem = headers.get("content-type")?.startsWith("application/problem+json") ? this.parse(text) : {};
    const ofProxy = { status, code: "unknown", detail: `${this.#url} answered ${status}.` };
    return new ApiError({ ...ofProxy, ...(problem as object) }, Number(headers.get("retry-after")) || 0);
  }
}

function encoded(body: unknown): Blob | string | undefined {
  if (body === undefined || body instanceof Blob) return body;
  return JSON.stringify(body, function (name, value) {
    const given = this[name];
    // JSON would hold `{}` or a list of numbers, and the job would be paid for without its file.
    if (given instanceof Blob || given instanceof ArrayBuffer || ArrayBuffer.isView(given)) {
      throw new JobrelayError(`\`${name}\` holds a file. Upload it, and send \`{ $asset: asset.asset_id }\` instead.`);
    }
    return value;
  });
}

/** `fetch` shows no progress while it sends, so a body gets the time that a slow phone would need. */
function answerSeconds({ body = "", waitSeconds = 0 }: Encoded): number {
  const size = typeof body === "string" ? body.length : body.size;
  return SILENCE_SECONDS + waitSeconds + Math.min(Math.round(size / 20_000), 86_400);
}

function headersOf({ body, headers, key, waitSeconds }: Encoded): Record<string, string> {
  if (key !== undefined && !(typeof key === "string" && KEY.test(key))) {
    throw new JobrelayError("A key is 1 to 255 printable ASCII characters, with no space at either end.");
  }
  return {
    ...headers,
    ...(typeof body === "string" && { "content-type": "application/json" }),
    ...(key && { "idempotency-key": key }),
    ...(waitSeconds && { prefer: `wait=${waitSeconds}` }),
  };
}

function queryOf(query: object = {}): string {
  const pairs = Object.entries(query).flatMap(([name, values]) =>
    [values ?? []].flat().map((value) => [name, value instanceof Date ? value.toISOString() : String(value)]),
  );
  return pairs.length ? `?${new URLSearchParams(pairs)}` : "";
}
