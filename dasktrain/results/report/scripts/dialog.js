// A single trial, in a tooltip or in a dialog.

const FEW_ATTEMPTS = 3;

function trialSummary(trial, extra = []) {
  const about = [
    ["status", statusWord(trial.status)],
    ["made by", trial.outdated],
    ["unit", trial.unit],
    ...extra,
  ];
  const why = ["cause", hasFailed(trial) ? trial.message?.cause : null];
  return [
    element("h3", {}, nameOf(trial)),
    facts([...about, why, ...scoresOf(trial).slice(0, 4), ...hpsOf(trial)]),
  ];
}

function attemptFacts(trial) {
  return trial.attempts
    .toSorted((a, b) => a.start - b.start)
    .map(({ start, end, place, part, outcome, message }, i) => [
      `attempt ${i + 1}${part ? `, ${part}` : ""}`,
      [
        `${clock(run.start + start)}, ${duration(end - start)} on ${place}; `,
        outcomeWord(outcome),
        message && `: ${message.cause}`,
      ],
    ]);
}

// Why a trial was pruned. The rung's figures include the trials that have come since.
function pruningText({ step, rung }) {
  if (!rung) return null;
  const [[epoch, value], [metric, way]] = [rung, step.objectives[0]];
  const unit = step.axis === "step" ? "report" : step.axis;
  const where = `by ${step.pruner} at ${unit} ${epoch}, with ${metric} ${figure(value)}`;
  const [, reached, best, threshold] = step.rungs.find(([at]) => at === epoch) ?? [];
  if (!reached) return where;
  const bound = `${figure(threshold)} or ${way === "min" ? "less" : "more"}`;
  return `${where}. By now ${reached} have got there, and the best ${best} had ${bound}`;
}

function scoredText({ step, scoredAt, epoch, parts }) {
  if (parts.some((part) => part.scoredAt && part.scoredAt !== part.epoch)) {
    return `each part's own ${step.axis}, so the score need not lie on the mean curve`;
  }
  return scoredAt && scoredAt !== epoch ? `${step.axis} ${scoredAt} of ${epoch}` : null;
}

function showTrial(trial) {
  hideTooltip();
  view.set("dialog", trial && [trial.step.name, trial.number], { affectsPlots: false });
}

function openTrial() {
  const [name, number] = view.get("dialog", []);
  return run.steps.find((step) => step.name === name)?.byNumber.get(number);
}

function trialDetails(trial) {
  const folder = `workers/${trial.step.name}/${trial.number}${trial.parts.length ? "/*" : ""}`;
  const retried = trial.attempts.filter(
    (bar) => bar.outcome === "retried" && bar.message && bar.message.text !== trial.message?.text,
  );
  const attempts = attemptFacts(trial);
  const close = linkButton("Close", () => showTrial(null));
  return [
    element("header", {}, element("h3", {}, nameOf(trial)), statusMark(trial.status), close),
    facts([
      ...scoresOf(trial, String),
      ["scored at", scoredText(trial)],
      ["pruned", pruningText(trial)],
      ...hpsOf(trial).map(([name, value]) => [name, value?.toString()]),
      ["made by", trial.outdated],
      ["unit", trial.unit],
      ["parent", linkOrName(trial.from, parentName(trial))],
      ["children", trial.children.length ? trialLinks(trial.children) : null],
      ...(attempts.length > FEW_ATTEMPTS ? [] : attempts),
      ["weights", weightsOf(trial)],
      ["seed", String(trial.seed)],
      ["to debug", `dasktrain rerun RUN ${trial.step.name} ${trial.number} --pdb`],
      ["log", trial.attempts.length ? `${folder}/log.txt` : null],
    ]),
    trial.message && pre(trial.message.text),
    retried.map((bar) => folded(`failed before: ${bar.message.cause}`, pre(bar.message.text))),
    within("curves", () => curvesCard(trial.step, [trial])),
    within("parts", () => partsCard(trial)),
    within("ensemble", () => ensembleCard(trial)),
    attempts.length > FEW_ATTEMPTS && folded(count(attempts.length, "attempt"), facts(attempts)),
    within("log", () => trialLogCard(trial)),
    trial.desc && folded("desc", pre(trial.desc)),
  ];
}

function trialDialog() {
  const trial = openTrial();
  if (!trial) return null;
  const properties = {
    className: "card",
    onShown() {
      if (!this.open) this.showModal();
    },
    onDiscarded: hideTooltip,
    oncancel: () => showTrial(null),
    onpointerdown: (event) => (beganOutside = isOutside(event)),
    onclick: (event) => beganOutside && isOutside(event) && showTrial(null),
  };
  const make = () => element("dialog", properties, trialDetails(trial));
  return within(`trial ${nameOf(trial)}`, make, trial.step.changes);
}

// The dialog is the target of clicks on its backdrop, but also of those on its own padding, and of
// a drag that began inside it.
let beganOutside = false;

function isOutside({ target, currentTarget: dialog, clientX: x, clientY: y }) {
  const { left, right, top, bottom } = dialog.getBoundingClientRect();
  return target === dialog && (x < left || x > right || y < top || y > bottom);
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
