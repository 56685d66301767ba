// The page, from top to bottom.

const BEST_SHOWN = 5;
const TILES = 6;

const goal = (step) => step.objectives.map(([metric, way]) => `${way} ${metric}`).join(", ");

function tally(step) {
  const groups = [...grouped(step.trials, (trial) => trial.status)];
  const counts = groups.map(([status, { length }]) => `${length} ${statusWord(status)}`);
  return counts.join(", ") || "no trials yet";
}

function bestCard(step) {
  const [best] = step.kept;
  const metrics = metricColumns(step);
  const columns = [
    trialColumn,
    outdatedColumn,
    unitColumn,
    ...metrics,
    ...hpColumns(step),
    parentColumn,
    { name: "weights", value: weightsOf },
  ];
  const tiles = metrics.slice(0, TILES).map((column) => [column.name, shownIn(column, best)]);
  const ranked = step.objectives.length > 0;
  const which = `${Math.min(BEST_SHOWN, step.kept.length)} of ${step.kept.length} kept`;
  const order = ranked ? `by ${goal(step)}` : "by number, as the step has no objectives";
  return card(
    step.status === "finished" ? step.name : `${step.name}, so far`,
    quiet(`${which}, ${order}`),
    ranked && facts([["best", `#${best.number}`], ["made by", best.outdated], ...tiles], "tiles"),
    table(columns, step.kept.slice(0, BEST_SHOWN)),
  );
}

// The results of a pipeline are those of the steps that no later step has built on.
function bestCards() {
  const keeping = run.steps.filter((step) => step.kept.length);
  const builtOn = new Set(keeping.flatMap((step) => step.parentSteps));
  const last = keeping.filter((step) => !builtOn.has(step.name));
  return last.length ? last.reverse().map(bestCard) : [note("No trial has been kept yet.")];
}

function stepCards(step) {
  const message = step.message && element("pre", {}, step.message);
  if (!step.trials.length) return [message || note("This step has no trials yet.")];
  const plots = [paretoCard(step), progressCard(step), curvesCard(step, step.trials)];
  return [
    message,
    element("div", { className: "pair" }, plots),
    importanceCard(step),
    parametersCard(step),
    parallelCard(step),
    ensembleCard(step.trials[0]),
    repeatsCard(step),
    trialsCard(step),
  ];
}

function section(id, title, cards, ...beside) {
  if (!cards.some(Boolean)) return null;
  navigation.append(element("a", { href: `#${id}` }, title));
  return element("section", { id }, element("h2", {}, title, beside), cards);
}

// The time during which any attempt was running. Attempts overlap, so their sum would be too large.
function secondsAtWork() {
  const bars = run.timeline.flatMap((row) => row.bars).sort((a, b) => a.start - b.start);
  let [seconds, until] = [0, -Infinity];
  for (const { start, end } of bars) {
    seconds += Math.max(0, end - Math.max(start, until));
    until = Math.max(until, end);
  }
  return seconds;
}

const navigation = element("nav");
const about = [
  count(run.steps.length, "step"),
  count(allTrials.length, "trial"),
  duration(secondsAtWork()),
  `began ${clock(run.start)}`,
  `as of ${clock(run.written)}`,
];
const main = element(
  "main",
  {},
  element("h1", {}, run.name, statusMark(run.status), quiet(about.join(" · "))),
  run.message && element("pre", {}, run.message),
  section("best", "Best models", bestCards()),
  run.steps.map((step, i) => {
    const parts = step.parts && `each in ${step.parts}`;
    const about = [step.type, tally(step), parts, duration(step.seconds)];
    const summary = quiet(about.filter(Boolean).join(" · "));
    return section(`step-${i}`, step.name, stepCards(step), statusMark(step.status), summary);
  }),
  section("lineage", "Lineage", [lineageCard()]),
  section("timeline", "Timeline", [timelineCard()]),
  section("failures", "Failures", failureCards()),
);
document.body.append(navigation, main);
addEventListener("scroll", hideTooltip);
const redrawAll = () => document.querySelectorAll(".plot").forEach((drawn) => drawn.redraw());
matchMedia("(prefers-color-scheme: dark)").onchange = redrawAll;
narrowWindow.onchange = redrawAll;
