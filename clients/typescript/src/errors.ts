import type { Job, Problem } from "./types.js";

/** The base of every error that this package throws. An aborted call throws its signal's reason instead. */
export class JobrelayError extends Error {
  override name = "JobrelayError";
}

/** jobrelay refused the request. `code` is stable, and the message is for people. */
export class ApiError extends JobrelayError {
  override name = "ApiError";
  readonly status: number;
  readonly code: string;

  constructor(
    problem: Pick<Problem, "status" | "code" | "detail">,
    readonly retryAfterSeconds = 0,
  ) {
    super(problem.detail);
    this.status = problem.status;
    this.code = problem.code;
  }
}

/** No answer came. The request may have been recorded, and sending it again under its key is safe. */
export class Unreachable extends JobrelayError {
  override name = "Unreachable";
}

/** The job or group, in `last`, is still open and goes on. */
export class WaitTimeout<Open = Job> extends JobrelayError {
  override name = "WaitTimeout";

  constructor(
    message: string,
    readonly last: Open,
  ) {
    super(message);
  }
}

/** A request is not a recent callback that jobrelay signed. */
export class InvalidCallback extends JobrelayError {
  override name = "InvalidCallback";
}
