// The page of `fecam teach`. It draws the server's board, and turns what a person does into changes.

import {openCamera} from "./camera.js";
import {NO_CLASS, UNTAUGHT, assign, classMeant} from "./changes.js";
import {openCloseup} from "./closeup.js";
import {askToDelete, askToImprove, askToRemove, askToRename, offerDownloads, showKeys} from "./dialogs.js";
import {fill, find, setText} from "./dom.js";
import {onFiles} from "./files.js";
import {placeOfClass, setUpFrame, showClasses, showSilence, showStatus} from "./frame.js";
import {Grid} from "./grid.js";
import {follow, hurry} from "./session.js";
import {report} from "./toasts.js";
import {upload, uploads} from "./uploads.js";
import {classView, leftOutView, noClassView, sortingView} from "./views.js";

const STILL_SECONDS = 2; // after the pointer's last move, until photos may move by themselves
const SETTLING_SECONDS = 0.5; // after photos have moved, until their groups' buttons take clicks

let board, status;
let newer = null; // a board that waits, so that no photo moves while a person is choosing
let lastMove = -Infinity, expectsPhotosUntil = 0;

const main = find("main"), bar = find("#selection"), typedClass = find("input", bar);
const names = () => board.classes.map((each) => each.name);
const grid = new Grid(find("#groups"), {
  onSelect: showSelection,
  onOpen: (photo) => openCloseup(page, grid.photos, photo),
});

async function move(photos, targetOf, onTaken) {
  if (!photos.length) return;
  grid.markBusy(photos);
  await assign(photos, targetOf, () => {
    grid.select([...grid.selected].filter((id) => !photos.some((photo) => photo.id === id)));
    onTaken?.();
  });
  grid.markBusy(photos, false);
}

/** What the views and the dialogs can ask of the page. */
const page = {
  accept: (photos) => move(photos.filter(({proposal}) => proposal != null), ({proposal}) => proposal),
  teach: (photos, typed, onTaken) => move(photos, () => classMeant(typed, names()), onTaken),
  selectToo: (photos) => grid.select([...grid.selected, ...photos.map(({id}) => id)]),
  focusOn: (photos) => grid.focusOn(photos),
  scrollToKind: (kind) => grid.scrollToKind(kind),
  rename: (taught) => askToRename(taught, names()),
  removeClass: askToRemove,
  pickFiles: () => find("#files").click(),
  pickFolder: () => find("#folder").click(),
  openCamera: () => openCamera(page),
  openDownloads: () => offerDownloads(newer ?? board, status),
  expectPhotos() {
    expectsPhotosUntil = performance.now() + 5000;
    hurry();
  },
  addFiles: (files) => upload(files, page.expectPhotos),
};

/** Return the place that the address names, and its view. A class that is gone leads back. */
function currentView() {
  const taught = board.classes.find((each) => placeOfClass(each.name) === location.hash);
  if (taught) return [location.hash, classView(page, board, taught)];
  if (location.hash === "#none" && board.counter_examples.size) return ["#none", noClassView(page, board)];
  if (location.hash === "#left-out") return ["#left-out", leftOutView(board)];
  return ["#sort", sortingView(page, board)];
}

let shownPlace;

function draw() {
  const [place, {intro, groups}] = currentView();
  if (place !== shownPlace) {
    grid.reset();
    grid.selected = new Set(shownPlace ? [] : JSON.parse(sessionStorage.getItem("selected")));
    main.scrollTo(0, 0);
  }
  shownPlace = place;
  const buttons = () => [...find("#intro").querySelectorAll("button")];
  const focused = buttons().indexOf(document.activeElement);
  fill(find("#intro"), intro);
  buttons()[focused]?.focus({preventScroll: true});
  grid.show(groups);
  showClasses(board, place);
}

function showSelection() {
  const photos = grid.selection;
  if (bar.contains(document.activeElement) && !photos.length) main.focus({preventScroll: true});
  bar.hidden = !photos.length;
  setText(find("#selected"), `${photos.length.toLocaleString("en")} selected`);
  find("#accept").hidden = photos.some(({proposal}) => proposal == null);
  find("#remove").hidden = photos.some(({taughtAs}) => taughtAs == null);
  find("#delete").hidden = photos.some(({isDeletable}) => !isDeletable);
  find("#none").hidden = photos.some(({taughtAs}) => taughtAs === NO_CLASS);
  if (board) sessionStorage.setItem("selected", JSON.stringify([...grid.selected]));
}

const layoutOf = (some) => some?.groups.map(({photos}) => photos.map(([id]) => id)).join(" ");
let settling;

function showNewer() {
  if (newer && layoutOf(newer) !== layoutOf(board)) { // the second of two clicks would hit other photos
    main.classList.add("settling");
    clearTimeout(settling);
    settling = setTimeout(() => main.classList.remove("settling"), 1000 * SETTLING_SECONDS);
  }
  [board, newer] = [newer ?? board, null];
  find("#refresh").hidden = true;
  draw();
}

/** Draw the waiting board, unless it would move photos among which a person is choosing. */
function showNewerIfCalm() {
  if (!newer) return;
  const now = performance.now(), isNaming = document.activeElement.matches("main input");
  const isPointing = now - lastMove < 1000 * STILL_SECONDS && now > expectsPhotosUntil;
  const isChoosing = grid.selected.size || grid.dragged.length || isPointing;
  const wouldMove = shownPlace === "#sort" && grid.photos.length && layoutOf(newer) !== layoutOf(board);
  if (wouldMove && (isNaming || (isChoosing && newer.edits === board.edits))) find("#refresh").hidden = false;
  else showNewer();
}

function onKey(event) {
  if (find("dialog") || event.altKey) return;
  const key = event.key.toLowerCase(), isCommand = event.ctrlKey || event.metaKey;
  if (key === "escape") return grid.select([]);
  if (event.target.matches("input")) return;
  const photos = grid.selected.size ? grid.selection : grid.focused;
  const actions = isCommand
    ? {z: () => find(event.shiftKey ? "#redo" : "#undo").click(), y: () => find("#redo").click()}
    : {
      a: () => page.accept(photos),
      c: () => { page.selectToo(photos); typedClass.focus(); },
      n: () => move(photos, () => NO_CLASS),
      delete: () => move(photos.filter(({taughtAs}) => taughtAs != null), () => UNTAUGHT),
      "?": showKeys,
    };
  if (!actions[key] || event.repeat) return;
  event.preventDefault();
  actions[key]();
}

/** Return the link of the class under photos that are being dragged, and that class. */
function dropTarget(event) {
  const link = grid.dragged.length ? event.target.closest("a") : null;
  const target = link?.hash === "#none" ? NO_CLASS : names().find((each) => placeOfClass(each) === link?.hash);
  return target === undefined ? [] : [link, target];
}

find("#side").ondragover = (event) => {
  const [link] = dropTarget(event);
  link?.classList.add("target");
};
find("#side").ondragleave = ({target}) => target.closest("a")?.classList.remove("target");
find("#side").ondrop = (event) => {
  const [link, target] = dropTarget(event);
  link?.classList.remove("target");
  if (link) move(grid.dragged, () => target);
};
bar.onsubmit = (event) => {
  event.preventDefault();
  grid.focusOn(grid.selection);
  page.teach(grid.selection, typedClass.value, () => (typedClass.value = ""));
};
find("#accept").onclick = () => page.accept(grid.selection);
find("#none").onclick = () => move(grid.selection, () => NO_CLASS);
find("#remove").onclick = () => move(grid.selection, () => UNTAUGHT);
find("#delete").onclick = () => askToDelete(grid.selection, () => {
  grid.select([]);
  page.expectPhotos();
});
find("#clear").onclick = () => grid.select([]);
find("#refresh").onclick = showNewer;
find("#add").onclick = page.pickFiles;
find("#camera").onclick = page.openCamera;
find("#improve").onclick = askToImprove;
find("#download").onclick = page.openDownloads;
find("#help").onclick = showKeys;
main.onpointermove = main.onpointerdown = main.onkeydown = () => { lastMove = performance.now(); };
addEventListener("keydown", onKey);
addEventListener("hashchange", () => board && showNewer());
onFiles([find("#files"), find("#folder")], (files) => {
  location.hash = "#sort";
  page.addFiles(files);
});
setUpFrame();

follow({
  onBoard(latest) {
    newer = latest;
    showNewerIfCalm();
  },
  onStatus(latest) {
    status = latest;
    showStatus(status, uploads);
    showNewerIfCalm();
  },
  onSilence: showSilence,
  onOutcome: report,
});
