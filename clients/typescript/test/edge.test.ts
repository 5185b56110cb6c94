import assert from "node:assert/strict";
import { createHmac } from "node:crypto";
import { test } from "node:test";
import { EdgeVM } from "@edge-runtime/vm";
import { buildSync } from "esbuild";
import { order } from "./support.js";

test("the client works in an edge runtime, which has nothing of Node's", async () => {
  const [bundle] = buildSync({
    entryPoints: ["jobrelay"],
    bundle: true,
    globalName: "jobrelay",
    write: false,
  }).outputFiles;
  const timestamp = String(Math.round(Date.now() / 1000));
  const signature = createHmac("sha256", "key").update(`evt_1.${timestamp}.{"id":"evt_1"}`).digest("base64");
  const headers = { "webhook-id": "evt_1", "webhook-timestamp": timestamp, "webhook-signature": `v1,${signature}` };
  const options = { url: process.env.JOBRELAY_URL, apiKey: process.env.JOBRELAY_API_KEY };

  const seen = await new EdgeVM().evaluate(`${bundle?.text}
    (async () => {
      const relay = new jobrelay.Client(${JSON.stringify(options)});
      const { job_id } = await relay.submit(${JSON.stringify(order())});
      let last;
      for await (last of relay.live(job_id));
      const copy = await relay.upload(await relay.download(last.job.output_assets[0]));
      const callback = { headers: ${JSON.stringify(headers)}, body: '{"id":"evt_1"}' };
      const event = await jobrelay.verifyCallback(callback, "whsec_" + btoa("key"));
      return [typeof process, last.job.state, copy.content_type, event.id].join();
    })()`);
  assert.equal(seen, "undefined,completed,image/png,evt_1");
});
