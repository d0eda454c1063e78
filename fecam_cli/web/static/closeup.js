// One photo large: what the classifier says, what the network saw, and the nearest taught photos.

import {nearestClasses, verdict} from "./answer.js";
import {NO_CLASS} from "./changes.js";
import {openDialog} from "./dialogs.js";
import {button, classInput, fill, make, name, sentence} from "./dom.js";
import {ask} from "./http.js";
import {address, pictureOf} from "./session.js";

const heading = (text) => make("h3", {}, text);

/** Open `first`, one of `photos`, among which the arrows then move. */
export function openCloseup(page, photos, first) {
  const title = make("h2"), sides = make("div", {class: "sides"});
  let place = photos.indexOf(first), current, closeDialog;

  function neighbours(nearest) {
    return make("div", {class: "gallery"}, nearest.map(({id, name: file, label}) => make("figure", {},
      button(make("img", {src: pictureOf(id), alt: file}),
        () => show({id, name: file, taughtAs: label ?? NO_CLASS}), {title: file}),
      make("figcaption", {}, label == null ? "No class" : name(label)))));
  }

  function teaching(photo, answer) {
    const guess = photo.taughtAs == null && answer && !answer.unknown ? answer.label : "";
    const input = classInput({value: guess, "aria-label": "Class", placeholder: "Class"});
    return make("form", {class: "naming", onsubmit(event) {
      event.preventDefault();
      closeDialog();
      page.teach([photo], input.value);
    }}, input, make("button", {class: "primary"}, "Teach"));
  }

  function facts(photo, {is_read: isRead, answer, nearest}) {
    const {taughtAs} = photo;
    return [
      taughtAs != null && [heading("Taught as"), make("p", {}, taughtAs === NO_CLASS ? "No class" : name(taughtAs))],
      heading("The classifier says"),
      answer ? [verdict(answer), nearestClasses(answer)]
        : make("p", {}, isRead ? "Nothing, as it has no class yet." : "Nothing yet: the photo is still being read."),
      teaching(photo, answer),
      isRead && [heading("What the network saw"),
        make("img", {class: "crop", src: pictureOf(photo.id, "crop"), alt: "The part of the photo that counts"})],
      nearest.length > 0 && [heading("The nearest taught photos"), neighbours(nearest)],
    ];
  }

  async function show(photo) {
    const side = make("div", {}, make("small", {}, "Looking…"));
    if (sides.contains(document.activeElement)) dialog.querySelector("[autofocus]").focus();
    current = photo;
    fill(title, name(photo.name));
    fill(sides, make("img", {src: pictureOf(photo.id, "large"), alt: photo.name}), side);
    try {
      const details = await ask(address(`photos/${photo.id}`));
      if (photo === current) fill(side, facts(photo, details));
    } catch (error) {
      fill(side, make("p", {class: "notice bad"}, sentence(error.message)));
    }
  }

  const step = (by) => show(photos[(place = (place + by + photos.length) % photos.length)]);
  const dialog = openDialog("A photo", (close) => {
    closeDialog = close;
    return [make("header", {}, title,
      button("‹", () => step(-1), {"aria-label": "Previous photo"}),
      button("›", () => step(1), {"aria-label": "Next photo"}),
      button("Close", close, {autofocus: true})), sides];
  }, "photo");
  dialog.onkeydown = ({key, target}) => {
    const by = {ArrowLeft: -1, ArrowRight: 1}[key];
    if (by && !target.matches("input")) step(by);
  };
  show(first);
}
