// Sending dropped or picked files to the run, and saying which of them were not taken.

import {counted, make, name} from "./dom.js";
import {send} from "./files.js";
import {NoAnswer} from "./http.js";
import {address} from "./session.js";
import {toast} from "./toasts.js";

const MOST_NAMED = 20;

export const uploads = {done: 0, total: 0};

addEventListener("beforeunload", (event) => uploads.total && event.preventDefault());

/** Send the files one by one, call `onAdded` after each, and return the photos that were added. */
export async function upload(files, onAdded) {
  const added = [], faults = [];
  let silence = null;
  uploads.total += files.length;
  for (const file of files) {
    try {
      if (!silence) added.push(await send(address("photos"), file));
      onAdded();
    } catch (error) {
      if (error instanceof NoAnswer) silence = error;
      faults.push([make("b", {}, name(file.name)), `: ${error.message}\n`]);
    }
    uploads.done += 1;
  }
  if (uploads.done === uploads.total) Object.assign(uploads, {done: 0, total: 0});
  if (faults.length) {
    const lost = files.length - added.length, more = lost - Math.min(faults.length, MOST_NAMED);
    toast("bad", [`${counted(lost, "file")} of ${files.length} could not be added.\n`,
      faults.slice(0, MOST_NAMED), more > 0 && `And ${more} more.`]);
  }
  return added;
}
