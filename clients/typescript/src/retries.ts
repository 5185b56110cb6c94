import { ApiError, Unreachable } from "./errors.js";

const RETRIED_STATUSES = [429, 502, 503, 504];
const FIRST_PAUSE_SECONDS = 0.1;
const LONGEST_PAUSE_SECONDS = 5;

export function sleep(seconds: number, signal?: AbortSignal): Promise<void> {
  return new Promise((resolve, reject) => {
    signal?.throwIfAborted();
    const stop = () => {
      clearTimeout(timer);
      reject(signal?.reason);
    };
    const timer = setTimeout(() => {
      signal?.removeEventListener("abort", stop);
      resolve();
    }, seconds * 1000);
    signal?.addEventListener("abort", stop, { once: true });
  });
}

/** The retries of one call, for up to `seconds` after the first of a run of failures. */
export class Retries {
  #tries = 0;
  #giveUpAt: number | undefined;

  constructor(
    private readonly seconds: number,
    private readonly signal?: AbortSignal,
  ) {}

  /** A stream that got further starts with a full allowance when it next breaks. */
  reset(): void {
    this.#tries = 0;
    this.#giveUpAt = undefined;
  }

  /** Wait until the next try is due. Throws the error if there is to be none. */
  async after(error: unknown): Promise<void> {
    this.signal?.throwIfAborted();
    const isRefusal = error instanceof ApiError;
    if (!(error instanceof Unreachable || (isRefusal && RETRIED_STATUSES.includes(error.status)))) throw error;
    const backoff = Math.min(FIRST_PAUSE_SECONDS * 2 ** this.#tries++, LONGEST_PAUSE_SECONDS);
    const pause = Math.max(isRefusal ? error.retryAfterSeconds : 0, backoff * (0.5 + Math.random() / 2));
    const now = performance.now() / 1000;
    this.#giveUpAt ??= now + this.seconds;
    if (now + pause > this.#giveUpAt) throw error;
    await sleep(pause, this.signal);
  }
}
