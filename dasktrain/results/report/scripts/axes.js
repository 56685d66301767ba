// The labels and ticks of plots.

const MOST_TICKS = 6;

// Plotly reads labels as HTML. Hover texts need no escaping, as `showTooltip` shows them itself.
const escaped = (text) =>
  text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

const truncated = (letters, length) =>
  letters.length > length ? `${letters.slice(0, length - 1).join("")}…` : letters.join("");

const label = (text, length = 40) => escaped(truncated([...String(text)], length));

// Labels that differ from one another. Texts that begin alike lose their common beginning in place
// of their ends, and any that are equal even then are numbered.
function distinctLabels(texts, length) {
  function shortened(all, room) {
    const short = all.map((letters) => truncated(letters, room));
    for (const alike of grouped([...all.keys()], (i) => short[i]).values()) {
      const [first, ...others] = alike.map((i) => all[i]);
      let common = first.findIndex((letter, at) => others.some((other) => other[at] !== letter));
      if (common < 0) common = first.length;
      // The label starts with the word that differs, or as early as its ending leaves room for.
      let word = common;
      while (word > common - room / 2 && /[\p{L}\p{N}]/u.test(first[word - 1] ?? "")) word--;
      const longest = most(alike.map((i) => all[i].length));
      const from = Math.min(word, longest - room + 1);
      if (!others.length || longest <= room || from < 2) continue;
      const ends = shortened(
        alike.map((i) => ["…", ...all[i].slice(from)]),
        room,
      );
      alike.forEach((i, place) => (short[i] = ends[place]));
    }
    return short;
  }
  const seen = new Map();
  return shortened(
    texts.map((text) => [...String(text)]),
    length,
  ).map((text) => {
    seen.set(text, (seen.get(text) ?? 0) + 1);
    return escaped(seen.get(text) > 1 ? `${text} (${seen.get(text)})` : text);
  });
}

// Besides Plotly's own keys, `more` may have `whole`, for an axis of whole numbers.
function axis(title, more) {
  const lines = { gridcolor: colour("line"), nticks: 8, zeroline: false, automargin: true };
  const numbers = { type: "linear", tickformat: ".12~g" };
  return { title: { text: label(title, 60), standoff: 8 }, ...numbers, ...lines, ...more };
}

const tidy = (value) => Number(value.toPrecision(12));

function tickText(value) {
  const size = Math.abs(value);
  const isPlain = size === 0 || (size >= 1e-3 && size < 1e6);
  return isPlain ? String(value) : value.toExponential().replace("+", "");
}

function linearTicks(low, high, whole) {
  if (!(high > low)) return [tidy(low)];
  const power = 10 ** Math.floor(Math.log10((high - low) / MOST_TICKS));
  const sizes = [1, 2, 5, 10, 20].map((factor) => Math.max(factor * power, whole ? 1 : 0));
  const size = sizes.find((each) => (high - low) / each < MOST_TICKS);
  const [first, last] = [Math.ceil(low / size), Math.floor(high / size)];
  return Array.from({ length: last - first + 1 }, (_, i) => tidy((first + i) * size));
}

// The densest round numbers that fit: 1, 2, 5, or 1, 3, or some of the powers of ten.
function logTicks(low, high, whole) {
  if (high < 6 * low) return linearTicks(low, high, whole);
  const [first, last] = [Math.floor(Math.log10(low)), Math.ceil(Math.log10(high))];
  const powers = Array.from({ length: last - first + 1 }, (_, i) => first + i);
  const ticks = (factors, stride) =>
    powers
      .filter((power) => power % stride === 0)
      .flatMap((power) => factors.map((factor) => Number(`${factor}e${power}`)))
      .filter((tick) => tick >= low && tick <= high && (!whole || tick >= 1));
  const sparsest = ticks([1], Math.ceil(powers.length / MOST_TICKS));
  const denser = [ticks([1, 2, 5], 1), ticks([1, 3], 1), ticks([1], 1)];
  return denser.find((some) => some.length <= MOST_TICKS) ?? sparsest;
}

// Plotly's own ticks crowd a logarithmic axis, and fall between whole numbers.
const needsTicks = (each) => each && (each.type === "log" || each.whole);

// `range` is as Plotly gives it, which for a logarithmic axis is in powers of ten.
function ticksFor({ type, whole }, range) {
  const [low, high] = [least(range), most(range)];
  const raised = (power) => 10 ** Math.min(Math.max(power, -323), 308); // what a number can hold
  const tickvals =
    type === "log" ? logTicks(raised(low), raised(high), whole) : linearTicks(low, high, whole);
  return { tickvals, ticktext: tickvals.map(tickText) };
}

function setTicks(layout, traces) {
  for (const letter of ["x", "y"]) {
    const each = layout[`${letter}axis`];
    if (!needsTicks(each)) continue;
    const values = traces
      .filter((trace) => !trace[`${letter}axis`])
      .flatMap((trace) => trace[letter].filter((value) => fitsScale(value, each.type)));
    if (each.range) Object.assign(each, ticksFor(each, each.range));
    if (each.range || !values.length) continue;
    const scale = each.type === "log" ? Math.log10 : Number;
    const [low, high] = [scale(least(values)), scale(most(values))];
    const margin = (high - low) / 25; // a little less than Plotly leaves around the points
    Object.assign(each, ticksFor(each, [low - margin, high + margin]));
  }
}
