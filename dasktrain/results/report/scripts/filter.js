// A step's filter, such as `lr < 1e-3 and opt = sgd`. `and` binds more tightly than `or`. A clause
// without a comparison is a text to look for.

const TOKEN = /"(?:[^"\\]|\\.)*"|'[^']*'|[<>=!]=|[<>=,]|(?:[^\s<>=!,]|!(?!=))+/g;
const ORDERS = new Map([
  ["<", (a, b) => a < b],
  ["<=", (a, b) => a <= b],
  [">", (a, b) => a > b],
  [">=", (a, b) => a >= b],
]);
const SIGNS = [...ORDERS.keys(), "=", "==", "!="];

class FilterProblem extends Error {}

const isKeyword = (text) => /^(and|or|in)$/i.test(text);
const asWord = (value) =>
  /^[^\s<>=!,"'()[\]]+$/.test(value) && !isKeyword(value) ? String(value) : JSON.stringify(value);

function unquoted(text) {
  if (/^'[^']*'$/.test(text)) return text.slice(1, -1);
  try {
    return text.startsWith('"') ? JSON.parse(text) : text;
  } catch {
    return text;
  }
}

// What a filter can name, the step's own names first.
const fieldsOf = (step) => [
  ...metricColumns(step),
  ...hpColumns(step),
  ...trialColumns(step),
  { name: "host", value: (trial) => trial.attempts.at(-1)?.slots[0][0] },
];

// The fields with this name, or else with this ending of a dotted name.
function fieldsNamed(step, name) {
  const fields = fieldsOf(step);
  const exact = fields.find((field) => field.name === name);
  const ending = new Map(fields.filter((f) => f.name.endsWith(`.${name}`)).map((f) => [f.name, f]));
  const isOwn = step.metrics.includes(name) || step.hps.some((hp) => hp.name === name);
  return exact && (isOwn || !ending.size) ? [exact] : [...ending.values()];
}

function shortName(step, name) {
  const last = name.split(".").at(-1);
  const [first, ...others] = fieldsNamed(step, last);
  return asWord(first?.name === name && !others.length ? last : name);
}

function fieldNamed(step, name) {
  const found = fieldsNamed(step, name);
  if (found.length === 1) return found[0];
  const known = new Set((found.length ? found : fieldsOf(step)).map((field) => field.name));
  const problem = found.length
    ? `"${name}" could be several things`
    : `Nothing is called "${name}"`;
  throw new FilterProblem(`${problem}. Use one of: ${[...known].slice(0, 40).join(", ")}`);
}

const searchable = (text) => text.toLowerCase().replace(/\s+/g, " ").trim();

// What the trial's row shows.
function textOf(trial, columns) {
  const shown = columns.map((column) => {
    const value = column.value(trial);
    return value === null ? "" : (column.text?.(trial) ?? figure(value));
  });
  return shown.map(searchable).join("\n");
}

// A number equals the text that a table shows for it, too.
function equals(value, text) {
  if (typeof value !== "number") return value != null && searchable(value) === searchable(text);
  return text !== "" && [value, Number(figure(value))].includes(Number(text.replace(/^#/, "")));
}

// Each token is a match of `TOKEN`.
const sourceOf = (tokens) =>
  tokens.length
    ? tokens[0].input.slice(tokens[0].index, tokens.at(-1).index + tokens.at(-1)[0].length)
    : "";

function splitAt(tokens, word) {
  const parts = [[]];
  for (const token of tokens)
    token[0].toLowerCase() === word ? parts.push([]) : parts.at(-1).push(token);
  return parts.filter((part) => part.length);
}

function clauseOf(step, tokens) {
  const source = sourceOf(tokens);
  const isIn = ([text], i) =>
    text === "in" && fieldsNamed(step, unquoted(sourceOf(tokens.slice(0, i)))).length;
  const at = tokens.findIndex((token, i) => SIGNS.includes(token[0]) || isIn(token, i));
  if (at < 0) {
    const sought = searchable(unquoted(source));
    const columns = trialColumns(step);
    return { source, test: (trial) => textOf(trial, columns).includes(sought) };
  }
  const [sign, rest] = [tokens[at][0], tokens.slice(at + 1)];
  if (!at || !rest.length || rest.some(([text]) => SIGNS.includes(text))) {
    throw new FilterProblem(
      `Write each comparison as in lr < 1e-3, and join them with "and". To look for a text, put it in quotes.`,
    );
  }
  const { name, value } = fieldNamed(step, unquoted(sourceOf(tokens.slice(0, at))));
  const texts = (sign === "in" ? splitAt(rest, ",") : [rest]).map((each) => {
    const source =
      sign === "in" ? sourceOf(each).replace(/^[([]\s*|\s*[)\]]$/g, "") : sourceOf(each);
    return name === "status" ? statusWord(unquoted(source)) : unquoted(source);
  });
  if (!ORDERS.has(sign)) {
    const isAmong = (trial) => texts.some((text) => equals(value(trial), text));
    return { source, name, test: (trial) => isAmong(trial) !== (sign === "!=") };
  }
  const bound = Number(texts[0]);
  if (!texts[0] || Number.isNaN(bound))
    throw new FilterProblem(`${sign} needs a number, not "${texts[0]}".`);
  return { source, name, test: (trial) => ORDERS.get(sign)(Number(value(trial) ?? NaN), bound) };
}

// The trials that pass the step's filter. If that has a `problem`, all do.
function filterOf(step) {
  const key = `filter ${step.name}`;
  const text = view.get(key, "");
  let [alternatives, problem] = [[], null];
  try {
    const clauses = (tokens) => splitAt(tokens, "and").map((each) => clauseOf(step, each));
    alternatives = splitAt([...text.matchAll(TOKEN)], "or").map(clauses);
  } catch (error) {
    if (!(error instanceof FilterProblem)) throw error;
    problem = error.message;
  }
  if (!alternatives.length) alternatives = [[]];
  const passes = (trial) => alternatives.some((all) => all.every((clause) => clause.test(trial)));
  return {
    text,
    problem,
    trials: step.trials.filter(passes),
    set: (text) => view.set(key, text),
    mentions: (name) => alternatives.flat().some((clause) => clause.name === name),
    // Puts `clauses` in the place of those about the field `name`.
    replace(name, clauses) {
      const others = (all) => all.filter((clause) => clause.name !== name).map((c) => c.source);
      const texts = alternatives.map((all) => [...others(all), ...clauses].join(" and "));
      view.set(key, [...new Set(texts)].join(" or "));
    },
  };
}

function filterBar(step, filter) {
  const [{ name: metric = "trial" } = {}] = metricColumns(step);
  const input = element("input", {
    type: "search",
    ariaLabel: "Filter",
    placeholder: `Filter, as in ${shortName(step, metric)} < 1 and status = finished`,
    spellcheck: false,
    value: filter.text,
    oninput: ({ target }) => filter.set(target.value),
  });
  const isCut = filter.trials.length < step.trials.length;
  const tally = `${isCut ? `${filter.trials.length.toLocaleString("en")} of ` : ""}${count(step.trials.length, "trial")}`;
  const problem = filter.problem && element("span", { className: "problem" }, filter.problem);
  return element("div", { className: "filter" }, input, quiet(tally), problem);
}
