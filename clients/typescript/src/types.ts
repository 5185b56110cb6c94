import type { components, webhooks } from "./generated.js";
import type { Query } from "./routes.js";

export type Schemas = components["schemas"];
export type Asset = Schemas["Asset"];
export type Job = Schemas["Job"];
export type JobEvent = Schemas["JobEvent"];
export type Link = Schemas["Link"];
export type Problem = Schemas["Problem"];
export type Receipt = Schemas["Receipt"];
export type Token = Schemas["Token"];
export type TokenRequest = Schemas["TokenRequest"];
export type Group = Schemas["Group"];
export type Budget = Schemas["Budget"];
export type BudgetRequest = Schemas["BudgetRequest"];
export type Usage = Schemas["Usage"];

/** A job's end, or a group's. `"job_id" in event.data` tells them apart. */
export type CallbackEvent = webhooks[keyof webhooks]["post"]["requestBody"]["content"]["application/json"];

/** A job needs a `key` or a `source`. The client never makes one up, since a made-up key dies with the caller. */
export type JobRequest = Omit<Schemas["JobRequest"], "input" | "metadata"> & {
  // An interface has no index signature, so it would not fit the generated `{ [key: string]: unknown }`.
  input?: object;
  metadata?: object | null;
} & ({ key: string } | { key?: never; source: Schemas["SourceVersion"] } | { key?: never; provider_job_id: string });

// The API also takes these two lists with commas, so its document calls them lists of any text.
type State = Job["state"];
type Dimension = "tenant" | "user" | "account" | "model" | "route" | "day";

export type JobFilters = Omit<Query<"/v1/jobs", "get">, "state" | "since" | "until"> & {
  state?: State | State[];
  since?: Date | string;
  until?: Date | string;
};

export type UsageFilters = Omit<Query<"/v1/usage", "get">, "by" | "format"> & { by?: Dimension | Dimension[] };
