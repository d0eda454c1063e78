// What the main part of the page shows: the photos to sort, one class, or the files left out.
//
// A view is {intro, groups}. `page` has the functions of teach.js that its buttons call.

import {NO_CLASS} from "./changes.js";
import {button, classInput, counted, make, name, setText} from "./dom.js";

const MOST_FILES_LISTED = 500, ROWS_OF_A_CLASS = 12, FEWEST_DOUBTS = 3;

const note = (...content) => make("p", {class: "note"}, content);
const listed = (names) => names.map((each, place) => [place ? ", " : "", name(each)]);
const size = (groups) => groups.reduce((sum, {photos}) => sum + photos.length, 0);
export const leftToSort = (board) => size(board.groups);
export const suspectsOf = ({photos}) => photos.filter(([, , looksLike]) => looksLike != null);

/** Return "these 40", or "the other 38" if some of a group's shown photos are selected. */
const those = (rest, shown) => `${rest.length < shown.length ? "the other" : "these"} ${rest.length}`;

/** The controls of a group whose photos are accepted as they are proposed. */
function accepting(page) {
  let photos;
  const element = button("", () => page.accept(photos), {class: "primary"});
  function update(rest, shown) {
    photos = rest;
    element.disabled = !rest.length;
    setText(element, shown.length === 1 ? "Accept it" : `Accept ${those(rest, shown)}`);
  }
  return {element, update};
}

/** The controls of a group that needs a name. */
function naming(page) {
  let photos, named = [];
  const input = classInput({placeholder: "What are these?", "aria-label": "The class of this group"});
  const submit = make("button", {class: "primary"});
  const element = make("form", {class: "naming", onsubmit(event) {
    event.preventDefault();
    const taught = photos;
    page.teach(taught, input.value, () => {
      input.value = "";
      page.focusOn(taught); // from which the focus passes to the next group
    });
  }}, input, submit);
  function update(rest, shown, group) {
    photos = rest;
    const ids = new Set(group.photos.map(({id}) => id));
    if (named.some(({id}) => !ids.has(id))) input.value = ""; // it was typed for other photos
    named = shown;
    submit.disabled = !rest.length;
    setText(submit, `Teach ${those(rest, shown)}`);
  }
  return {element, update};
}

/** The controls of a group whose photos are dealt with by selecting them. */
function selecting(page) {
  let photos;
  const element = button("", () => page.selectToo(photos), {class: "quiet"});
  function update(rest, shown) {
    photos = rest;
    element.disabled = !rest.length;
    setText(element, `Select ${rest.length ? those(rest, shown) : "these"}`);
  }
  return {element, update};
}

/** For each kind of group: its title, a remark, its controls, and what is proposed for a photo. */
const KINDS = {
  new: {title: (number) => `New group ${number}`, controls: naming, proposal: () => null},
  unsure: {title: () => "Unsure", remark: ", for you to decide", controls: selecting, proposal: (guess) => guess},
  class: {title: name, remark: " proposed, the surest first", controls: accepting, proposal: (guess) => guess},
  none: {title: () => "No class", remark: " like those that you marked so", controls: accepting, proposal: () => NO_CLASS},
  unread: {title: () => "Still being read", controls: selecting, proposal: () => null},
};

/** Return the class that most of these photos are nearest to, if there is one. */
function usualGuess(photos) {
  const counts = new Map();
  for (const [, , guess] of photos) counts.set(guess, (counts.get(guess) ?? 0) + 1);
  return [...counts].find(([, count]) => count > photos.length / 2)?.[0];
}

function proposedGroup(page, {kind, name: key, photos}) {
  const {title, remark, controls, proposal} = KINDS[kind];
  const nearest = kind === "new" && usualGuess(photos);
  return {
    key: `${kind} ${key}`, kind, title: title(key), remark: nearest ? [", nearest to ", name(nearest)] : remark,
    controls: () => controls(page),
    photos: photos.map(([id, file, guess, isDeletable]) => ({
      id, name: file, isDeletable, proposal: proposal(guess), caption: kind === "unsure" && guess ? `${guess}?` : "",
    })),
  };
}

function adding(page) {
  return make("div", {class: "row"},
    button("Choose photos", page.pickFiles, {class: "primary"}),
    button("Choose a folder", page.pickFolder), button("Use the camera", page.openCamera));
}

function nothingToSort(page, board) {
  if (!board.classes.length) {
    return make("div", {class: "empty first"}, make("h1", {}, "Begin with some photos"),
      make("p", {}, "Drop photos or folders here. fecam groups those that are alike, you name the groups, ",
        "and it learns as you go. Everything stays on this computer."), adding(page));
  }
  return make("div", {class: "empty"}, make("h1", {}, "All photos are sorted"),
    make("p", {}, "Add others to see what the classifier makes of them, or take it with you."),
    make("div", {class: "row"}, button("Download", page.openDownloads, {class: "primary"}),
      button("Add photos", page.pickFiles)));
}

export function sortingView(page, board) {
  if (!board.groups.length) return {intro: nothingToSort(page, board), groups: []};
  const of = (kind) => board.groups.filter((group) => group.kind === kind);
  const jump = (kind, colour, text) =>
    of(kind).length > 0 && button(text, () => page.scrollToKind(kind), {class: `tag ${colour}`});
  let advice = "Select the photos that are wrong in a group, and accept the others. Give those their class " +
    "by typing it, or by dragging them to it.";
  if (!board.classes.length) {
    advice = of("new").length
      ? "Name a group to teach your first class. First select any photos that do not belong in it."
      : "Select some photos of one kind, and type their class.";
  } else if (of("unread").length) {
    advice += " Photos that you have taught keep their class, and return to it as they are read.";
  }
  return {
    intro: [
      make("h1", {}, `${counted(leftToSort(board), "photo")} to sort`), note(advice),
      make("div", {class: "row"},
        jump("new", "new", counted(of("new").length, "new group")),
        jump("unsure", "doubt", `${size(of("unsure")).toLocaleString("en")} unsure`),
        jump("class", "good", `${size(of("class")).toLocaleString("en")} proposed`),
        jump("unread", "", `${size(of("unread")).toLocaleString("en")} still being read`)),
    ],
    groups: board.groups.map((group) => proposedGroup(page, group)),
  };
}

function taughtGroups(page, taught) {
  const photo = ([id, file, looksLike]) =>
    ({id, name: file, taughtAs: taught.name || NO_CLASS, proposal: null, caption: looksLike && `${looksLike}?`});
  const group = (kind, title, remark, tiles) =>
    ({key: kind, kind, title, remark, rows: ROWS_OF_A_CLASS, photos: tiles.map(photo), controls: () => selecting(page)});
  return [
    group("suspects", "Suspects", ", more like another class", suspectsOf(taught)),
    group("taught", "Taught", "", taught.photos.filter(([, , looksLike]) => looksLike == null)),
  ].filter(({photos}) => photos.length);
}

function notShown({size: count, photos}) {
  const hidden = count - photos.length;
  return hidden > 0 && note(`${counted(hidden, "more photo")} cannot be shown. `,
    "They are still being read, or the run does not know where they are.");
}

export function classView(page, board, taught) {
  const figure = (label, ...value) => make("div", {}, make("dt", {}, label), make("dd", {}, value));
  const confused = Object.entries(taught.confused_with).sort((a, b) => b[1] - a[1]).slice(0, 3);
  let accuracy = board.is_reviewed ? "Not known" : "Testing…";
  if (taught.accuracy != null) {
    accuracy = [`${Math.round(taught.accuracy)}% `, make("small", {}, `of ${taught.tested} held out`)];
  }
  const unsure = board.groups.find(({kind}) => kind === "unsure")?.photos ?? [];
  const doubts = unsure.filter(([, , guess]) => guess === taught.name).length;
  let advice = taught.accuracy == null ? "Not known" : "Not much";
  if (doubts >= FEWEST_DOUBTS) advice = ["Likely ", make("small", {}, `${doubts} unsure photos are nearest to it`)];
  if (taught.needs_more) advice = "Yes";
  return {
    intro: [
      make("div", {class: "heading"}, make("h1", {}, name(taught.name)),
        button("Rename or merge", () => page.rename(taught)), button("Remove", () => page.removeClass(taught))),
      make("dl", {class: "figures"},
        figure("Photos", taught.size.toLocaleString("en")),
        figure("Expected accuracy", accuracy),
        figure("Would more photos help?", advice),
        confused.length > 0 && figure("Taken for", confused.map(([other, count], place) =>
          [place ? ", " : "", name(other), make("small", {}, ` ${count}×`)]))),
      taught.indistinct_from.length > 0 && make("p", {class: "notice"}, "It is hard to tell apart from ",
        listed(taught.indistinct_from), ". Check the photos of both, or merge them."),
      notShown(taught),
    ],
    groups: taughtGroups(page, taught),
  };
}

export function noClassView(page, board) {
  return {
    intro: [make("h1", {}, "No class"), note("The classifier calls photos like these unknown."),
      notShown(board.counter_examples)],
    groups: taughtGroups(page, board.counter_examples),
  };
}

export function leftOutView(board) {
  const shown = board.left_out.slice(0, MOST_FILES_LISTED), more = board.left_out.length - shown.length;
  return {
    intro: [
      make("h1", {}, "Left out"), note("These files take no part. A photo that you mend appears by itself."),
      board.copies > 0 && make("p", {class: "notice"},
        `Each photo is shown once, so ${counted(board.copies, "file")} with the same picture as another `,
        board.copies === 1 ? "is hidden." : "are hidden."),
      make("ul", {class: "files"}, shown.map(([file, why]) => make("li", {}, name(file), make("small", {}, why)))),
      more > 0 && note(`And ${counted(more, "more file")}.`),
    ],
    groups: [],
  };
}
