// Turns the run's data into linked objects, and shows a single trial as a link, tooltip or dialog.
// A trial's `parent` is [step name, number]; `from` is that parent's object, if the report has it.

const run = JSON.parse(document.getElementById("contents").textContent);

for (const step of run.steps) {
  const parentSteps = run.steps.filter((other) => step.parentSteps.includes(other.name));
  step.trials = step.trials.map((values) => {
    const trial = Object.fromEntries(run.fields.map((field, i) => [field, values[i]]));
    const [parentStep, parentNumber] = trial.parent ?? [];
    const from = parentSteps.find(({ name }) => name === parentStep)?.byNumber.get(parentNumber);
    const [message, cause] = [run.messages[trial.message], run.causes[trial.message]];
    Object.assign(trial, { step, from, message, cause, children: [], attempts: [] });
    from?.children.push(trial);
    return trial;
  });
  step.byNumber = new Map(step.trials.map((trial) => [trial.number, trial]));
  step.kept = step.kept.map((number, i) =>
    Object.assign(step.byNumber.get(number), { rank: i + 1 }),
  );
  for (const [number, weights, desc] of step.models) {
    Object.assign(step.byNumber.get(number), { weights, desc });
  }
}

for (const row of run.timeline) {
  row.place = row.devices ? `${row.host}, GPU ${row.devices}` : row.host;
  row.bars = row.bars.map(([start, end, position, number, outcome, why]) => {
    const step = run.steps[position];
    const trial = outcome === "set aside" ? undefined : step.byNumber.get(number);
    const bar = { start, end, step, number, outcome, why, row, trial };
    trial?.attempts.push(bar);
    return bar;
  });
}

const nameOf = ({ step, number }) => `${step.name} #${number}`;
const parentName = (trial) => trial.parent && `${trial.parent[0]} #${trial.parent[1]}`;
const secondsOf = (trial) => sum(trial.attempts.map((bar) => bar.end - bar.start));
const scoresOf = (trial) => trial.step.metrics.map((name, i) => [name, trial.scores[i]]);
const hpsOf = (trial) => trial.step.hps.map(({ name }, i) => [name, trial.hps[i]]);

function trialLink(trial, text = `#${trial.number}`) {
  return element("button", { className: "link", onclick: () => showTrial(trial) }, text);
}

function trialLinks(trials, shown = 30) {
  const more = trials.length > shown && quiet(`and ${trials.length - shown} more`);
  const links = trials.slice(0, shown).map((trial) => trialLink(trial, nameOf(trial)));
  return element("span", { className: "links" }, links, more);
}

function trialSummary(trial, extra = []) {
  const about = [["status", trial.status], ["unit", trial.unit], ...extra];
  return [
    element("h3", {}, nameOf(trial)),
    facts([...about, ...scoresOf(trial).slice(0, 4), ...hpsOf(trial)]),
  ];
}

function showTrial(trial) {
  document.querySelector("dialog")?.close();
  hideTooltip();
  const attempts = trial.attempts.toSorted((a, b) => a.start - b.start);
  const exactly = (pairs) => pairs.map(([name, value]) => [name, value?.toString()]);
  const close = element("button", { className: "link", onclick: () => dialog.close() }, "Close");
  const dialog = element(
    "dialog",
    { className: "card", onclick: (event) => event.target === dialog && dialog.close() },
    element("header", {}, element("h3", {}, nameOf(trial)), statusMark(trial.status), close),
    facts([
      ...exactly([...scoresOf(trial), ...hpsOf(trial)]),
      ["unit", trial.unit],
      ["parent", trial.from ? trialLink(trial.from, parentName(trial)) : parentName(trial)],
      ["children", trial.children.length ? trialLinks(trial.children) : null],
      ...attempts.map(({ start, end, row, why }, i) => [
        `attempt ${i + 1}`,
        `${clock(run.start + start)}, ${duration(end - start)} on ${row.place}${why ? `; ${why}` : ""}`,
      ]),
      ["weights", trial.weights],
      ["log", attempts.length ? `workers/${trial.step.name}/${trial.number}/log.txt` : null],
    ]),
    trial.message && element("pre", {}, trial.message),
    trial.curve && curvesCard(trial.step, [trial]),
    trial.desc &&
      element("details", {}, element("summary", {}, "desc"), element("pre", {}, trial.desc)),
  );
  dialog.onclose = () => {
    dialog.querySelectorAll(".plot").forEach((plot) => Plotly.purge(plot));
    hideTooltip();
    dialog.remove();
  };
  document.body.append(dialog);
  dialog.showModal();
}

const tooltip = element("div", { id: "tooltip", className: "card", hidden: true });

function showTooltip(children, { clientX, clientY }) {
  (document.querySelector("dialog[open]") ?? document.body).append(tooltip);
  tooltip.replaceChildren(...children);
  tooltip.hidden = false;
  Object.assign(tooltip.style, { left: 0, top: 0 });
  const { offsetWidth: width, offsetHeight: height } = tooltip;
  const left = clientX + width + 30 < innerWidth ? clientX + 14 : clientX - width - 14;
  const top = Math.min(clientY + 14, innerHeight - height - 8);
  Object.assign(tooltip.style, { left: `${Math.max(0, left)}px`, top: `${Math.max(0, top)}px` });
}

function hideTooltip() {
  tooltip.hidden = true;
}
