import { type ClientOptions, Connection } from "./connection.js";
import { ApiError, JobrelayError, WaitTimeout } from "./errors.js";
import { type Answer, type CallOptions, checkScopes, type Method, type Parts, type Path, pathOf } from "./routes.js";
import { hex, type LiveEvent, liveEvents, type TimelineEvent, timelineEvents, wholeFile } from "./streams.js";
import type * as api from "./types.js";

// This is under the idle limit of most proxies.
const WAIT_STEP_SECONDS = 25;
const BATCH_JOBS_MAX = 1000;
// A character is up to three bytes, so this is well under the default of `limits.body_bytes_max`.
const BATCH_CHARS_MAX = 2 * 1024 * 1024;

export interface ReadOptions extends CallOptions {
  /** Give the job's files links that need no key, for `<img>`. A token's reads always have them. */
  links?: boolean;
}

export interface WaitOptions extends CallOptions {
  /** After this long, throw `WaitTimeout`. The default is no limit. */
  timeoutSeconds?: number;
}

export interface UploadOptions extends CallOptions {
  /** The same key and bytes return the same asset. */
  key?: string;
  /** The default is a `File`'s own. */
  name?: string;
  user?: string;
}

export class Client {
  readonly #connection: Connection;

  constructor(options: ClientOptions = {}) {
    this.#connection = new Connection(options);
  }

  /** Call any route that answers in JSON, typed by /openapi.json. */
  async send<P extends Path, M extends Method<P>>(method: M, route: P, parts: Parts<P, M> = {}): Promise<Answer<P, M>> {
    const call = { ...parts, method: method.toUpperCase(), path: pathOf(route, parts.path) };
    return (await this.#connection.json(call)) as Answer<P, M>;
  }

  // Jobs

  /** Record a job. The same key or source returns the same job, however often it is sent. */
  submit({ key, ...body }: api.JobRequest, options: CallOptions = {}): Promise<api.Job> {
    return this.send("post", "/v1/jobs", { ...options, body: body as api.Schemas["JobRequest"], key });
  }

  /** Submit a job, and wait for its end. */
  async run(request: api.JobRequest, options: WaitOptions & ReadOptions = {}): Promise<api.Job> {
    return this.wait((await this.submit(request, options)).job_id, options);
  }

  /** Submit many jobs. Each is accepted or refused by itself, so each place in the answer holds a job or an error. */
  async submitBatch(requests: api.JobRequest[], options: CallOptions = {}): Promise<(api.Job | ApiError)[]> {
    const outcomes = [];
    for (const jobs of inParts(requests as api.Schemas["KeyedJobRequest"][])) {
      const { items } = await this.send("post", "/v1/jobs/batch", { ...options, body: { jobs } });
      outcomes.push(...items.map(({ job, problem }) => job ?? new ApiError(problem as api.Problem)));
    }
    return outcomes;
  }

  get(job_id: string, { links, ...options }: ReadOptions = {}): Promise<api.Job> {
    return this.send("get", "/v1/jobs/{job_id}", { ...options, path: { job_id }, query: { links } });
  }

  /** The job at its end. A failed or canceled job is returned, not thrown. */
  wait(job_id: string, { links, timeoutSeconds, ...options }: WaitOptions & ReadOptions = {}): Promise<api.Job> {
    const parts = { ...options, path: { job_id }, query: { links } };
    const read = (waitSeconds: number) => this.send("get", "/v1/jobs/{job_id}", { ...parts, waitSeconds });
    return untilEnded(job_id, read, (job) => job.finished_at, timeoutSeconds);
  }

  /** Every job that matches, newest first. `limit` is the size of a page, so leave the loop to stop. */
  async *list(filters: api.JobFilters = {}, options: CallOptions = {}): AsyncGenerator<api.Job> {
    checkScopes(filters);
    let { cursor } = filters;
    do {
      const page = await this.send("get", "/v1/jobs", { ...options, query: { ...(filters as object), cursor } });
      yield* page.items;
      cursor = page.next_cursor;
    } while (cursor);
  }

  /** A job's text, logs and progress as they grow, and last the ended job. It resumes after a break. */
  live(job_id: string, { links, ...options }: ReadOptions = {}): AsyncGenerator<LiveEvent> {
    const path = pathOf("/v1/jobs/{job_id}/live", { job_id });
    return liveEvents(this.#connection, { ...options, method: "GET", path, query: { links } });
  }

  /** A job's timeline from its start, and last the ended job. It resumes after a break. */
  events(job_id: string, { links, ...options }: ReadOptions = {}): AsyncGenerator<TimelineEvent> {
    const path = pathOf("/v1/jobs/{job_id}/events", { job_id });
    return timelineEvents(this.#connection, { ...options, method: "GET", path, query: { links } });
  }

  /** Ask for a cancel. `wait` tells how the job ended. */
  cancel(job_id: string, options: CallOptions = {}): Promise<api.Job> {
    return this.send("post", "/v1/jobs/{job_id}/cancel", { ...options, path: { job_id } });
  }

  /** Run a failed or canceled job again, as a new job. Asking twice returns the same one. */
  retry(job_id: string, options: CallOptions = {}): Promise<api.Job> {
    return this.send("post", "/v1/jobs/{job_id}/retry", { ...options, path: { job_id } });
  }

  // Files

  /** Store an input file, for `{ $asset: asset.asset_id }`. In Node, `fs.openAsBlob` streams one from disk. */
  async upload(file: Blob | ArrayBuffer | Uint8Array, options: UploadOptions = {}): Promise<api.Asset> {
    if (!(file instanceof Blob || file instanceof ArrayBuffer || ArrayBuffer.isView(file))) {
      throw new JobrelayError("Upload a Blob, a File or bytes. A path or a stream could not be sent again.");
    }
    checkScopes(options);
    // Without a key, the retry of an unanswered upload would store it twice.
    const { key = hex(crypto.getRandomValues(new Uint8Array(16))), name = (file as File).name, user } = options;
    const body = file instanceof Blob ? file : new Blob([file as BlobPart]);
    const call = { ...options, method: "POST", path: pathOf("/v1/files"), query: { name, user }, body, key };
    return (await this.#connection.json(call)) as api.Asset;
  }

  /** A file in memory. It resumes after a break, and checks the SHA-256. */
  async download(asset: api.Asset, options: CallOptions = {}): Promise<Blob> {
    const path = pathOf("/v1/assets/{asset_id}", { asset_id: asset.asset_id });
    return wholeFile(this.#connection, { ...options, method: "GET", path }, asset);
  }

  /** A link to a file that needs no key. By default it lasts an hour. */
  link(
    asset_id: string,
    { expires_in_seconds, ...options }: api.Schemas["LinkRequest"] & CallOptions = {},
  ): Promise<api.Link> {
    return this.send("post", "/v1/assets/{asset_id}/link", {
      ...options,
      path: { asset_id },
      body: { expires_in_seconds },
    });
  }

  /** Revoke every link made so far to a file. */
  revokeLinks(asset_id: string, options: CallOptions = {}): Promise<api.Asset> {
    return this.send("delete", "/v1/assets/{asset_id}/link", { ...options, path: { asset_id } });
  }

  // Erasure

  /** Erase the input, output and files of a job and its retries, for good. An open job is canceled. */
  eraseJob(job_id: string, options: CallOptions = {}): Promise<api.Receipt> {
    return this.send("delete", "/v1/jobs/{job_id}", { ...options, path: { job_id } });
  }

  eraseUpload(asset_id: string, options: CallOptions = {}): Promise<api.Receipt> {
    return this.send("delete", "/v1/assets/{asset_id}", { ...options, path: { asset_id } });
  }

  /** Erase all of a user's jobs and uploads. */
  eraseUser(user: string, options: CallOptions = {}): Promise<api.Receipt> {
    return this.#eraseAll({ user }, options);
  }

  /** Erase the jobs of every version of a source. */
  eraseSource(source_id: string, options: CallOptions = {}): Promise<api.Receipt> {
    return this.#eraseAll({ source_id }, options);
  }

  async #eraseAll(body: api.Schemas["ErasureRequest"], options: CallOptions): Promise<api.Receipt> {
    checkScopes(body);
    const total = { jobs_erased: 0, files_erased: 0 };
    while (true) {
      const receipt = await this.send("post", "/v1/erasures", { ...options, body });
      total.jobs_erased += receipt.jobs_erased;
      total.files_erased += receipt.files_erased;
      if (!receipt.has_more) return { ...receipt, ...total };
    }
  }

  // Groups

  getGroup(group: string, options: CallOptions = {}): Promise<api.Group> {
    return this.send("get", "/v1/groups/{group}", { ...options, path: { group } });
  }

  /** Say that the group has all of its jobs. It ends when the last of them does. */
  closeGroup(
    group: string,
    { callback_url, ...options }: { callback_url?: string } & CallOptions = {},
  ): Promise<api.Group> {
    return this.send("post", "/v1/groups/{group}/close", { ...options, path: { group }, body: { callback_url } });
  }

  /** Close the group, and ask for a cancel of each of its open jobs. */
  cancelGroup(group: string, options: CallOptions = {}): Promise<api.Group> {
    return this.send("post", "/v1/groups/{group}/cancel", { ...options, path: { group }, body: {} });
  }

  /** The group at its end, which comes only once it is closed. */
  waitForGroup(group: string, { timeoutSeconds, ...options }: WaitOptions = {}): Promise<api.Group> {
    const parts = { ...options, path: { group } };
    const read = (waitSeconds: number) => this.send("get", "/v1/groups/{group}", { ...parts, waitSeconds });
    return untilEnded(`The group ${group}`, read, (now) => now.ended_at, timeoutSeconds);
  }

  // Money

  setBudget(user: string, body: api.BudgetRequest, options: CallOptions = {}): Promise<api.Budget> {
    return this.send("put", "/v1/users/{user}/budget", { ...options, path: { user }, body });
  }

  getBudget(user: string, options: CallOptions = {}): Promise<api.Budget> {
    return this.send("get", "/v1/users/{user}/budget", { ...options, path: { user } });
  }

  async deleteBudget(user: string, options: CallOptions = {}): Promise<void> {
    await this.send("delete", "/v1/users/{user}/budget", { ...options, path: { user } });
  }

  async usage(filters: api.UsageFilters = {}, options: CallOptions = {}): Promise<api.Usage> {
    checkScopes(filters);
    return this.send("get", "/v1/usage", { ...options, query: filters as object });
  }

  // Access

  /** A short-lived token for a browser, which reads some jobs or makes one upload. */
  async createToken(body: api.TokenRequest, options: CallOptions = {}): Promise<api.Token> {
    checkScopes(body);
    return this.send("post", "/v1/tokens", { ...options, body });
  }

  /** The secret for `verifyCallback`. */
  async callbackSecret(options: CallOptions = {}): Promise<string> {
    return (await this.send("get", "/v1/callback-secret", options)).secret;
  }
}

function inParts<Item>(items: Item[]): Item[][] {
  const parts: Item[][] = [];
  let chars = 0;
  for (const item of items) {
    const { length } = JSON.stringify(item);
    const part = parts.at(-1);
    if (part && part.length < BATCH_JOBS_MAX && chars + length <= BATCH_CHARS_MAX) {
      part.push(item);
      chars += length;
    } else {
      parts.push([item]);
      chars = length;
    }
  }
  return parts;
}

/** Split a long wait into short requests. */
async function untilEnded<Thing>(
  name: string,
  read: (waitSeconds: number) => Promise<Thing>,
  endOf: (thing: Thing) => string | null,
  timeoutSeconds = Number.POSITIVE_INFINITY,
): Promise<Thing> {
  const startedAt = performance.now();
  const secondsLeft = () => Math.max(timeoutSeconds - (performance.now() - startedAt) / 1000, 0);
  while (true) {
    const thing = await read(Math.ceil(Math.min(secondsLeft(), WAIT_STEP_SECONDS)));
    if (endOf(thing)) return thing;
    if (!secondsLeft()) throw new WaitTimeout(`${name} has not ended after ${timeoutSeconds} seconds.`, thing);
  }
}
