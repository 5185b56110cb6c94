import { JobrelayError } from "./errors.js";

/** Asks your own backend for a token. It is called again when the token expires. */
export type TokenSource = () => Promise<string | { token: string }>;

/** The secret that a client sends. Concurrent calls share one request for a token. */
export class Credentials {
  #source: TokenSource;
  #current: Promise<string> | undefined;
  readonly isRenewable: boolean;

  constructor(source: string | TokenSource) {
    this.isRenewable = typeof source !== "string";
    this.#source = typeof source === "string" ? async () => source : source;
  }

  current(): Promise<string> {
    this.#current ??= this.#load().catch((error) => {
      this.#current = undefined;
      throw error;
    });
    return this.#current;
  }

  /** Forget a secret that was refused, unless another call has already replaced it. */
  discard(refused: Promise<string>): void {
    if (this.#current === refused) this.#current = undefined;
  }

  async #load(): Promise<string> {
    const given = await this.#source();
    const secret = (typeof given === "string" ? given : given?.token)?.trim();
    // Otherwise `fetch` would throw an error that quotes the secret.
    if (!secret || !/^[!-~]+$/.test(secret)) {
      throw new JobrelayError("No usable API key or token. Set JOBRELAY_API_KEY, or pass `apiKey` or `token`.");
    }
    return secret;
  }
}
