// Short messages at the foot of the page. A failure stays until it is closed.

import {button, find, make, sentence} from "./dom.js";

const SECONDS_SHOWN = 5, MOST_SHOWN = 3;

/** Show a message of the kind "good", "doubt" or "bad", and return it. */
export function toast(kind, content, ...buttons) {
  const list = find("#toasts");
  const element = make("div", {class: `toast notice ${kind}`}, make("span", {}, content), buttons);
  for (const earlier of list.querySelectorAll(".good")) earlier.remove();
  if (kind === "good") setTimeout(() => element.remove(), 1000 * SECONDS_SHOWN);
  else element.append(button("Close", () => element.remove(), {class: "quiet"}));
  list.append(element);
  if (list.children.length > MOST_SHOWN) list.firstElementChild.remove();
  return element;
}

/** Say how a job has ended. */
export function report(outcome) {
  const text = [outcome.text, ...outcome.warnings].map(sentence).join("\n");
  const isPlain = !outcome.warnings.length && outcome.kind !== "improve";
  if (!outcome.is_done) toast("bad", `That did not work. ${text}`);
  else toast(isPlain ? "good" : "doubt", text);
}
