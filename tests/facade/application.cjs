// An application of the official JavaScript SDK. It prints what it saw, for the test to judge.
const { createHash } = require("node:crypto");
const { once } = require("node:events");
const { createServer } = require("node:http");
const Replicate = require("replicate");

const { auth, baseUrl, owner, version, tokens, upload } = JSON.parse(process.argv[2]);
const replicate = new Replicate({ auth, baseUrl });
const painter = `${owner}/painter`;
const sha256 = async (file) => createHash("sha256").update(Buffer.from(await (await file.blob()).arrayBuffer())).digest("hex");

const flows = {
  async run() {
    const files = await replicate.run(painter, { input: { prompt: `${owner} js run`, sim: { files: 2 } } });
    return Promise.all(files.map(sha256));
  },
  async versioned() {
    const input = { prompt: `${owner} js versioned`, sim: { run_seconds: 1.5 } };
    const files = await replicate.run(`${painter}:${version}`, { input, wait: { mode: "block", timeout: 1 } });
    return Promise.all(files.map(sha256));
  },
  async failure() {
    return replicate.run(painter, { input: { sim: { status: "failed" } } }).catch((error) => error.message);
  },
  async wait() {
    const created = await replicate.predictions.create({ model: painter, input: {} });
    return [created.status, (await replicate.wait(created)).status];
  },
  async cancel() {
    const { id } = await replicate.predictions.create({ model: painter, input: { sim: { hold: true } } });
    await replicate.wait({ id }, { interval: 100 }, async (now) => now.logs !== "");
    return (await replicate.wait(await replicate.predictions.cancel(id))).status;
  },
  async stream() {
    const events = [];
    const input = { sim: { tokens, run_seconds: 1 } };
    for await (const event of replicate.stream(`${owner}/writer`, { input })) events.push(event);
    return [events.join(""), events.at(-1).event];
  },
  async file() {
    await replicate.run(painter, { input: { prompt: `${owner} js file`, image: Buffer.from(upload) } });
    return (await replicate.files.list()).results.map((file) => file.size);
  },
  async webhook() {
    const server = createServer().listen(0, "127.0.0.1");
    await once(server, "listening");
    const webhook = `http://127.0.0.1:${server.address().port}/`;
    const arrival = once(server, "request").then(async ([request, response]) => {
      const body = Buffer.concat(await request.toArray()).toString();
      response.end();
      return { headers: request.headers, body };
    });
    const { id } = await replicate.predictions.create({ model: painter, input: {}, webhook });
    const [{ headers, body }, { key }] = await Promise.all([arrival, replicate.webhooks.default.secret.get()]);
    server.close();
    const isValid = (text) => Replicate.validateWebhook(new Request(webhook, { method: "POST", headers, body: text }), key);
    return [JSON.parse(body).id === id, JSON.parse(body).status, await isValid(body), await isValid(`${body} `)];
  },
};

async function main() {
  const seen = Object.fromEntries(await Promise.all(Object.entries(flows).map(async ([name, flow]) => [name, await flow()])));
  seen.list = [];
  for await (const page of replicate.paginate(replicate.predictions.list)) seen.list.push(...page.map((it) => it.status));
  seen.list.sort();
  process.stdout.write(JSON.stringify(seen), () => process.exit(0));
}

main();
