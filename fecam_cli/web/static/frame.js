// What stands around the photos: the list of classes, the bar and the banners.

import {change} from "./changes.js";
import {arrange, button, counted, fill, find, make, name, sentence, setText} from "./dom.js";
import {NoAnswer, ask} from "./http.js";
import {address, hurry} from "./session.js";
import {leftToSort, suspectsOf} from "./views.js";

const GOOD_ACCURACY = 90; // percent, as in reviewing.py

const links = new Map();

export const placeOfClass = (className) => `#class/${encodeURIComponent(className)}`;

function link(place, current, label, count, ...tags) {
  // A link stays the same element, so that it keeps the focus, and a click or a drop that is under way.
  const element = links.get(place) ?? make("a", {href: place});
  links.set(place, element);
  element.ariaCurrent = place === current ? "page" : null;
  fill(element, label, tags, make("span", {class: "count"}, count.toLocaleString("en")));
  return element;
}

function classLink(taught, current) {
  const suspects = suspectsOf(taught).length, {accuracy} = taught;
  const element = link(placeOfClass(taught.name), current, name(taught.name), taught.size,
    suspects > 0 && make("span", {class: "tag bad"}, `${suspects}?`),
    taught.needs_more && make("span", {class: "tag doubt"}, "few"),
    accuracy != null && make("span", {class: `tag ${accuracy < GOOD_ACCURACY ? "doubt" : ""}`}, `${Math.round(accuracy)}%`));
  element.title = [
    counted(taught.size, "photo"), suspects > 0 && counted(suspects, "suspect"), taught.needs_more && "more would help",
    accuracy != null && `expected accuracy ${Math.round(accuracy)}%`,
  ].filter(Boolean).join(", ");
  return element;
}

export function showClasses(board, current) {
  const leftOut = board.left_out.length + board.copies, none = board.counter_examples.size;
  arrange(find("#side nav"), [
    link("#sort", current, make("span", {}, "To sort"), leftToSort(board)),
    make("h2", {}, "Classes"),
    board.classes.map((each) => classLink(each, current)),
    !board.classes.length && make("p", {class: "note"}, "None yet."),
    (none > 0 || leftOut > 0) && make("h2", {}, "Others"),
    none > 0 && link("#none", current, make("span", {}, "No class"), none),
    leftOut > 0 && link("#left-out", current, make("span", {}, "Left out"), leftOut),
  ].flat().filter(Boolean));
  fill(find("#names"), board.classes.map((each) => make("option", {value: each.name})));

  const tested = board.classes.reduce((sum, each) => sum + each.tested, 0);
  const right = board.classes.reduce((sum, each) => sum + each.tested * (each.accuracy ?? 0), 0);
  fill(find("#accuracy"), tested > 0 && [make("b", {}, `${Math.round(right / tested)}% right`),
    " on the taught photos, each held out. Other photos are often harder."]);
  find("#improve").disabled = board.classes.length < 2;
  find("#download").disabled = !board.classes.length && !board.groups.length;
}

function activity(status, uploads) {
  const [job] = status.jobs;
  if (job && job.kind !== "improve") return `${job.title}…`;
  if (uploads.total) return `Adding photo ${uploads.done + 1} of ${uploads.total}…`;
  if (status.problem) return "";
  if (status.unread && !status.has_network) return "Loading the network. The first time, it is downloaded…";
  if (status.unread) {
    return `Reading ${(status.photos - status.unread).toLocaleString("en")} of ${counted(status.photos, "photo")}…`;
  }
  return status.undo ? "All saved" : "";
}

let shownBanner = "";

/** Show one banner, or with no `build` none. It is built anew only if its `key` has changed. */
function banner(key, build) {
  if (key !== shownBanner) fill(find("#banners"), build?.());
  shownBanner = key;
}

function showImproving({progress, seconds, is_to_stop: isToStop}) {
  const stop = () => ask(address("stop"), {body: "{}"}).then(hurry, hurry);
  banner("improve", () => make("div", {class: "notice working"},
    make("div", {}, make("span"), make("progress", {"aria-label": "Progress"})), button("Stop", stop)));
  const clock = `${Math.floor(seconds / 60)}:${String(seconds % 60).padStart(2, "0")}`;
  const step = progress ? `${progress.job}: ${progress.done} of ${progress.total} ${progress.unit}` : "Preparing";
  setText(find("#banners span"), isToStop ? "Stopping…" : `Improving the classifier (${clock}). ${step}`);
  if (progress) find("#banners progress").value = progress.done / (progress.total || 1);
  else find("#banners progress").removeAttribute("value");
}

function showTrouble(text) {
  banner(text, () => make("div", {class: "notice bad", role: "alert"}, make("span", {}, text)));
}

export function showStatus(status, uploads) {
  setText(find("#activity"), activity(status, uploads));
  for (const [action, verb] of [["undo", "Take back"], ["redo", "Bring back"]]) {
    const isAfterSaving = action === "undo" && status.jobs.some((job) => job.kind === "assign");
    find(`#${action}`).disabled = !status[action] && !isAfterSaving;
    find(`#${action}`).title = status[action] && !isAfterSaving ? `${verb} ${status[action]}` : "";
  }
  const improving = status.jobs.find((job) => job.kind === "improve");
  if (improving) showImproving(improving);
  else if (status.problem) showTrouble(`${sentence(status.problem)} fecam keeps trying.`);
  else banner("");
}

/** Say why the server's status cannot be had. */
export function showSilence(error) {
  setText(find("#activity"), "Not connected");
  if (error.status === 403) {
    showTrouble("fecam was started again. Open the new address that it has printed: nothing is lost.");
  } else {
    showTrouble(`${error instanceof NoAnswer ? error.message : sentence(error.message)} What was saved is safe.`);
  }
}

export function setUpFrame() {
  const toggle = (isOpen) => {
    document.body.classList.toggle("in-menu", isOpen);
    find("#menu").setAttribute("aria-expanded", isOpen);
  };
  find("#menu").onclick = () => toggle(!document.body.classList.contains("in-menu"));
  find("#side").addEventListener("click", ({target}) => target.closest("a, button") && toggle(false));
  find("#undo").onclick = () => change("undo");
  find("#redo").onclick = () => change("redo");
}
