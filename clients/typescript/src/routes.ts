import { JobrelayError } from "./errors.js";
import type { paths } from "./generated.js";

export type Path = keyof paths;
export type Method<P extends Path> = {
  [M in "get" | "post" | "put" | "delete"]: paths[P][M] extends object ? M : never;
}["get" | "post" | "put" | "delete"];

type Json<Message> = Message extends { content: { "application/json": infer Value } } ? Value : never;
type Parameter<Operation, Place extends string> = Operation extends { parameters: { [_ in Place]?: infer Values } }
  ? NonNullable<Values>
  : never;

export type Answer<P extends Path, M extends Method<P>> = paths[P][M] extends { responses: infer Responses }
  ? Json<Responses[keyof Responses]>
  : never;

type Body<P extends Path, M extends Method<P>> = paths[P][M] extends { requestBody: infer Sent } ? Json<Sent> : never;

export type Query<P extends Path, M extends Method<P>> = Parameter<paths[P][M], "query">;

export interface CallOptions {
  signal?: AbortSignal;
  /** In place of the client's own, for this call. */
  retrySeconds?: number;
}

/** What one route takes, as /openapi.json describes it. */
export interface Parts<P extends Path, M extends Method<P>> extends CallOptions {
  path?: Parameter<paths[P][M], "path">;
  query?: Query<P, M>;
  body?: Body<P, M>;
  key?: string;
  waitSeconds?: number;
}

export function pathOf(template: Path, values: Record<string, unknown> = {}): string {
  return template.replace(/\{(\w+)\}/g, (_, name: string) => {
    const value = values[name];
    // A URL drops a segment of dots even if it is escaped, so the request would reach another route.
    if (typeof value !== "string" || /^\.{0,2}$/.test(value)) {
      throw new JobrelayError(`${JSON.stringify(value)} cannot be the \`${name}\` of a request.`);
    }
    return encodeURIComponent(value);
  });
}

const SCOPES = ["tenant", "user", "group", "source_id", "job_ids"];

/** A scope that was left out covers everyone, so `{ user: session?.id }` must fail and not be dropped. */
export function checkScopes(fields: object = {}): void {
  for (const [name, value] of Object.entries(fields)) {
    if (SCOPES.includes(name) && !value) throw new JobrelayError(`\`${name}\` is given, but has no value.`);
  }
}
