// Helpers that make DOM elements and format text. Text from the user only ever becomes a text
// node, never markup.

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.flat().filter((child) => child != null && child !== false));
  return made;
}

// What `textContent` would be, for anything that `element` takes as a child.
const textOf = (shown) =>
  Array.isArray(shown) ? shown.map(textOf).join("") : shown?.textContent ?? String(shown || "");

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

function choose(label, names, onchange, selectedIndex = 0) {
  const options = names.map((name) => element("option", {}, name));
  const select = element("select", { ariaLabel: label, onchange }, options);
  return Object.assign(select, { selectedIndex, hidden: names.length < 2 });
}

const palette = getComputedStyle(document.documentElement);
const colour = (name) => (palette.getPropertyValue(`--${name}`) || colour("pruned")).trim();

const statusWord = (status) => (status === "error" ? "failed" : status);

function statusMark(status) {
  const style = `--colour: var(--${status})`;
  return element("span", { className: "status", style }, statusWord(status));
}

function figure(value) {
  if (typeof value !== "number") return value ?? "";
  if (Number.isSafeInteger(value)) return String(value);
  const size = Math.abs(value);
  if (size < 1e-3 || size >= 1e9) return value.toExponential(2);
  return size >= 1000 ? value.toFixed(1) : value.toPrecision(4);
}

function plusOrMinus(spread) {
  if (!Number.isFinite(spread)) return "";
  return ` ± ${spread && spread < 10 ? spread.toPrecision(2) : Number(spread.toPrecision(2))}`;
}

const percent = (share) => `${Math.round(100 * share)}%`;
const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
const clock = (seconds) => new Date(seconds * 1000).toLocaleString();

function duration(seconds) {
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 60) return `${seconds.toFixed(1)} s`;
  const minutes = Math.floor(seconds / 60);
  if (minutes < 60) return `${minutes} min ${Math.floor(seconds % 60)} s`;
  return `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

function grouped(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return groups;
}

const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
const least = (numbers) => numbers.reduce((a, b) => Math.min(a, b), Infinity);
const most = (numbers) => numbers.reduce((a, b) => Math.max(a, b), -Infinity);
