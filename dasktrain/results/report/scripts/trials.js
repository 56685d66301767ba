// The run as linked objects, which `take` builds from the page's data and from each update.
// A trial's `parent` is [step name, number], and `from` is that parent's object, if the report has
// it. An ensemble has `candidates` instead.

const run = { steps: [], trials: [], bars: [], changes: 0 };

const inNumberOrder = (trials) => trials.toSorted((a, b) => a.number - b.number);
const placeName = (host, devices) => (devices ? `${host}, GPU ${devices}` : host);
const named = (names, values) =>
  new Map(names.flatMap((name, i) => (values?.[i] == null ? [] : [[name, values[i]]])));

function barsFrom(rows, messages, step, number) {
  return rows.map(([start, end, part, outcome, message, slots]) => {
    const place = slots.map(([host, devices]) => placeName(host, devices)).join(" + ");
    const where = { slots, place, nodes: slots.length };
    return { start, end, step, number, part, outcome, message: messages[message], ...where };
  });
}

function takeTrials(step, { fields, metrics, hps, curveMetrics, rows }, messages) {
  for (const values of rows) {
    const given = Object.fromEntries(fields.map((field, i) => [field, values[i]]));
    const trial = {
      ...given,
      step,
      given,
      scoreOf: named(metrics, given.scores),
      hpOf: named(hps, given.hps),
      curves: given.curves && named(curveMetrics, given.curves),
      message: messages[given.message],
      attempts: barsFrom(given.attempts, messages, step, given.number),
      parts: given.parts.map(([name, status, scores, epoch, scoredAt]) => {
        return { name, status, scoreOf: named(metrics, scores), epoch, scoredAt };
      }),
    };
    trial.attempts.forEach((bar) => (bar.trial = trial));
    step.byNumber.set(trial.number, trial);
  }
}

function namesIn(first, maps) {
  const names = new Set(first);
  for (const map of maps) for (const name of map?.keys() ?? []) names.add(name);
  return [...names];
}

// Gives the step its columns, and each trial its values in their order.
function arrange(step) {
  const trials = inNumberOrder([...step.byNumber.values()]);
  const objectives = step.objectives.map(([metric]) => metric);
  const names = namesIn(
    objectives,
    trials.map((trial) => trial.scoreOf),
  );
  const isSpread = (name) =>
    step.hasSpreads && !objectives.includes(name) && names.includes(name.match(/^(.*)_std$/s)?.[1]);
  // A test score is what people look for after the objectives.
  const place = (name) => (objectives.includes(name) ? 0 : name.startsWith("test") ? 1 : 2);
  step.metrics = names.filter((name) => !isSpread(name)).sort((a, b) => place(a) - place(b));
  step.curveMetrics = namesIn(
    [],
    trials.map((trial) => trial.curves),
  );
  const keys = namesIn(
    step.domains.map((each) => each.name),
    trials.map((trial) => trial.hpOf),
  );
  step.hps = keys.map((name, i) => step.domains[i] ?? { name });
  const hasSpreads = names.some(isSpread);
  for (const trial of trials) {
    for (const each of [trial, ...trial.parts]) {
      each.scores = step.metrics.map((name) => each.scoreOf.get(name) ?? null);
    }
    trial.spreads = hasSpreads && step.metrics.map((name) => trial.scoreOf.get(`${name}_std`));
    trial.hps = keys.map((name) => trial.hpOf.get(name) ?? null);
    const costs = step.objectives.map(
      ([, way], i) => (way === "max" ? -1 : 1) * (trial.scores[i] ?? NaN),
    );
    trial.costs = costs.every(Number.isFinite) ? costs : null;
    const hasDiverged =
      trial.given.status === "finished" &&
      objectives.some((_, i) => typeof trial.scores[i] === "string");
    Object.assign(trial, {
      status: hasDiverged ? "diverged" : trial.given.status,
      rank: null,
      desc: null,
    });
  }
  step.settings = grouped(
    trials.filter((trial) => trial.setting),
    (trial) => trial.setting,
  );
  rank(step, trials);
}

function byCosts(a, b) {
  const differing = a?.findIndex((cost, i) => cost !== b?.[i]) ?? -1;
  return !a - !b || (differing < 0 ? 0 : a[differing] - b[differing]);
}

// Puts the trials in order: the kept ones, the finished ones, those cut short, and the failed ones.
function rank(step, trials) {
  const tier = ({ costs, status }) =>
    !costs || status === "error" ? 2 : Number(status !== "finished");
  const ordered = trials.toSorted((a, b) => tier(a) - tier(b) || byCosts(a.costs, b.costs));
  const first = step.keptNumbers.map((number) => step.byNumber.get(number)).filter(Boolean);
  step.trials = [...new Set([...first, ...ordered])];
  step.kept = step.trials.slice(0, step.keptCount);
  step.kept.forEach((trial, i) => Object.assign(trial, { rank: i + 1, desc: step.descs[i] }));
}

function link(step) {
  const parentSteps = run.steps.filter((other) => step.parentSteps.includes(other.name));
  const linked = ([name, number]) => parentSteps.find((s) => s.name === name)?.byNumber.get(number);
  for (const trial of step.trials) {
    trial.from = linked(trial.parent ?? []);
    trial.candidates = (trial.given.candidates ?? []).map(([name, number, share]) => {
      return { name: `${name} #${number}`, trial: linked([name, number]), share };
    });
    trial.sources = [trial.from, ...trial.candidates.map((each) => each.trial)].filter(Boolean);
    trial.children = [];
    trial.sources.forEach((source) => source.children.push(trial));
  }
}

const hasNews = (update) => update.about || update.trials || update.isWhole;

function take({ steps, messages: texts, ...about }) {
  const messages = texts.map(([text, cause, group]) => ({ text, cause, group }));
  const known = new Map(run.steps.map((step) => [step.name, step]));
  Object.assign(run, about);
  run.steps = steps.map((update) => {
    const step = known.get(update.name) ?? { name: update.name, changes: 0 };
    step.seconds = update.seconds;
    if (!hasNews(update)) return step;
    if (update.about) Object.assign(step, update.about, { keptNumbers: update.about.kept });
    if (update.isWhole) {
      const aside = update.aside.flatMap(([number, rows]) =>
        barsFrom(rows, messages, step, number),
      );
      step.aside = aside.map((bar) => ({ ...bar, outcome: "set aside" }));
      step.byNumber = new Map();
    }
    if (update.trials) takeTrials(step, update.trials, messages);
    arrange(step);
    step.changes++;
    return step;
  });
  run.steps.forEach(link);
  run.trials = run.steps.flatMap((step) => step.trials);
  run.bars = [...run.trials.flatMap((t) => t.attempts), ...run.steps.flatMap((step) => step.aside)];
  for (const bar of run.bars) {
    bar.isOpen ||= bar.end === null;
    if (bar.isOpen) bar.end = Math.max(bar.start, run.written - run.start);
  }
  run.changes++;
}

const hasFailed = ({ status }) => status === "error" || status === "diverged";
const nameOf = ({ step, number }) => `${step.name} #${number}`;
const attemptName = (bar) => `${nameOf(bar)} ${bar.part ?? ""}`.trim();
const outcomeWord = (outcome) => (outcome === "retried" ? "failed, retried" : statusWord(outcome));
const parentName = (trial) =>
  trial.model ?? (trial.parent && `${trial.parent[0]} #${trial.parent[1]}`);
const busySeconds = (bars) => sum(bars.map((bar) => bar.end - bar.start));
const scoreText = (trial, i, write = figure) =>
  trial.scores[i] === null ? null : write(trial.scores[i]) + plusOrMinus(trial.spreads?.[i]);
const scoresOf = (trial, write) =>
  trial.step.metrics.map((name, i) => [name, scoreText(trial, i, write)]);
const hpsOf = (trial) => trial.step.hps.map(({ name }, i) => [name, trial.hps[i]]);

// An evaluation that saves no weights has scored those of its parent.
const weightsOf = (trial) =>
  (trial.rank && trial.weights) ??
  (trial.step.type === "evaluate" && trial.from ? weightsOf(trial.from) : null);

function trialLink(trial, text = `#${trial.number}`) {
  return linkButton(text, () => showTrial(trial));
}

const linkOrName = (trial, name) => (trial ? trialLink(trial, name) : name);

function trialLinks(trials, shown = 30) {
  const more = trials.length > shown && quiet(`and ${trials.length - shown} more`);
  const links = trials.slice(0, shown).map((trial) => trialLink(trial, nameOf(trial)));
  return element("span", { className: "links" }, links, more);
}
