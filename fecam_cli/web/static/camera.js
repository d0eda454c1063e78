// Taking photos with the camera. Each is added at once, and taught if a class is typed.

import {openDialog} from "./dialogs.js";
import {button, classInput, counted, fill, make} from "./dom.js";

const REASONS = {
  NotAllowedError: "The browser may not use the camera. Allow that beside the address, and try again.",
  NotFoundError: "This computer has no camera.",
  NotReadableError: "Another program is using the camera. Close that, and try again.",
};

function frameOf(video) {
  const canvas = make("canvas", {width: video.videoWidth, height: video.videoHeight});
  canvas.getContext("2d").drawImage(video, 0, 0);
  return new Promise((done) => canvas.toBlob(done, "image/jpeg", 0.92));
}

export async function openCamera(page) {
  const video = make("video", {autoplay: true, playsinline: true});
  const view = make("div", {}, make("p", {class: "note"}, "Waiting for the camera…"));
  const label = classInput({required: false, placeholder: "Leave empty to sort them later"});
  const count = make("p", {class: "note", role: "status"});
  let taken = 0;

  const shutter = button("Take a photo", async () => {
    const time = new Date().toISOString().replaceAll(":", "-").slice(0, 19), typed = label.value.trim();
    const added = await page.addFiles([new File([await frameOf(video)], `camera ${time}.jpg`)]);
    taken += added.length;
    fill(count, added.length ? `${counted(taken, "photo")} taken.` : "That photo could not be added.");
    if (added.length && typed) page.teach(added, typed);
  }, {class: "primary", disabled: true});
  video.onplaying = () => {
    shutter.disabled = false;
    if (!label.value) shutter.focus();
  };

  const dialog = openDialog("Camera", (close) => [
    make("h2", {}, "Camera"), view, make("label", {}, "Teach them as", label), count,
    make("div", {class: "row"}, button("Done", close), shutter),
  ], "camera");
  try {
    const stream = await navigator.mediaDevices.getUserMedia({video: {facingMode: "environment", width: 1280}});
    const release = () => stream.getTracks().forEach((track) => track.stop());
    if (!dialog.open) return release();
    dialog.addEventListener("close", release);
    video.srcObject = stream;
    fill(view, video);
  } catch (error) {
    fill(view, make("p", {class: "notice bad"}, REASONS[error.name] ?? "The camera cannot be used here."));
  }
}
