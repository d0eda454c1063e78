// Short messages at the foot of the page. A failure stays until it is closed, or is old as another comes.

import {button, find, make, sentence} from "./dom.js";

const SECONDS_SHOWN = 5, MOST_SHOWN = 3;

/** Show a message of the kind "good", "doubt" or "bad". */
export function toast(kind, content) {
  const list = find("#toasts");
  const element = make("div", {class: `toast notice ${kind}`}, make("span", {}, content));
  for (const earlier of list.querySelectorAll(".good, .read")) earlier.remove();
  const expire = () => (kind === "good" ? element.remove() : element.classList.add("read"));
  setTimeout(expire, 1000 * SECONDS_SHOWN * (kind === "good" ? 1 : 3));
  if (kind !== "good") element.append(button("Close", () => element.remove(), {class: "quiet"}));
  list.append(element);
  if (list.children.length > MOST_SHOWN) list.firstElementChild.remove();
}

/** Say how a job has ended. */
export function report(outcome) {
  const text = [outcome.text, ...outcome.warnings].map(sentence).join("\n");
  const isPlain = !outcome.warnings.length && outcome.kind !== "improve";
  if (!outcome.is_done) toast("bad", `That did not work. ${text}`);
  else toast(isPlain ? "good" : "doubt", text);
}
