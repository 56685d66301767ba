// Numbers as text, and sums and groups of lists.

// Four digits, and more where those would pass for a round number, as for 0.99997.
function figure(value) {
  if (typeof value !== "number") return value ?? "";
  if (Number.isSafeInteger(value)) return String(value);
  const size = Math.abs(value);
  if (size >= 1000 && size < 1e9) return value.toFixed(1);
  const isPlain = size >= 1e-3 && size < 1e9;
  const texts = [isPlain ? 4 : 3, 4, 5, 6, 7].map((digits) =>
    isPlain ? value.toPrecision(digits) : value.toExponential(digits - 1),
  );
  const round = Number(value.toPrecision(1));
  return texts.find((text) => Number(text) === value || Number(text) !== round) ?? texts[0];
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
