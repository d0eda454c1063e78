// The classifier's answer for one photo, as both pages show it.

import {make, name, percent} from "./dom.js";

/** Return the verdict as a heading. */
export function verdict(answer) {
  if (!answer.unknown) return make("h2", {class: "verdict"}, name(answer.label));
  const why = answer.novelty > 1 ? "It is like none of the classes." : "It is not sure enough to say.";
  return make("h2", {class: "verdict unknown"}, "Unknown ", make("small", {}, why));
}

/** Return the nearest classes. An unknown photo gets no bars, which would read as an answer. */
export function nearestClasses(answer) {
  if (answer.unknown) {
    const names = answer.top.map(({label}, place) => [place ? ", " : "", name(label)]);
    return make("p", {class: "note"}, "Nearest: ", names);
  }
  return make("table", {class: "chances"}, answer.top.map(({label, confidence}) => {
    const bar = make("meter", {value: confidence, "aria-hidden": "true"});
    return make("tr", {}, [name(label), bar, percent(confidence)].map((each) => make("td", {}, each)));
  }));
}
