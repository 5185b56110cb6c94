import assert from "node:assert/strict";
import { test } from "node:test";
import { Client, type JobView, Unreachable, watchJob } from "jobrelay";
import { all, behind, billsFor, cutShort, order, relay, unique } from "./support.js";

const lost = () => Promise.reject(new TypeError("fetch failed"));
const fromProxy = (status: number, headers = {}) => new Response("<h1>Sorry</h1>", { status, headers });

test("a create whose answers are lost is paid for once", async () => {
  const faults = [lost, () => fromProxy(502), () => fromProxy(429), (it: Response) => cutShort(it, () => true)];
  const { client, requests } = behind((answer, turn) => faults[turn]?.(answer) ?? answer);
  const request = order();
  const pending = client.submit(request);
  const { prompt } = request.input;
  request.input.prompt = "changed by the caller while it is retried";
  assert.equal((await relay.wait((await pending).job_id)).state, "completed");
  assert.deepEqual([requests.length, (await billsFor(prompt)).length], [5, 1]);
});

test("an upload whose answer is lost is stored once, without a key from the caller", async () => {
  const user = unique();
  const { client } = behind((answer, turn) => (turn ? answer : lost()));
  await client.upload(new Blob(["a sketch"]), { user });
  assert.equal((await relay.eraseUser(user)).files_erased, 1);
});

test("retries end, and other failures are not retried", async () => {
  await assert.rejects(new Client({ fetch: lost, retrySeconds: 0.2 }).get("job_1"), Unreachable);
  const answers: [() => Response, object][] = [
    [() => fromProxy(503, { "retry-after": "3600" }), { status: 503, code: "unknown", retryAfterSeconds: 3600 }],
    [() => fromProxy(500), { status: 500, code: "unknown" }],
    [() => fromProxy(200), { message: /is not jobrelay's/ }],
  ];
  for (const [answer, error] of answers) {
    const { client, requests } = behind(answer);
    await assert.rejects(client.get("job_1"), error);
    assert.equal(requests.length, 1);
  }
});

test("a server that falls silent counts as unreachable", async (context) => {
  context.mock.timers.enable({ apis: ["setTimeout"] });
  const silent: typeof fetch = (_, request) =>
    new Promise((_, reject) => {
      request?.signal?.addEventListener("abort", () => reject(request.signal?.reason));
      setImmediate(() => context.mock.timers.tick(30_000));
    });
  await assert.rejects(new Client({ fetch: silent, retrySeconds: 0 }).get("job_1"), /silent for 30 seconds/);
});

test("a stream that breaks inside a character goes on with no text lost or repeated", async () => {
  const tokens = ["Ein", " 🦊", " läuft", "\n\n", "🌲"];
  const { job_id } = await relay.submit(order({ tokens, run_seconds: 1 }));
  // Each of the first two connections breaks after the first byte of an emoji.
  const { client, requests } = behind((it, turn) => cutShort(it, (passed) => turn < 2 && passed.at(-1) === 0xf0));
  const events = await all(client.live(job_id));
  assert.equal(events.map((event) => (event.kind === "output" ? event.text : "")).join(""), tokens.join(""));
  assert.deepEqual([events.at(-1)?.kind, requests.length, requests[2]?.get("last-event-id")], ["end", 3, "3"]);
});

test("logs are not repeated after a break, and progress is a number", async () => {
  const { job_id } = await relay.submit(order({ hold: true, logs_bytes: 21, bar_seconds: 0.001 }));
  const { client } = behind((it, turn) => cutShort(it, (passed) => !turn && passed.includes("data: 1.0\n")));
  let logs = "";
  for await (const event of client.live(job_id)) {
    if (event.kind === "logs") logs += event.text;
    // Only the second connection gets this far, and it has sent the logs again by then.
    if (event.kind === "progress" && event.progress === 1) await relay.cancel(job_id);
  }
  assert.deepEqual([logs.match(/Simulated/g)?.length, logs.match(/100%/g)?.length], [1, 1]);
});

test("a timeline and a download resume", async () => {
  const job = await relay.run(order({ file_bytes: 1000 }));
  const { client, requests } = behind((it) => cutShort(it, (passed) => passed.toString().endsWith("}\n\n")));
  assert.deepEqual(await all(client.events(job.job_id)), await all(relay.events(job.job_id)));
  assert.ok(requests.length > 2);

  const [asset] = job.output_assets;
  assert.ok(asset);
  const downloads = behind((it) => cutShort(it, (passed) => passed.length === 400));
  assert.equal((await downloads.client.download(asset)).size, 1000);
  const ranges = downloads.requests.map((headers) => headers.get("range"));
  assert.deepEqual(ranges, [null, "bytes=400-", "bytes=800-"]);
});

test("a watch goes on after an outage that is longer than the client's retries", async () => {
  const { job_id } = await relay.submit(order({ hold: true }));
  let [hasRead, failures] = [false, 0];
  const flaky: typeof fetch = async (url, request) => {
    if (!String(url).endsWith("/live")) return fetch(url, request);
    if (!hasRead || ++failures < 3) return lost();
    await relay.cancel(job_id);
    return fetch(url, request);
  };
  const last = await new Promise<JobView>((resolve) => {
    watchJob(new Client({ fetch: flaky, retrySeconds: 0 }), job_id, (view) => {
      hasRead = true;
      if (view.error || view.job?.finished_at) resolve(view);
    });
  });
  assert.deepEqual([last.error, last.job?.state], [undefined, "canceled"]);
});

test("a watch outlives its token, and a backend that is down when the next one is due", async () => {
  const { job_id } = await relay.submit(order({ hold: true }));
  let asked = 0;
  async function token() {
    if (++asked === 2) return lost();
    if (asked === 3) await relay.cancel(job_id);
    return relay.createToken({ job_ids: [job_id], expires_in_seconds: asked === 1 ? 1 : 600 });
  }
  const last = await new Promise<JobView>((resolve) => {
    watchJob(new Client({ token }), job_id, (view) => (view.error || view.job?.finished_at) && resolve(view));
  });
  assert.deepEqual([last.error, last.job?.state, asked], [undefined, "canceled", 3]);
});
