import assert from "node:assert/strict";
import { test } from "node:test";
import { ApiError, Client, type Job, WaitTimeout } from "jobrelay";
import { all, behind, billsFor, order, relay, unique } from "./support.js";

const PNG_START = Buffer.from("89504e47", "hex");

test("a job runs once under its key, and its file is served", async () => {
  const request = { ...order(), metadata: { page: 4 } };
  const job = await relay.run(request, { links: true });
  assert.deepEqual([job.state, job.metadata], ["completed", { page: 4 }]);
  assert.equal((await relay.submit(request)).job_id, job.job_id);
  assert.equal((await billsFor(request.input.prompt)).length, 1);
  await assert.rejects(relay.submit({ ...request, input: {} }), {
    name: "ApiError",
    status: 409,
    code: "key_conflict",
  });

  const [asset] = job.output_assets;
  assert.ok(asset);
  const bytes = Buffer.from(await (await relay.download(asset)).arrayBuffer());
  assert.deepEqual(bytes.subarray(0, 4), PNG_START);
  for (const url of [asset.url, (await relay.link(asset.asset_id, { expires_in_seconds: 600 })).url]) {
    assert.deepEqual(Buffer.from(await (await fetch(url)).arrayBuffer()), bytes);
  }
  await relay.revokeLinks(asset.asset_id);
  assert.equal((await fetch(asset.url, { method: "HEAD" })).ok, false);
  await assert.rejects(relay.download({ ...asset, sha256: "0".repeat(64) }), /do not match/);
  assert.equal((await relay.send("get", "/v1/jobs/{job_id}/events", { path: job })).operations.length, 1);
});

test("a wait times out or is aborted, and the job is canceled, retried and erased", async () => {
  const { job_id } = await relay.submit(order({ hold: true }));
  await assert.rejects(relay.wait(job_id, { timeoutSeconds: 0.1 }), (error) => {
    return error instanceof WaitTimeout && error.last.job_id === job_id;
  });
  await assert.rejects(relay.wait(job_id, { signal: AbortSignal.timeout(50) }), { name: "TimeoutError" });
  await relay.cancel(job_id);
  assert.equal((await relay.wait(job_id)).state, "canceled");
  assert.equal((await relay.retry(job_id)).retry_of, job_id);
  assert.equal((await relay.eraseJob(job_id)).jobs_erased, 2);
  assert.ok((await relay.get(job_id)).erased_at);
});

test("an upload becomes a job's input", async () => {
  const asset = await relay.upload(new File(["a sketch"], "näme.txt", { type: "text/plain" }));
  assert.deepEqual([asset.name, asset.size], ["näme.txt", 8]);
  const [key, bytes] = [unique(), Buffer.from("some bytes").subarray(5)];
  assert.equal(await (await relay.download(await relay.upload(bytes, { key }))).text(), "bytes");
  await assert.rejects(relay.upload(new ArrayBuffer(1), { key }), { status: 409 });

  const prompt = unique();
  await relay.run({ ...order(), input: { prompt, image: { $asset: asset.asset_id } } });
  const [bill] = await billsFor(prompt);
  assert.equal(await (await fetch(String(bill?.input.image))).text(), "a sketch");
  assert.equal((await relay.eraseUpload(asset.asset_id)).files_erased, 1);
});

test("a source stands in for a key, and is erased", async () => {
  const source = { id: unique(), version: 1 };
  await relay.submit({ ...order(), key: undefined, source });
  assert.equal((await relay.eraseSource(source.id)).jobs_erased, 1);
});

test("a batch meets a budget, its group ends, and its user is erased", async () => {
  const [user, group] = [`ü/${unique()}?#`, `a b/${unique()}`];
  const since = new Date(Date.now() - 86_400_000);
  await relay.setBudget(user, { amount: "0.75", period: "total" });
  const outcomes = await relay.submitBatch([0, 1, 2, 3].map(() => ({ ...order(), user, group })));
  const jobs = outcomes.filter((it): it is Job => !(it instanceof ApiError));
  const refusals = outcomes.filter((it) => it instanceof ApiError).map((it) => [it.status, it.code]);
  assert.deepEqual([jobs.length, refusals], [3, [[402, "budget_exceeded"]]]);

  await assert.rejects(relay.waitForGroup(group, { timeoutSeconds: 0 }), WaitTimeout);
  await relay.closeGroup(group);
  assert.equal((await relay.waitForGroup(group)).states.completed, 3);
  assert.equal(Number((await relay.getBudget(user)).used), 0.75);
  const [row] = (await relay.usage({ by: "user", user })).items;
  assert.deepEqual([row?.user, row?.jobs], [user, 3]);
  const listed = await all(relay.list({ user, since, state: ["completed", "failed"], limit: 2 }));
  assert.deepEqual(listed.map((it) => it.job_id).sort(), jobs.map((it) => it.job_id).sort());

  assert.equal((await relay.eraseUser(user)).jobs_erased, 3);
  await relay.deleteBudget(user);
  await assert.rejects(relay.getBudget(user), { status: 404 });
});

test("a group is canceled", async () => {
  const group = unique();
  const { job_id } = await relay.submit({ ...order({ hold: true }), group });
  await relay.cancelGroup(group);
  assert.equal((await relay.wait(job_id)).state, "canceled");
  assert.equal((await relay.getGroup(group)).states.canceled, 1);
});

test("a batch of over 1,000 is sent in parts, and keeps its order", async () => {
  const refused = Array.from({ length: 1000 }, () => ({ ...order(), provider: "unknown" }));
  const last = order();
  const outcomes = await relay.submitBatch([...refused, last]);
  assert.equal((outcomes.pop() as Job).request_key, last.key);
  assert.deepEqual([outcomes.length, outcomes.every((it) => it instanceof ApiError)], [1000, true]);
});

test("a batch of megabytes is sent in parts", async () => {
  const big = { ...order(), provider: "unknown", input: { text: "x".repeat(1_500_000) } };
  const { client, requests } = behind((answer) => answer);
  assert.deepEqual([(await client.submitBatch([big, big, order()])).length, requests.length], [3, 2]);
});

test("a token reads its jobs or makes its upload, and creates nothing", async () => {
  const { job_id } = await relay.submit(order());
  const reader = new Client({ token: (await relay.createToken({ job_ids: [job_id] })).token });
  const [url] = (await reader.wait(job_id)).output as [string];
  assert.equal((await (await fetch(url)).blob()).type, "image/png");
  await assert.rejects(reader.submit(order()), { status: 403 });

  const upload = { bytes_max: 10, content_types: ["text/plain"] };
  const uploader = new Client({ token: () => relay.createToken({ upload }) });
  await assert.rejects(uploader.upload(new Blob(["over ten bytes"], { type: "text/plain" })), { status: 413 });
  assert.equal((await uploader.upload(new Blob(["small"], { type: "text/plain" }))).size, 5);
});

test("a mistake is named before anything is sent", async () => {
  const client = new Client({ fetch: () => assert.fail("A request was sent.") });
  const missing = undefined as unknown as string;
  const mistakes: [() => Promise<unknown>, RegExp][] = [
    [() => client.eraseUser(missing), /`user` is given, but has no value/],
    [() => client.eraseSource(""), /`source_id` is given/],
    [() => client.eraseJob(missing), /cannot be the `job_id`/],
    [() => all(client.list({ user: missing })), /`user` is given/],
    [() => client.usage({ user: "" }), /`user` is given/],
    [() => client.createToken({ user: missing }), /`user` is given/],
    [() => client.deleteBudget(".."), /cannot be the `user`/],
    [() => client.submit({ ...order(), key: "schlüssel" }), /printable ASCII/],
    [() => client.submit({ ...order(), input: { image: Buffer.from("bytes") } }), /`image` holds a file/],
    [() => client.submit({ ...order(), input: { images: [new Blob([])] } }), /holds a file/],
    [() => client.upload("photo.png" as unknown as Blob), /Upload a Blob/],
    [() => new Client({ token: missing }).get("job_1"), /No usable API key or token/],
    [() => new Client({ apiKey: "jr_a\nb" }).get("job_1"), /No usable API key or token/],
    [async () => new Client({ url: "127.0.0.1:8700" }), /must start with http/],
  ];
  for (const [mistake, message] of mistakes) await assert.rejects(mistake, { name: "JobrelayError", message });
});
