// The dialogs that ask before a change, and those of `improve`, the downloads and the keys.

import {change, classMeant} from "./changes.js";
import {button, classInput, counted, make, name, sentence, setText} from "./dom.js";
import {placeOfClass} from "./frame.js";
import {ask} from "./http.js";
import {address} from "./session.js";
import {toast} from "./toasts.js";

/** Open a modal dialog. `build` gets the function that closes it, and returns its content. */
export function openDialog(label, build, className) {
  const dialog = make("dialog", {class: className, "aria-label": label});
  dialog.append(...build(() => dialog.close()).filter(Boolean));
  dialog.addEventListener("close", () => dialog.remove());
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

const title = (...text) => make("h2", {}, text);
const footer = (...buttons) => make("div", {class: "row"}, buttons);
const closing = (close, action) => () => { close(); action(); };

function choice(heading, text, action) {
  return make("div", {class: "choice"},
    make("div", {}, make("h3", {}, heading), make("p", {class: "note"}, text)), action);
}

export function askToRename(taught, names) {
  const others = names.filter((each) => each !== taught.name);
  const input = classInput({value: taught.name});
  const submit = make("button", {class: "primary"}, "Rename");
  const meant = () => classMeant(input.value, others);
  input.oninput = () => setText(submit, others.includes(meant()) ? "Merge" : "Rename");
  openDialog("Rename or merge", (close) => [make("form", {async onsubmit(event) {
    event.preventDefault();
    const [wanted, place] = [meant(), location.hash];
    const isDone = await change("rename", {old: taught.name, new: wanted, merge: others.includes(wanted)}, close);
    if (isDone && [place, "#sort"].includes(location.hash)) location.hash = placeOfClass(wanted);
    close();
  }},
  title("Rename ", name(taught.name)),
  make("label", {}, "Its new name, or the class to merge it into", input),
  footer(button("Cancel", close), submit))]);
  input.select();
}

export function askToRemove(taught) {
  openDialog("Remove a class", (close) => [
    title("Remove ", name(taught.name)),
    choice("Take its photos out", `${counted(taught.size, "photo")} will be unlearned. You can undo that.`,
      button("Take out", closing(close, () => change("remove", {name: taught.name})))),
    choice("Forget it for good",
      "fecam erases the class from all its files, and deletes those of its photos that were dropped " +
      "on this page or taken with the camera. Neither this nor any earlier step can then be undone.",
      button("Forget", closing(close, () => change("forget", {name: taught.name})), {class: "danger"})),
    footer(button("Cancel", close, {autofocus: true})),
  ]);
}

export function askToDelete(photos, onDeleted) {
  async function remove() {
    try {
      for (const {id} of photos) await ask(address(`photos/${id}/delete`), {body: ""});
    } catch (error) {
      toast("bad", sentence(error.message));
    }
    onDeleted();
  }
  openDialog("Delete photos", (close) => [
    title(`Delete ${counted(photos.length, "photo")}?`),
    make("p", {}, "This deletes the copies that fecam has kept, and cannot be undone. ",
      "Of a photo from the camera there is no other."),
    footer(button("Cancel", close), button("Delete", closing(close, remove), {class: "danger"})),
  ]);
}

export function askToImprove() {
  const minutes = make("select", {}, [5, 15, 60].map((each) =>
    make("option", {value: each, selected: each === 15}, `Up to ${each} minutes`)));
  openDialog("Improve", (close) => [
    title("Improve the classifier"),
    make("p", {}, "fecam tries other networks on your photos, and keeps one only if it is clearly better. ",
      "That gains most with a hundred photos or more."),
    make("p", {class: "note"}, "Meanwhile you can look, but not teach. You can stop it, and undo it."),
    make("label", {}, "Time to take", minutes),
    footer(button("Cancel", close),
      button("Start", closing(close, () => change("improve", {minutes: Number(minutes.value)})), {class: "primary"})),
  ]);
}

const download = (file) => make("a", {href: address(file), download: file}).click();

export function offerDownloads(board, status) {
  const pack = async () => (await change("bundle")) && download("classifier.zip");
  const isRead = status.photos > 0 && !status.unread && !board.groups.some(({kind}) => kind === "unread");
  openDialog("Download", (close) => [
    title("Download"),
    choice("The classifier",
      board.classes.length ? "For any computer with Python. Its README says how to use it. It has none of the photos."
        : "First teach a class.",
      button("Download the classifier", closing(close, pack), {disabled: !board.classes.length})),
    choice("The sorted photos",
      status.unread ? "First let all photos be read."
        : "A folder for each class, with its taught and its proposed photos, and folders for the rest.",
      button("Download the folders", closing(close, () => download("sorted.zip")), {disabled: !isRead})),
    footer(button("Close", close)),
  ], "downloads");
}

const KEYS = [
  ["Arrows", "Go from photo to photo. With Shift, select on the way"],
  ["Space", "Select a photo. Shift and a click selects a range"],
  ["Ctrl A", "Select the group"],
  ["Enter", "Open a photo large"],
  ["A", "Accept what is proposed"],
  ["C", "Type a class, and teach it with Enter"],
  ["N", "Mark as of no class"],
  ["Delete", "Take out of its class"],
  ["Esc", "Select nothing"],
  ["Ctrl Z", "Undo. With Shift, redo"],
];

export function showKeys() {
  openDialog("Keys", (close) => [
    title("Keys"),
    make("dl", {class: "keys"}, KEYS.map(([key, meaning]) => [make("dt", {}, key), make("dd", {}, meaning)])),
    footer(button("Close", close)),
  ]);
}
