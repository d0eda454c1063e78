// The link to `fecam teach`: following its status and its board, and asking it for changes.

import {ask} from "./http.js";

const token = new URLSearchParams(location.search).get("token");
const SECONDS_TO_ANSWER = 8;
const PAUSES = {waiting: 40, saving: 250, idle: 1000}; // milliseconds between two looks

export const address = (route) => `api/${route}?token=${encodeURIComponent(token)}`;
export const pictureOf = (id, size = "small") => address(`photos/${id}/${size}`);

const awaited = new Map(); // the functions that take each job's outcome, by its id
let wake = () => {}, looks = 0, hurryUntil = 0;

/** Look at the status now, and often for a moment, as something is about to change. */
export function hurry() {
  hurryUntil = performance.now() + 1500;
  looks += 1;
  wake();
}

/** Ask for a change. Once the server has taken it, this returns a promise of its `outcome`. */
export async function begin(action, values = {}) {
  const {job} = await ask(address(action), {body: JSON.stringify(values), seconds: SECONDS_TO_ANSWER});
  const outcome = new Promise((resolve) => awaited.set(job, resolve));
  hurry();
  return {outcome};
}

/** Call the listeners for ever. `onOutcome` gets what matters of jobs that this page did not await. */
export async function follow({onStatus, onBoard, onSilence, onOutcome}) {
  let version;
  const seenKey = `seen ${token}`;
  for (;;) {
    const look = looks;
    let pause = PAUSES.idle;
    try {
      const status = await ask(address("status"), {seconds: SECONDS_TO_ANSWER});
      if (status.version !== version) {
        const board = await ask(address("board"), {seconds: SECONDS_TO_ANSWER});
        version = board.version;
        onBoard(board);
      }
      onStatus(status);
      const seen = Number(sessionStorage.getItem(seenKey) ?? status.outcomes.at(-1)?.id ?? 0);
      for (const outcome of status.outcomes) {
        if (awaited.has(outcome.id)) awaited.get(outcome.id)(outcome);
        else if (outcome.id > seen && (!outcome.is_done || outcome.kind === "improve")) onOutcome(outcome);
        awaited.delete(outcome.id);
      }
      sessionStorage.setItem(seenKey, Math.max(seen, status.outcomes.at(-1)?.id ?? 0));
      if (status.jobs.some((job) => job.kind !== "improve")) pause = PAUSES.saving;
      if (performance.now() < hurryUntil) pause = PAUSES.waiting;
    } catch (error) {
      onSilence(error);
    }
    if (look === looks) await new Promise((done) => setTimeout((wake = done), pause));
  }
}
