// Trials that differ only in their seeds, shown as one setting and ranked by their mean.

const settingsIn = (trials) => [
  ...grouped(
    trials.filter((t) => t.setting),
    (t) => t.setting,
  ).values(),
];
const hasRepeats = (step) => settingsIn(step.trials).some((trials) => trials.length > 1);
const finishedOf = (trials) => trials.filter((trial) => trial.given.status === "finished");

// One seed that has diverged makes the mean NaN. The others alone would flatter the setting.
function meanAndDeviation(trials, metric) {
  const values = finishedOf(trials).map((trial) => trial.scores[metric]);
  if (!values.length || values.includes(null)) return { mean: null };
  if (!values.every(Number.isFinite)) return { mean: "NaN" };
  const mean = sum(values) / values.length;
  const squares = sum(values.map((value) => (value - mean) ** 2));
  return { mean, deviation: Math.sqrt(squares / (values.length - 1)) };
}

function sizeOf(trials) {
  const { length } = finishedOf(trials);
  return length < trials.length ? `${length} of ${trials.length}` : length;
}

const meanColumns = (step) =>
  metricColumns(step).map((column, i) => ({
    ...column,
    value: (trials) => meanAndDeviation(trials, i).mean,
    show(trials) {
      const { mean, deviation } = meanAndDeviation(trials, i);
      return [figure(mean), quiet(plusOrMinus(deviation))];
    },
  }));

// The settings that have one of `trials`. Each has all its seeds, so that no filter picks lucky ones.
function rankedSettings(step, trials) {
  const wanted = new Set(trials.map((trial) => trial.setting));
  const settings = settingsIn(inNumberOrder(step.trials)).filter(([first]) =>
    wanted.has(first.setting),
  );
  const [first] = meanColumns(step);
  return step.objectives.length
    ? settings.sort(ordering(first, first.descending ? -1 : 1))
    : settings;
}

function settingsTable(step, settings, kind) {
  const shared = (column) => ({
    ...column,
    value: ([first, ...others]) =>
      others.every((other) => column.value(other) === column.value(first))
        ? column.value(first)
        : null,
    show: column.show && (([first]) => column.show(first)),
  });
  const members = {
    name: "trials",
    value: (trials) => trials.map((t) => `#${t.number}`).join(" "),
  };
  const size = { name: "n", value: (trials) => finishedOf(trials).length, show: sizeOf };
  const after = [...hpColumns(step), parentColumn, outdatedColumn].map(shared);
  return table([members, shared(unitColumn), size, ...meanColumns(step), ...after], settings, kind);
}

function repeatsCard(step, trials) {
  if (!hasRepeats(step)) return null;
  const listed = settingsTable(step, rankedSettings(step, trials), "repeats");
  return card("Repeats", quiet("mean ± sample standard deviation"), listed);
}

function bestSettingCard(title, step) {
  const settings = rankedSettings(step, step.trials);
  const [best] = settings;
  const tiles = meanColumns(step)
    .slice(0, TILES)
    .map((column) => [column.name, shownIn(column, best)]);
  const ranked = step.objectives.length > 0;
  const order = ranked ? `by the mean over seeds, ${goal(step)}` : "as the step has no objectives";
  return card(
    title,
    quiet(
      `${Math.min(BEST_SHOWN, settings.length)} of ${count(settings.length, "setting")}, ${order}`,
    ),
    ranked && facts([["best", best[0].unit], ...tiles, ["n", sizeOf(best)]], "tiles"),
    settingsTable(step, settings.slice(0, BEST_SHOWN), "settings"),
  );
}
