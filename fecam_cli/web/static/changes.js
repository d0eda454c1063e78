// Changes to the run, each with its report to the person who asked.

import {sentence} from "./dom.js";
import {NoAnswer} from "./http.js";
import {begin} from "./session.js";
import {report, toast} from "./toasts.js";

/** Ask for a change, call `onTaken` once it is queued, and return whether it was made. */
export async function change(action, values, onTaken = () => {}) {
  try {
    const {outcome} = await begin(action, values);
    onTaken();
    report(await outcome);
    return (await outcome).is_done;
  } catch (error) {
    const lead = error instanceof NoAnswer ? "That may not have been saved." : "Nothing was changed.";
    toast("bad", `${lead} ${error instanceof NoAnswer ? error.message : sentence(error.message)}`);
    return false;
  }
}

/** Return the class that a typed name means. One that differs only in case is a slip. */
export function classMeant(typed, names) {
  const wanted = typed.trim().normalize();
  if (names.includes(wanted)) return wanted;
  return names.find((each) => each.toLowerCase() === wanted.toLowerCase()) ?? wanted;
}

export const NO_CLASS = Symbol(), UNTAUGHT = Symbol();

/** Give each photo the target that `targetOf` names for it: a class, `NO_CLASS` or `UNTAUGHT`. */
export function assign(photos, targetOf, onTaken) {
  const ids = new Map([[NO_CLASS, []], [UNTAUGHT, []]]);
  for (const photo of photos) {
    const target = targetOf(photo);
    if (!ids.has(target)) ids.set(target, []);
    ids.get(target).push(photo.id);
  }
  const classes = Object.fromEntries([...ids].filter(([target]) => typeof target === "string"));
  return change("assign", {classes, none: ids.get(NO_CLASS), remove: ids.get(UNTAUGHT)}, onTaken);
}
