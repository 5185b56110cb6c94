// An application of the Vercel AI SDK. It prints what it saw, for the test to judge.
const { createHash } = require("node:crypto");
const { pathToFileURL } = require("node:url");

const { key, baseURL, guide, flows: wanted } = JSON.parse(process.argv[2]);
const load = (name) => import(pathToFileURL(require.resolve(name)));
const sha256 = (image) => createHash("sha256").update(image.uint8Array).digest("hex");
const AsyncFunction = (async () => {}).constructor;

async function main() {
  const [{ generateImage }, { createReplicate }] = await Promise.all([load("ai"), load("@ai-sdk/replicate")]);
  const model = createReplicate({ apiToken: key, baseURL }).image("acme/painter");

  async function generate({ sim = {}, ...options }) {
    const { images } = await generateImage({ model, prompt: "a fox", providerOptions: { replicate: { sim } }, ...options });
    return images.map(sha256);
  }

  async function asInTheGuide() {
    const run = new AsyncFunction("createReplicate", "generateImage", "key", "prompt", `${guide}\nreturn results;`);
    return (await run(createReplicate, generateImage, key, "a hare")).map((result) => sha256(result.image));
  }

  const seen = await Promise.all(
    Object.entries(wanted).map(async ([name, options]) => [
      name,
      await (options ? generate(options) : asInTheGuide()).catch((error) => [error.statusCode, error.message]),
    ]),
  );
  console.log(JSON.stringify(Object.fromEntries(seen)));
}

main();
