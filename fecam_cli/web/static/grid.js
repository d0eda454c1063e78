// Groups of photos, and selecting among them by pointer and by keyboard.
//
// A group is {key, kind, title, photos, controls}, and a photo is {id, name, caption, …}. A group
// shows a few rows at first, and its controls act only on the photos that are shown.

import {arrange, button, counted, fill, make, setText} from "./dom.js";
import {pictureOf} from "./session.js";

const ROWS = 4, MORE_ROWS = 12;
const GAP = 8, LEAST_SIDE = {narrow: 96, wide: 108}; // pixels

export class Grid {
  selected = new Set(); // of ids
  dragged = []; // the photos that are being dragged to a class
  #root; #listeners; #groups = []; #sections = new Map(); #tiles = new Map(); #photos = new Map();
  #rows = new Map(); #columns = 0; #anchor = null; #focused = null;

  constructor(root, listeners) {
    this.#root = root;
    this.#listeners = listeners;
    root.onclick = (event) => this.#click(event);
    root.ondblclick = (event) => this.#open(event.target.closest(".tile"));
    root.ondragstart = ({target, dataTransfer}) => {
      const photo = this.#photos.get(target.dataset?.id);
      if (!photo) return;
      this.dragged = this.selected.has(photo.id) ? this.selection : [photo];
      dataTransfer.setData("application/x-fecam-photos", "");
    };
    root.ondragend = () => { this.dragged = []; };
    root.onkeydown = (event) => this.#key(event);
    root.addEventListener("focusin", ({target}) => target.matches(".tile") && this.#makeTabStop(target));
    this.#measure();
    new ResizeObserver(() => this.#measure() && this.show(this.#groups)).observe(root);
  }

  /** The photos that are shown, in their order. */
  get photos() { return [...this.#photos.values()]; }

  get selection() { return this.photos.filter(({id}) => this.selected.has(id)); }

  /** The photo that has the keyboard's focus, as a list. */
  get focused() { return this.photos.filter(({id}) => id === document.activeElement?.dataset.id); }

  /** Forget the selection and the opened rows, before another view is shown. */
  reset() {
    this.#rows.clear();
    this.selected.clear();
  }

  show(groups) {
    const [focused] = this.focused, place = this.photos.indexOf(focused);
    const sections = new Map(), tiles = new Map();
    this.#groups = groups;
    this.#photos = new Map();
    for (const group of groups) {
      const section = this.#sections.get(group.key) ?? this.#newSection(group);
      const shown = this.#shownOf(group);
      for (const photo of shown) {
        this.#photos.set(photo.id, photo);
        tiles.set(photo.id, this.#tileFor(photo));
      }
      sections.set(group.key, Object.assign(section, {group, shown}));
    }
    [this.#sections, this.#tiles] = [sections, tiles];
    sections.forEach((section) => this.#renew(section));
    arrange(this.#root, [...sections.values()].map(({element}) => element));
    if (focused && document.activeElement?.dataset.id !== focused.id) {
      const heir = tiles.get(focused.id) ?? [...tiles.values()][Math.min(place, tiles.size - 1)];
      heir?.focus({preventScroll: true});
    }
    this.select([...this.selected]);
  }

  /** Make these photos the selection, as far as they are shown. */
  select(ids) {
    const before = this.selected;
    this.selected = new Set(ids.filter((id) => this.#tiles.has(id)));
    for (const id of [...before, ...this.selected]) {
      this.#tiles.get(id)?.setAttribute("aria-selected", this.selected.has(id));
    }
    for (const {controls, group, shown} of this.#sections.values()) {
      controls.update(shown.filter(({id}) => !this.selected.has(id)), shown, group);
    }
    this.#listeners.onSelect();
  }

  /** Dim photos that are about to move, or with `isBusy` false take that back. */
  markBusy(photos, isBusy = true) {
    for (const {id} of photos) this.#tiles.get(id)?.setAttribute("aria-busy", isBusy);
  }

  /** Give the keyboard to these photos, whose neighbour gets it once they are gone. */
  focusOn(photos) {
    this.#tiles.get(photos[0]?.id)?.focus({preventScroll: true});
  }

  scrollToKind(kind) {
    const section = [...this.#sections.values()].find(({group}) => group.kind === kind);
    section?.element.scrollIntoView();
    section?.list.firstElementChild.focus({preventScroll: true});
  }

  /** Fit the columns to the width, and return whether their number has changed. */
  #measure() {
    const width = this.#root.clientWidth, before = this.#columns;
    const least = width < 600 ? LEAST_SIDE.narrow : LEAST_SIDE.wide;
    this.#columns = Math.max(2, Math.floor((width + GAP) / (least + GAP)));
    this.#root.style.setProperty("--columns", this.#columns);
    this.#root.style.setProperty("--tile", `${(width + GAP) / this.#columns - GAP}px`);
    return this.#columns !== before;
  }

  /** Return a group's first rows, and as many more as keep its selected photos in sight. */
  #shownOf(group) {
    const last = group.photos.findLastIndex(({id}) => this.selected.has(id));
    const rows = Math.max(this.#rows.get(group.key) ?? group.rows ?? ROWS, Math.ceil((last + 1) / this.#columns));
    const isNearlyAll = group.photos.length <= (rows + 1) * this.#columns;
    return isNearlyAll ? group.photos : group.photos.slice(0, rows * this.#columns);
  }

  #newSection(group) {
    const heading = make("h2"), controls = group.controls();
    const list = make("div", {class: "tiles", role: "listbox", "aria-multiselectable": "true"});
    const more = button("", () => {
      const shown = this.#sections.get(group.key).shown.length;
      this.#rows.set(group.key, Math.ceil(shown / this.#columns) + MORE_ROWS);
      this.show(this.#groups);
    }, {class: "quiet more"});
    const element = make("section", {class: "group", "data-kind": group.kind},
      make("header", {}, heading, controls.element), list, more);
    return {element, heading, controls, list, more};
  }

  #renew({heading, list, more, group, shown}) {
    const hidden = group.photos.length - shown.length;
    fill(heading, group.title, " ", make("small", {}, counted(group.photos.length, "photo"), group.remark));
    list.setAttribute("aria-label", heading.textContent);
    list.style.setProperty("--rows", Math.ceil(shown.length / this.#columns));
    const tiles = shown.map(({id}) => this.#tiles.get(id));
    arrange(list, tiles);
    this.#makeTabStop(tiles.includes(this.#focused) ? this.#focused : tiles[0], false);
    more.hidden = !hidden;
    setText(more, `Show more (${hidden.toLocaleString("en")} not shown)`);
  }

  #tileFor(photo) {
    const tile = this.#tiles.get(photo.id) ?? make("div",
      {class: "tile", role: "option", tabindex: -1, draggable: "true", "aria-selected": "false",
        "data-id": photo.id, title: photo.name},
      make("img", {loading: "lazy", decoding: "async", alt: "", draggable: "false", src: pictureOf(photo.id),
        onerror: ({target}) => { target.hidden = true; }}),
      make("bdi", {class: "caption"}),
      make("span", {class: "zoom", "aria-hidden": "true", title: "Open large"}));
    const [image] = tile.children;
    if (image.hidden) Object.assign(image, {hidden: false, src: image.src}); // it failed, so try again
    setText(tile.children[1], photo.caption ?? "");
    return tile;
  }

  /** Let Tab stop at this tile alone in its group. */
  #makeTabStop(tile, isFocused = true) {
    for (const other of tile.parentElement.querySelectorAll("[tabindex='0']")) other.tabIndex = -1;
    tile.tabIndex = 0;
    if (isFocused) this.#focused = tile;
  }

  #open(tile) {
    if (tile) this.#listeners.onOpen(this.#photos.get(tile.dataset.id));
  }

  #toggle(id) {
    this.#anchor = id;
    const others = [...this.selected].filter((each) => each !== id);
    this.select(this.selected.has(id) ? others : [...others, id]);
  }

  #selectUpTo(id) {
    const ids = [...this.#photos.keys()];
    const ends = [ids.includes(this.#anchor) ? this.#anchor : id, id].map((each) => ids.indexOf(each));
    this.select([...this.selected, ...ids.slice(Math.min(...ends), Math.max(...ends) + 1)]);
  }

  #click(event) {
    const tile = event.target.closest(".tile");
    if (!tile) return;
    if (event.target.matches(".zoom")) this.#open(tile);
    else if (event.shiftKey) this.#selectUpTo(tile.dataset.id);
    else this.#toggle(tile.dataset.id);
  }

  /** Return the tile that an arrow key leads to. Past a group's edge lies the next group. */
  #neighbour(tile, key) {
    const lists = [...this.#sections.values()].map(({list}) => list);
    const own = tile.parentElement, tiles = [...own.children], place = tiles.indexOf(tile);
    const step = {ArrowLeft: -1, ArrowRight: 1, ArrowUp: -this.#columns, ArrowDown: this.#columns}[key];
    const row = (index) => Math.floor(index / this.#columns);
    if (tiles[place + step]) return tiles[place + step];
    if (step > 1 && row(place) < row(tiles.length - 1)) return tiles.at(-1);
    const next = lists[lists.indexOf(own) + Math.sign(step)];
    return step > 0 ? next?.firstElementChild : next?.lastElementChild;
  }

  #key(event) {
    const tile = event.target, {key} = event, isCommand = event.ctrlKey || event.metaKey;
    if (!tile.matches(".tile") || event.altKey) return;
    if (key.startsWith("Arrow")) {
      const next = this.#neighbour(tile, key);
      next?.focus();
      if (next && event.shiftKey) {
        this.#anchor = tile.dataset.id;
        this.#selectUpTo(next.dataset.id);
      }
    } else if (key === " ") this.#toggle(tile.dataset.id);
    else if (key === "Enter") this.#open(tile);
    else if (key === "a" && isCommand) {
      this.select([...this.selected, ...[...tile.parentElement.children].map((each) => each.dataset.id)]);
    } else return;
    event.preventDefault();
  }
}
