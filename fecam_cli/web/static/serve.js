// The page of `fecam serve`: each photo that is dropped or picked gets an answer, the newest first.

import {nearestClasses, verdict} from "./answer.js";
import {button, counted, fill, find, make, name} from "./dom.js";
import {onFiles, send} from "./files.js";
import {NoAnswer, ask} from "./http.js";

const MOST_CLASSES_SHOWN = 200;

async function listClasses() {
  const names = await ask("classes").catch(() => null);
  if (!names) return; // the next photo's answer says why
  const shown = names.slice(0, MOST_CLASSES_SHOWN), more = names.length - shown.length;
  find("#classes").hidden = false;
  fill(find("#classes summary"), `It knows ${counted(names.length, "class")}`);
  const tags = shown.map((each) => make("bdi", {class: "tag"}, each));
  fill(find("#classes p"), tags, more > 0 && `and ${more} more`);
}

/** Show a photo. The server draws one that the browser cannot, such as a TIFF or a HEIC. */
async function showPicture(frame, file, isAnswered) {
  const image = make("img", {alt: "", src: URL.createObjectURL(file)});
  try {
    await image.decode();
  } catch {
    const preview = (await isAnswered) && (await send("preview", file).catch(() => null));
    if (!preview) return;
    image.src = URL.createObjectURL(preview);
  }
  fill(frame, image);
}

/** Return a photo's row, and the function that asks for its answer. */
function rowFor(file) {
  const frame = make("div", {class: "picture"}), result = make("div", {}, make("small", {}, "Waiting…"));
  const caption = make("p", {class: "file"}, name(file.name));

  async function answer() {
    fill(result, make("small", {}, "Looking…"));
    const asking = send("predict", file);
    if (!file.fault) showPicture(frame, file, asking.then(() => true, () => false));
    try {
      const found = await asking;
      fill(result, verdict(found), nearestClasses(found));
    } catch (error) {
      fail(error);
      return error;
    }
  }

  function fail(error) {
    const retry = error instanceof NoAnswer && button("Try again", answer);
    fill(result, make("p", {class: "notice bad"}, error.message), retry);
  }

  return {element: make("li", {}, frame, make("div", {}, caption, result)), answer, fail};
}

async function classify(files) {
  if (!files.length) return;
  const rows = files.map(rowFor);
  find("#welcome").hidden = true;
  find("#answers").prepend(...rows.map((row) => row.element));
  scrollTo(0, 0);
  let error;
  for (const row of rows) {
    if (error instanceof NoAnswer) row.fail(error);
    else error = await row.answer();
  }
  listClasses();
}

find("#choose").onclick = () => find("input").click();
onFiles([find("input")], classify);
listClasses();
