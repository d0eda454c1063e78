// Building elements. Names of files and classes only ever become text nodes or attributes.

export const find = (query, within = document) => within.querySelector(query);

/** Return an element. A key that starts with "on" is a handler, and any other an attribute. */
export function make(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) element[key] = value;
    else if (value !== false && value != null) element.setAttribute(key, value === true ? "" : value);
  }
  fill(element, children);
  return element;
}

/** Replace an element's children, leaving out those that are null or false. */
export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((each) => each != null && each !== false));
}

/** Like `fill` for elements, but those that stay are not moved, and so keep their focus. */
export function arrange(parent, children) {
  const wanted = new Set(children);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  let next = parent.firstElementChild;
  for (const child of children) {
    if (child === next) next = next.nextElementSibling;
    else parent.insertBefore(child, next);
  }
}

/** Set an element's text, unless it has that already: a screen reader would say it again. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** A user's own text, which cannot turn the direction of the words around it. */
export const name = (text) => make("bdi", {}, text);

export const button = (label, onclick, attributes = {}) =>
  make("button", {type: "button", onclick, ...attributes}, label);

/** A field for the name of a class, which suggests the known ones. */
export const classInput = (attributes) => make("input", {type: "text", list: "names", required: true,
  pattern: ".*\\S.*", autocomplete: "off", autocapitalize: "none", ...attributes});

export const percent = (share) => `${Math.round(100 * share)}%`;

export const counted = (count, noun) =>
  `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : noun.endsWith("s") ? "es" : "s"}`;

export const sentence = (text) => text.replace(/^(?!fecam)./, (first) => first.toUpperCase()) + (/[.?]$/.test(text) ? "" : ".");
