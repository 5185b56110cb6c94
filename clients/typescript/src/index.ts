export { type RawCallback, verifyCallback } from "./callbacks.js";
export { Client, type ReadOptions, type UploadOptions, type WaitOptions } from "./client.js";
export type { ClientOptions } from "./connection.js";
export type { TokenSource } from "./credentials.js";
export { ApiError, InvalidCallback, JobrelayError, Unreachable, WaitTimeout } from "./errors.js";
export type { CallOptions } from "./routes.js";
export type { LiveEvent, TimelineEvent } from "./streams.js";
export type * from "./types.js";
export { type JobView, watchJob } from "./watch.js";
