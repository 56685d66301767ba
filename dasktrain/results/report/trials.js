// Turns the run's data into linked objects. A trial's `parent` is [step name, number], and `from`
// is that parent's object, if the report has it. An ensemble has `candidates` instead.

const run = JSON.parse(document.getElementById("contents").textContent);
const messages = run.messages.map(([text, cause, group]) => ({ text, cause, group }));

for (const step of run.steps) {
  const parentSteps = run.steps.filter((other) => step.parentSteps.includes(other.name));
  const linked = ([name, number]) => parentSteps.find((s) => s.name === name)?.byNumber.get(number);
  step.trials = step.trials.map((values) => {
    const trial = Object.fromEntries(run.fields.map((field, i) => [field, values[i]]));
    Object.assign(trial, {
      step,
      from: linked(trial.parent ?? []),
      message: messages[trial.message],
      parts: trial.parts.map(([name, status, scores, epoch]) => ({ name, status, scores, epoch })),
      candidates: (trial.candidates ?? []).map(([name, number, share]) => ({
        name: `${name} #${number}`,
        trial: linked([name, number]),
        share,
      })),
      children: [],
      attempts: [],
    });
    trial.sources = [trial.from, ...trial.candidates.map((each) => each.trial)].filter(Boolean);
    trial.sources.forEach((source) => source.children.push(trial));
    return trial;
  });
  step.byNumber = new Map(step.trials.map((trial) => [trial.number, trial]));
  step.kept = step.kept.map((number, i) => {
    const ofKept = { rank: i + 1, weights: step.weights[i], desc: step.descs[i] };
    return Object.assign(step.byNumber.get(number), ofKept);
  });
}

const allTrials = run.steps.flatMap((step) => step.trials);
const inNumberOrder = (trials) => trials.toSorted((a, b) => a.number - b.number);
const placeName = (host, devices) => (devices ? `${host}, GPU ${devices}` : host);

// An attempt over several nodes has a bar on each, and its first bar stands for it.
for (const row of run.timeline) {
  row.bars = row.bars.map(([start, end, position, number, part, outcome, message, nodes, node]) => {
    const step = run.steps[position];
    const trial = outcome === "set aside" ? undefined : step.byNumber.get(number);
    const places = nodes.length ? nodes : [[row.host, row.devices]];
    const bar = { start, end, step, number, part, outcome, row, trial, nodes: places.length };
    bar.message = messages[message];
    bar.place = places.map((place) => placeName(...place)).join(" + ");
    if (!node) trial?.attempts.push(bar);
    return bar;
  });
}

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
  trial.weights ?? (trial.step.type === "evaluate" && trial.from ? weightsOf(trial.from) : null);

function trialLink(trial, text = `#${trial.number}`) {
  return element("button", { className: "link", onclick: () => showTrial(trial) }, text);
}

const linkOrName = (trial, name) => (trial ? trialLink(trial, name) : name);

function trialLinks(trials, shown = 30) {
  const more = trials.length > shown && quiet(`and ${trials.length - shown} more`);
  const links = trials.slice(0, shown).map((trial) => trialLink(trial, nameOf(trial)));
  return element("span", { className: "links" }, links, more);
}
