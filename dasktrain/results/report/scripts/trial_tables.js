// The tables of a step's trials, and of one trial's subtrials or candidates.

function metricColumns(step) {
  return step.metrics.map((name, i) => ({
    name,
    value: (trial) => trial.scores[i],
    show: (trial) => [figure(trial.scores[i]), quiet(plusOrMinus(trial.spreads?.[i]))],
    text: (trial) => scoreText(trial, i),
    descending: step.objectives[i]?.[1] === "max",
    className: step.objectives[i] && "objective",
  }));
}

const hpColumns = (step) =>
  step.hps.map(({ name }, i) => ({ name, value: (trial) => trial.hps[i] }));
const trialColumn = {
  name: "trial",
  value: (trial) => trial.number,
  text: (trial) => `#${trial.number}`,
  show: trialLink,
  left: true,
};
const outdatedColumn = { name: "made by", value: (trial) => trial.outdated };
const unitColumn = { name: "unit", value: (trial) => trial.unit };
const parentColumn = {
  name: "parent",
  value: parentName,
  show: (trial) => linkOrName(trial.from, parentName(trial)),
};
const statusColumn = {
  name: "status",
  value: (trial) => statusWord(trial.status),
  show: (trial) => statusMark(trial.status),
};
const epochsColumn = (step) => ({
  name: ["epoch", "step"].includes(step.axis) ? `${step.axis}s` : step.axis,
  value: (trial) => trial.epoch || null,
});

function spreadNote(step) {
  const over = step.parts ?? "folds or seeds";
  const hasSpread = step.trials.some((trial) => trial.spreads);
  return hasSpread && note(`Scores are means ± the sample standard deviation over ${over}.`);
}

const ticksKey = (step) => `ticked ${step.name}`;
const tickedIn = (step) =>
  view
    .get(ticksKey(step), [])
    .map((number) => step.byNumber.get(number))
    .filter(Boolean);

function trialColumns(step) {
  const repeated = step.trials.some((trial) => trial.repeat);
  const tick = ({ number }) => tickBox(ticksKey(step), number, `Overlay #${number}`);
  return [
    {
      ...trialColumn,
      show: (trial) => [step.curveMetrics.length > 0 && tick(trial), trialLink(trial)],
    },
    { name: "kept", value: (trial) => trial.rank, left: true },
    statusColumn,
    outdatedColumn,
    unitColumn,
    ...metricColumns(step),
    ...hpColumns(step),
    parentColumn,
    { name: "repeat", value: (trial) => (repeated ? trial.repeat : null) },
    epochsColumn(step),
    {
      name: "time",
      value: (t) => (t.attempts.length ? busySeconds(t.attempts) : null),
      text: (t) => duration(busySeconds(t.attempts)),
    },
    {
      name: "attempts",
      value: (trial) => (trial.attempts.length > 1 ? trial.attempts.length : null),
    },
    { name: "nodes", value: (trial) => trial.attempts.find((bar) => bar.nodes > 1)?.nodes },
    { name: "message", value: (t) => t.message?.cause ?? pruningText(t), className: "message" },
  ];
}

function trialsCard(step, trials) {
  const listed = table(trialColumns(step), trials, "trials", step.trials);
  const hint = step.curveMetrics.length > 0 && quiet("tick trials to overlay their curves");
  return card("Trials", hint, listed, spreadNote(step));
}

function partsCard({ step, parts }) {
  if (!parts.length) return null;
  const columns = [
    { name: "part", value: (part) => part.name },
    statusColumn,
    ...metricColumns(step),
    epochsColumn(step),
    { name: "scored at", value: (part) => part.scoredAt },
  ];
  return card("Parts", quiet(step.parts), table(columns, parts, "parts"));
}

function ensembleCard({ step, candidates }) {
  if (!candidates.length) return null;
  const [metric] = step.objectives[0];
  const position = ({ trial }) => trial?.step.metrics.indexOf(metric);
  const columns = [
    {
      name: "candidate",
      value: (each) => each.name,
      show: (each) => linkOrName(each.trial, each.name),
    },
    {
      name: "share",
      value: (each) => each.share,
      show: (each) => percent(each.share),
      descending: true,
    },
    {
      name: `${metric} alone`,
      value: (each) => each.trial?.scores[position(each)],
      show: (each) => scoreText(each.trial, position(each)),
    },
    { name: "unit", value: (each) => each.trial?.unit },
    ...namesIn(
      [],
      candidates.map((each) => each.trial?.hpOf),
    ).map((name) => {
      return { name, value: (each) => each.trial?.hpOf.get(name) };
    }),
  ];
  const listed = table(columns, candidates, "candidates");
  const caveat = "An ensemble's own score is optimistic: its shares were chosen on the same rows.";
  return card("Candidates of the ensemble", null, listed, note(caveat));
}
