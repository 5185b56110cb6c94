import { createParser, type EventSourceMessage } from "eventsource-parser";
import type { Call, Connection } from "./connection.js";
import { JobrelayError, Unreachable } from "./errors.js";
import type { Asset, Job, JobEvent } from "./types.js";

export type LiveEvent =
  { kind: "output" | "logs"; text: string } | { kind: "progress"; progress: number } | { kind: "end"; job: Job };

export type TimelineEvent = { kind: "event"; event: JobEvent } | { kind: "end"; job: Job };

interface Message {
  name: string | undefined;
  data: unknown;
  /** Counts the connections, from 0. */
  turn: number;
}

/** Server-sent events up to the one named `end`. After a break, it goes on from the last one. */
async function* messages(connection: Connection, call: Omit<Call, "body">): AsyncGenerator<Message> {
  const retries = connection.retries(call);
  const headers: Record<string, string> = { accept: "text/event-stream" };
  for (let turn = 0; ; turn++) {
    const decoder = new TextDecoder();
    const parsed: EventSourceMessage[] = [];
    const parser = createParser({ onEvent: (message) => parsed.push(message), onComment: () => retries.reset() });
    try {
      for await (const chunk of connection.once({ ...call, headers })) {
        parser.feed(decoder.decode(chunk, { stream: true }));
        for (const { id, event, data } of parsed.splice(0)) {
          retries.reset();
          if (id) headers["last-event-id"] = id;
          yield { name: event, data: connection.parse(data), turn };
          if (event === "end") return;
        }
      }
      throw new Unreachable("The stream stopped before the job's end.");
    } catch (error) {
      await retries.after(error);
    }
  }
}

export async function* timelineEvents(connection: Connection, call: Call): AsyncGenerator<TimelineEvent> {
  for await (const { name, data } of messages(connection, call)) {
    yield name === "end" ? { kind: "end", job: data as Job } : { kind: "event", event: data as JobEvent };
  }
}

export async function* liveEvents(connection: Connection, call: Call): AsyncGenerator<LiveEvent> {
  let logs = "";
  let logsTurn = 0;
  for await (const { name, data, turn } of messages(connection, call)) {
    if (name === "output") yield { kind: "output", text: data as string };
    if (name === "progress") yield { kind: "progress", progress: data as number };
    if (name === "end") yield { kind: "end", job: data as Job };
    if (name === "logs") {
      // The server resumes output by itself, but each connection begins with all of the logs so far.
      const text = turn === logsTurn ? (data as string) : unseen(data as string, logs);
      logs += text;
      logsTurn = turn;
      if (text) yield { kind: "logs", text };
    }
  }
}

/** Most providers add to their logs, and some replace them with the latest line. */
function unseen(logs: string, seen: string): string {
  if (logs.startsWith(seen)) return logs.slice(seen.length);
  return seen.endsWith(logs) ? "" : logs;
}

/** A file's bytes, resumed after each break and checked against its hash. */
export async function wholeFile(connection: Connection, call: Omit<Call, "body">, asset: Asset): Promise<Blob> {
  const retries = connection.retries(call);
  const bytes = new Uint8Array(asset.size);
  const damaged = new JobrelayError(`The bytes of ${asset.asset_id} do not match its size and SHA-256.`);
  for (let size = 0; size < asset.size; ) {
    try {
      for await (const chunk of connection.once({ ...call, headers: size ? { range: `bytes=${size}-` } : {} })) {
        if (size + chunk.length > asset.size) throw damaged;
        bytes.set(chunk, size);
        size += chunk.length;
        retries.reset();
      }
      if (size < asset.size) throw new Unreachable("The download stopped before the file's end.");
    } catch (error) {
      await retries.after(error);
    }
  }
  if (hex(new Uint8Array(await crypto.subtle.digest("SHA-256", bytes))) !== asset.sha256) throw damaged;
  return new Blob([bytes], { type: asset.content_type });
}

export function hex(bytes: Uint8Array): string {
  return Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
}
