// Files and folders that are picked or dropped, and sending one of them to the server.

import {sentence} from "./dom.js";
import {NoAnswer, ask} from "./http.js";

const MOST_BYTES = 32 << 20; // MAX_BODY_BYTES in limits.py
const LEFT_BY_SYSTEMS = /^(\.|thumbs\.db$|desktop\.ini$|__macosx$)/i;

/** Return the files at any depth in a dropped entry. One that gives none comes as its `fault`. */
async function filesIn(entry) {
  try {
    if (entry.isFile) return [await new Promise((...ends) => entry.file(...ends))];
    const reader = entry.createReader(), files = [];
    for (let batch; (batch = await new Promise((...ends) => reader.readEntries(...ends))).length;) {
      for (const inner of batch) {
        if (!LEFT_BY_SYSTEMS.test(inner.name)) files.push(await filesIn(inner));
      }
    }
    if (files.length) return files.flat();
    return [{name: entry.name, fault: "This folder is empty: drop one that has photos."}];
  } catch {
    return [{name: entry.name, fault: "The browser may not read this: check its permissions."}];
  }
}

/** Call `take` with the files that are dropped anywhere on the page, or picked in these inputs. */
export function onFiles(inputs, take) {
  for (const input of inputs) {
    input.onchange = () => {
      const files = [...input.files].filter((file) => !LEFT_BY_SYSTEMS.test(file.name));
      input.value = ""; // or the same file, picked again, would be no change
      take(files);
    };
  }
  const showTarget = (isOver) => document.body.classList.toggle("dropping", isOver);
  addEventListener("dragover", (event) => {
    event.preventDefault();
    showTarget(event.dataTransfer.types.includes("Files"));
  });
  addEventListener("dragleave", (event) => event.relatedTarget || showTarget(false));
  addEventListener("drop", async (event) => {
    event.preventDefault();
    showTarget(false);
    const items = [...event.dataTransfer.items].filter((item) => item.kind === "file");
    if (!items.length) return;
    const found = items.map((item) => {
      const entry = item.webkitGetAsEntry();
      return entry ? filesIn(entry) : [item.getAsFile()];
    });
    take((await Promise.all(found)).flat());
  });
}

/** Return the server's answer to one file. An error's message says what is wrong, and what to do. */
export async function send(address, file) {
  if (file.fault) throw new Error(file.fault);
  if (file.size > MOST_BYTES) {
    throw new Error(`It has ${Math.ceil(file.size / 2 ** 20)} MB, above the limit of 32 MB: save it smaller.`);
  }
  const body = new FormData();
  body.append("image", file, file.name);
  try {
    return await ask(address, {body, size: file.size});
  } catch (error) {
    if (error instanceof NoAnswer) throw error;
    const reason = error.message.replace(`cannot read the image ${file.name}: `, "");
    const remedy = reason !== error.message ? " Choose a photo, such as a JPEG, a PNG or a TIFF." : "";
    throw new Error(sentence(reason) + remedy);
  }
}
