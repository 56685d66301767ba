// Trials that differ only in their seeds, shown as one setting and ranked by their mean.

const hasRepeats = (step) => [...step.settings.values()].some((trials) => trials.length > 1);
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

const ancestorsOf = ({ from }) => (from ? [from, ...ancestorsOf(from)] : []);

// How many of a setting's seeds ended with `status` in earlier steps, and so have no trial here.
const lostEarlier = ([first], status) =>
  sum(
    ancestorsOf(first).map(
      ({ step, setting }) =>
        (step.settings.get(setting) ?? []).filter((t) => t.status === status).length,
    ),
  );

// Which of several merged steps a trial descends from.
const branchOf = (trial) =>
  [trial, ...ancestorsOf(trial)].find(({ step }) => step.parentSteps.length > 1)?.parent?.[0];

function sizeOf(trials) {
  const { length } = finishedOf(trials);
  const lost = ["diverged", "error"].filter((status) => lostEarlier(trials, status));
  const earlier = lost.map(
    (status) => `${lostEarlier(trials, status)} ${statusWord(status)} earlier`,
  );
  return [length < trials.length ? `${length} of ${trials.length}` : length, ...earlier].join(", ");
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
  const settings = [...step.settings.values()].filter(([first]) => wanted.has(first.setting));
  if (!step.objectives.length) return settings;
  const [first] = meanColumns(step);
  const tiers = new Map(
    settings.map((each) => [
      each,
      typeof first.value(each) !== "number" ? 2 : Math.sign(lostEarlier(each, "diverged")),
    ]),
  );
  const byMean = ordering(first, first.descending ? -1 : 1);
  return settings.sort((a, b) => tiers.get(a) - tiers.get(b) || byMean(a, b));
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
    show: (trials) => trials.map((trial, i) => [i > 0 && " ", trialLink(trial)]),
  };
  const branch = { name: "from", value: ([first]) => branchOf(first) };
  const size = { name: "n", value: (trials) => finishedOf(trials).length, show: sizeOf };
  const after = [...hpColumns(step), parentColumn, outdatedColumn].map(shared);
  return table(
    [members, branch, shared(unitColumn), size, ...meanColumns(step), ...after],
    settings,
    kind,
  );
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
    ranked &&
      facts([["best", best[0].unit ?? branchOf(best[0])], ...tiles, ["n", sizeOf(best)]], "tiles"),
    settingsTable(step, settings.slice(0, BEST_SHOWN), "settings"),
  );
}
