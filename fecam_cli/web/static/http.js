// Requests that always end, and fail in words that say what to do.

const BYTES_PER_SECOND = 100_000; // that even a slow connection sends

/** The server gave no answer at all. */
export class NoAnswer extends Error {}

/** The server refused, with this `status`. */
export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/** Return the JSON or the picture with which the server answers a GET, or with a `body` a POST. */
export async function ask(address, {body, seconds = 20, size = 0} = {}) {
  const abort = new AbortController();
  const timer = setTimeout(() => abort.abort(), 1000 * (seconds + size / BYTES_PER_SECOND));
  let response, value;
  try {
    const method = body === undefined ? "GET" : "POST";
    response = await fetch(address, {method, body, signal: abort.signal, priority: "high"});
    const isJson = response.headers.get("content-type")?.includes("json");
    value = await (isJson ? response.json() : response.blob());
  } catch {
    throw new NoAnswer(abort.signal.aborted
      ? "fecam does not answer. It may be suspended or very busy: look at its terminal."
      : "fecam cannot be reached. It may have been stopped: start it again.");
  } finally {
    clearTimeout(timer);
  }
  if (response.ok) return value;
  throw new Refusal(value.error ?? `the server failed with status ${response.status}`, response.status);
}
