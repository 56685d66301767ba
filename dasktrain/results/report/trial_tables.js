// The tables of a step's trials, of its repeats, and of one trial's subtrials or candidates.

function metricColumns(step) {
  return step.metrics.map((name, i) => ({
    name,
    value: (trial) => trial.scores[i],
    show: (trial) => [figure(trial.scores[i]), quiet(plusOrMinus(trial.spreads?.[i]))],
    descending: step.objectives[i]?.[1] === "max",
    className: step.objectives[i] && "objective",
  }));
}

const hpColumns = (step) =>
  step.hps.map(({ name }, i) => ({ name, value: (trial) => trial.hps[i] }));
const trialColumn = { name: "trial", value: (trial) => trial.number, show: trialLink, left: true };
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

function trialsCard(step) {
  const repeated = step.trials.some((trial) => trial.repeat);
  const columns = [
    trialColumn,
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
      show: (t) => duration(busySeconds(t.attempts)),
    },
    {
      name: "attempts",
      value: (trial) => (trial.attempts.length > 1 ? trial.attempts.length : null),
    },
    { name: "nodes", value: (trial) => trial.attempts.find((bar) => bar.nodes > 1)?.nodes },
    { name: "message", value: (trial) => trial.message?.cause, className: "message" },
  ];
  const listed = table(columns, step.trials, "trials");
  const tally = quiet(count(step.trials.length, "trial"));
  const search = element("input", { type: "search", placeholder: "Filter", ariaLabel: "Filter" });
  search.oninput = () => {
    tally.textContent = count(listed.search(search.value), "trial");
  };
  return card("Trials", [tally, search], listed, spreadNote(step));
}

function meanAndDeviation(trials, metric) {
  const finished = trials.filter((trial) => trial.status === "finished");
  const values = finished.map((trial) => trial.scores[metric]).filter(Number.isFinite);
  const mean = values.length ? sum(values) / values.length : null;
  const squares = sum(values.map((value) => (value - mean) ** 2));
  const deviation = values.length > 1 ? Math.sqrt(squares / (values.length - 1)) : null;
  return { mean, deviation, count: values.length };
}

function repeatsCard(step) {
  const repeated = step.trials.filter((trial) => trial.group !== null);
  const groups = [...grouped(repeated, (trial) => trial.group).values()];
  if (!groups.some((trials) => trials.length > 1)) return null;
  const ofFirst = (column) => ({
    ...column,
    value: ([first]) => column.value(first),
    show: column.show && (([first]) => column.show(first)),
  });
  const metrics = metricColumns(step).map((column, i) => ({
    ...column,
    value: (trials) => meanAndDeviation(trials, i).mean,
    show(trials) {
      const { mean, deviation, count } = meanAndDeviation(trials, i);
      const fewer = count < trials.length ? ` (${count} of ${trials.length})` : "";
      return [figure(mean), quiet(plusOrMinus(deviation) + fewer)];
    },
  }));
  if (step.objectives.length) groups.sort(ordering(metrics[0], metrics[0].descending ? -1 : 1));
  const members = {
    name: "trials",
    value: (trials) => inNumberOrder(trials).map((trial) => `#${trial.number}`).join(" "),
  };
  const shared = [unitColumn, ...(step.parentSteps.length > 1 ? [parentColumn] : [])].map(ofFirst);
  const columns = [members, ...shared, ...metrics, ...hpColumns(step).map(ofFirst)];
  const listed = table(columns, groups, "repeats");
  return card("Repeats", quiet("mean ± sample standard deviation"), listed);
}

function partsCard({ step, parts }) {
  if (!parts.length) return null;
  const columns = [
    { name: "part", value: (part) => part.name },
    statusColumn,
    ...metricColumns(step),
    epochsColumn(step),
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
  ];
  const listed = table(columns, candidates, "candidates");
  const caveat = "An ensemble's own score is optimistic: its shares were chosen on the same rows.";
  return card("Candidates of the ensemble", null, listed, note(caveat));
}
