// These tests run from pytest, which starts an installation and sets JOBRELAY_URL, JOBRELAY_API_KEY and SIM_URL.

import { Client } from "jobrelay";

export const relay = new Client();
export const unique = (): string => crypto.randomUUID();

/** A request with a prompt and a key of its own. `sim` steers the simulator. */
export function order(sim: object = {}) {
  return { provider: "replicate", model: "acme/painter", input: { prompt: unique(), sim }, key: unique() };
}

export async function all<Item>(items: AsyncIterable<Item>): Promise<Item[]> {
  const list = [];
  for await (const item of items) list.push(item);
  return list;
}

export async function billsFor(prompt: string): Promise<{ input: Record<string, unknown> }[]> {
  const { bills } = await (await fetch(`${process.env.SIM_URL}/_sim/report`)).json();
  return bills.filter((bill: { input: { prompt: string } }) => bill.input.prompt === prompt);
}

/** A client whose requests reach the real server, and whose answers pass through `damage`. */
export function behind(damage: (answer: Response, turn: number) => Response | Promise<Response>) {
  const requests: Headers[] = [];
  const client = new Client({
    fetch: async (url, request) => {
      const turn = requests.push(new Headers(request?.headers)) - 1;
      return damage(await fetch(url, request), turn);
    },
  });
  return { client, requests };
}

/** The same answer a byte at a time. Its connection breaks once `isEnough` holds for what has passed. */
export function cutShort(answer: Response, isEnough: (passed: Buffer) => boolean): Response {
  async function* bytes() {
    const passed: number[] = [];
    for await (const chunk of answer.body as unknown as AsyncIterable<Uint8Array>) {
      for (const byte of chunk) {
        if (isEnough(Buffer.from(passed))) throw new TypeError("terminated");
        passed.push(byte);
        yield Uint8Array.of(byte);
      }
    }
  }
  return new Response(bytes() as unknown as ReadableStream, answer);
}
