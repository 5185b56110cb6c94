import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer } from "node:http";
import type { AddressInfo } from "node:net";
import { buffer } from "node:stream/consumers";
import { test } from "node:test";
import { InvalidCallback, verifyCallback } from "jobrelay";
import { order, relay, unique } from "./support.js";

/** The callback that jobrelay posts to the URL that `cause` is given. */
async function received(cause: (url: string) => Promise<unknown>) {
  const server = createServer().listen(0, "127.0.0.1");
  try {
    await once(server, "listening");
    const url = `http://127.0.0.1:${(server.address() as AddressInfo).port}`;
    const [[request, response]] = await Promise.all([once(server, "request"), cause(url)]);
    const body = await buffer(request);
    await once(response.setHeader("connection", "close").end(), "finish");
    return { headers: request.headers as Record<string, string>, body };
  } finally {
    server.close();
  }
}

test("a job's callback verifies with either secret of a rotation, and only as it was sent", async (context) => {
  const previous = await relay.callbackSecret();
  await relay.send("post", "/v1/callback-secret/rotate", { body: { from_generation: 1 } });
  const secret = await relay.callbackSecret();
  const request = { ...order(), metadata: { note: "🦊" } };
  const { headers, body } = await received((callback_url) => relay.submit({ ...request, callback_url }));

  const event = await verifyCallback({ headers, body }, secret);
  assert.deepEqual("job_id" in event.data && event.data.metadata, request.metadata);
  assert.deepEqual(await verifyCallback({ headers, body: body.toString() }, previous), event);
  const standard = new Request("http://127.0.0.1", { method: "POST", headers, body: body.toString() });
  assert.deepEqual(await verifyCallback(standard, secret), event);

  const altered = [
    { headers, body: `${body} ` },
    { headers, body: event as never },
    { headers: {}, body },
    { headers: { ...headers, "webhook-id": "evt_other" }, body },
    { headers: { ...headers, "webhook-timestamp": "soon" }, body },
    { headers: { ...headers, "webhook-signature": "v1,!!! v1, v1,A=== v2,AAAA" }, body },
  ];
  for (const callback of altered) await assert.rejects(verifyCallback(callback, secret), InvalidCallback);
  await assert.rejects(verifyCallback({ headers, body }, "whsec_b3RoZXI="), InvalidCallback);
  await assert.rejects(verifyCallback({ headers, body }, "whsec_"), { name: "JobrelayError" });
  for (const seconds of [301, -301]) {
    context.mock.method(Date, "now", () => (Number(headers["webhook-timestamp"]) + seconds) * 1000);
    await assert.rejects(verifyCallback({ headers, body }, secret), /five minutes/);
    context.mock.restoreAll();
  }
});

test("a group's callback verifies", async () => {
  const group = unique();
  await relay.submit({ ...order(), group });
  const callback = await received((callback_url) => relay.closeGroup(group, { callback_url }));
  const { data } = await verifyCallback(callback, await relay.callbackSecret());
  assert.deepEqual("states" in data && [data.group, data.states.completed], [group, 1]);
});
