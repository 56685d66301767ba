// Helpers that make DOM elements. Text from the user only ever becomes a text node, never markup.
//
// `render` describes the whole page anew after each change. An element that the last rendering made
// at the same place is reused, so the focus, a selection, a scroll position and a plot stay.

let scope = null;
let [retained, previous] = [new Map(), new Map()];

function render() {
  [previous, retained] = [retained, new Map()];
  setChildren(document.body, within("", page));
  for (const [key, old] of previous) if (!retained.has(key)) old.onDiscarded?.();
  for (const made of retained.values()) made.onShown?.();
}

// Names a place on the page. The plots within it are redrawn when `stamp` changes.
function within(name, make, stamp = scope?.stamp) {
  const outer = scope;
  scope = { path: `${outer?.path ?? ""}/${name}`, counts: new Map(), stamp };
  try {
    return make();
  } finally {
    scope = outer;
  }
}

const keyHere = (name) => `${scope.path}:${name}`;

function retainedElement(tag, properties) {
  const kind = `${tag}.${properties.className} ${Object.keys(properties)}`;
  scope.counts.set(kind, (scope.counts.get(kind) ?? 0) + 1);
  const key = keyHere(`${kind} ${scope.counts.get(kind)}`);
  retained.set(key, previous.get(key) ?? document.createElement(tag));
  return retained.get(key);
}

const EDITED_BY_THE_READER = ["value", "checked", "selectedIndex"];

function element(tag, properties = {}, ...children) {
  const made = scope ? retainedElement(tag, properties) : document.createElement(tag);
  setChildren(made, children);
  for (const [name, value] of Object.entries(properties)) {
    const now = (EDITED_BY_THE_READER.includes(name) ? made : made.given)?.[name];
    if (now !== value) made[name] = value;
  }
  return Object.assign(made, { given: properties });
}

// Moves no node that is in its place already, since that would take its focus.
function setChildren(parent, children) {
  const before = parent.shown ?? [];
  const given = children.flat(Infinity).filter((child) => child != null && child !== false);
  parent.shown = given.map((child, i) => {
    if (child instanceof Node) return child;
    const isSame = before[i] instanceof Text && before[i].data === String(child);
    return isSame ? before[i] : document.createTextNode(child);
  });
  const staying = new Set(parent.shown);
  before.forEach((node) => !staying.has(node) && node.parentNode === parent && node.remove());
  let next = parent.firstChild;
  for (const node of parent.shown) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

const quiet = (text) => element("span", { className: "quiet" }, text);
const note = (text) => element("p", { className: "quiet" }, text);

function card(title, controls, ...children) {
  const header = element("header", {}, element("h3", {}, title), controls);
  return element("div", { className: "card" }, header, ...children);
}

// A definition list of [name, value] pairs, without those that have no value.
function facts(pairs, className = "facts") {
  const given = pairs.filter(([, value]) => value != null && value !== "");
  const entries = given.map(([name, value]) => [
    element("dt", {}, name),
    element("dd", {}, figure(value)),
  ]);
  const tiled = className === "tiles" ? entries.map((e) => element("div", {}, e)) : entries.flat();
  return element("dl", { className }, tiled);
}

function choose(label, names, initial = 0) {
  const key = keyHere(label);
  const chosen = names.indexOf(view.get(key));
  const properties = {
    ariaLabel: label,
    hidden: names.length < 2,
    selectedIndex: chosen < 0 ? initial : chosen,
    onchange: ({ target }) => view.set(key, names[target.selectedIndex]),
  };
  return element(
    "select",
    properties,
    names.map((name) => element("option", {}, name)),
  );
}

const linkButton = (text, onclick) => element("button", { className: "link", onclick }, text);

// A checkbox for whether `item` is in the list that the view has under `key`.
function tickBox(key, item, label) {
  const ticked = view.get(key, []);
  const others = ticked.filter((each) => each !== item);
  const onchange = ({ target }) => view.set(key, target.checked ? [...others, item] : others);
  const checked = ticked.includes(item);
  return element("input", { type: "checkbox", ariaLabel: label, checked, onchange });
}

function folded(title, ...children) {
  const key = keyHere(`open ${title}`);
  const ontoggle = ({ target }) => view.set(key, target.open, { affectsPlots: false });
  const open = view.get(key, false);
  return element("details", { open, ontoggle }, element("summary", {}, title), children);
}

// Properties that give an element its scroll position back after a reload.
function keepingScroll(key, onscroll = () => {}) {
  return {
    onscroll() {
      view.note(key, [this.scrollLeft, this.scrollTop]);
      onscroll(this);
    },
    onShown() {
      if (!this.wasShown) this.scrollTo(...view.get(key, [0, 0]));
      this.wasShown = true;
    },
  };
}

const pre = (text) => element("pre", {}, text);

const palette = getComputedStyle(document.documentElement);
const colour = (name) => (palette.getPropertyValue(`--${name}`) || colour("pruned")).trim();

const statusWord = (status) => (status === "error" ? "failed" : status);

function statusMark(status) {
  const style = `--colour: var(--${status})`;
  return element("span", { className: "status", style }, statusWord(status));
}
