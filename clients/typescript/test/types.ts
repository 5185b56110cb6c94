// `tsc` checks this file, and nothing runs it.

import type { Client, Schemas } from "jobrelay";

interface Input {
  prompt: string;
}

export const generated: [Schemas["JobRequest"], Schemas["LinkRequest"]] = [
  { provider: "replicate", model: "acme/painter", input: { prompt: "fox" }, metadata: { page: 4 } },
  {},
];

export async function calls(relay: Client, input: Input) {
  await relay.submit({ route: "paint", input, key: "order-1" });
  await relay.submit({ route: "paint", input, source: { id: "atlas", version: 3 } });
  (await relay.send("get", "/v1/reviews", { query: { reason: "no_proof" } })).items[0]?.review_id.toString();
  // @ts-expect-error A job needs a key or a source.
  await relay.submit({ route: "paint", input });
  // @ts-expect-error There is no such field.
  await relay.submit({ route: "paint", input, key: "order-1", usr: "alice" });
  // @ts-expect-error There is no such state.
  relay.list({ state: ["done"] });
  // @ts-expect-error The route has no such method.
  await relay.send("put", "/v1/jobs");
}
